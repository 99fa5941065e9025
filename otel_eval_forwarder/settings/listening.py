"""The settings for ports and access."""

from typing import Self

from pydantic import (
    FilePath,
    SecretStr,
    model_validator,
)

from otel_eval_forwarder.settings.group import PREFIX, Group, setting
from otel_eval_forwarder.settings.types import Items, ListenAddress


class Listening(Group):
    """Ports and access"""

    grpc_address: ListenAddress = setting("127.0.0.1:4317", "Where OTLP over gRPC is received.")
    http_address: ListenAddress = setting("127.0.0.1:4318", "Where OTLP over HTTP is received.")
    admin_address: ListenAddress = setting("127.0.0.1:4319", "Where probes, metrics and pages are served.")
    tls_cert_file: FilePath | None = setting(
        None, "A PEM certificate chain. Turns TLS on for both OTLP ports."
    )
    tls_key_file: FilePath | None = setting(None, "That certificate's PEM key.")
    tls_client_ca_file: FilePath | None = setting(
        None, "PEM authorities. Exporters must then show a certificate that one of them signed."
    )
    otlp_token: SecretStr | None = setting(None, "A bearer token that both OTLP ports require.")
    admin_token: SecretStr | None = setting(
        None, "A token that the admin port requires, probes aside. Without it, pages stay on loopback."
    )
    admin_hosts: Items = setting(
        (), "Host names by which the pages may be reached, besides `localhost` and IP addresses."
    )
    page_banner: str | None = setting(None, "A line shown at the top of every page, such as `Staging`.")

    @model_validator(mode="after")
    def _tls_is_whole(self) -> Self:
        files = (self.tls_cert_file, self.tls_key_file)
        if (any(files) or self.tls_client_ca_file) and not all(files):
            raise ValueError(f"TLS needs both {PREFIX}TLS_CERT_FILE and {PREFIX}TLS_KEY_FILE")
        return self
