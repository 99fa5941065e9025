"""The one credential that every Azure client uses."""

from typing import Any

from azure.core.credentials import AccessToken
from azure.core.exceptions import AzureError, ClientAuthenticationError
from azure.identity import DefaultAzureCredential

from otel_eval_forwarder.errors import ForwarderError, UsageError

_FIX = (
    "Sign in with `az login`, give this host a managed or workload identity, "
    "or set AZURE_TENANT_ID, AZURE_CLIENT_ID and AZURE_CLIENT_SECRET."
)


class CredentialError(ForwarderError, ClientAuthenticationError):
    """No token. Azure's clients see their own kind of error, and the user a clear one."""


class Credential:
    """`DefaultAzureCredential`, with short time-outs, clear errors and a way to drop its cache.

    It makes no request until a token is asked for.
    """

    def __init__(self) -> None:
        self._chain = _chain()

    def get_token(self, *scopes: str, **options: Any) -> AccessToken:
        try:
            return self._chain.get_token(*scopes, **options)
        except (AzureError, OSError, ValueError) as error:
            raise CredentialError(f"No Azure credential gave a token. {_FIX} ({_cause(error)})") from None

    def renew(self) -> None:
        """Forget cached tokens, after a service has refused one that had not expired by our clock."""
        self._chain = _chain()


def _chain() -> DefaultAzureCredential:
    try:
        return DefaultAzureCredential(connection_timeout=5, read_timeout=10, retry_total=1)
    except (OSError, ValueError) as error:
        raise UsageError(f"The AZURE_ variables do not make a credential: {_cause(error)}") from None


def _cause(error: Exception) -> str:
    """The library's account, without its preamble and its links."""
    lines = (line.strip() for line in str(error).splitlines())
    noise = ("DefaultAzureCredential failed", "Attempted credentials", "To mitigate", "Visit http")
    return " ".join(line for line in lines if line and not line.startswith(noise))[:1000]
