"""Entra tokens for Azure Monitor's two endpoints."""

from typing import Any
from urllib.parse import urlsplit

from azure.core.credentials import TokenCredential
from azure.core.exceptions import AzureError
from azure.core.pipeline import PipelineRequest
from azure.core.pipeline.policies import BearerTokenCredentialPolicy

from otel_eval_forwarder.errors import ForwarderError
from otel_eval_forwarder.settings.types import is_loopback


class NoTokenError(ForwarderError):
    pass


class TokenPolicy(BearerTokenCredentialPolicy[Any, Any]):
    """Azure's own policy, but for allowing plain HTTP on loopback and naming a failure."""

    def __init__(self, credential: TokenCredential, scope: str) -> None:
        super().__init__(credential, scope)
        self._scope = scope

    def on_request(self, request: PipelineRequest[Any]) -> None:
        if is_loopback(urlsplit(request.http_request.url).hostname or ""):
            request.context.options["enforce_https"] = False
        try:
            super().on_request(request)
        except AzureError:
            raise NoTokenError(
                f"The Azure credential gave no token for {self._scope}. Run `otel-eval-forwarder check`."
            ) from None
