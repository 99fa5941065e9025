"""The settings for Application Insights and the relay."""

from typing import Annotated, Literal

from pydantic import ByteSize, FilePath, SecretStr

from otel_eval_forwarder.settings.group import Group, setting
from otel_eval_forwarder.settings.types import AnyCase, AzureUrl


class Delivering(Group):
    """Application Insights"""

    deliver: Annotated[Literal["off", "chosen", "all"], AnyCase] = setting(
        "off", "Which traces the sidecar itself sends to Application Insights, repaired."
    )
    appinsights_connection_string: SecretStr | None = setting(None, "Where they are delivered.")
    deliver_with_entra: bool = setting(False, "Authenticate delivery with `DefaultAzureCredential`.")
    deliver_only_repairs: bool = setting(
        False, "With `chosen`, if the application exports there too: skip picks that are scorable as sent."
    )
    deliver_queue_bytes: ByteSize = setting(
        "512MiB", "With `all`: traces waiting for delivery. Past it, new ones are dropped and counted.", gt=0
    )
    appinsights_resource_id: str | None = setting(
        None,
        "The resource's `/subscriptions/...` ID. Arrival is then confirmed, in place of the fixed delay.",
    )
    confirm_timeout_seconds: float = setting(1800, "A pick that has not arrived by then is missing.", gt=0)
    logs_endpoint: AzureUrl = setting(
        "https://api.loganalytics.io", "The query endpoint. It differs in sovereign clouds."
    )


class Relaying(Group):
    """Relay"""

    relay_endpoint: str | None = setting(
        None, "An `http://` or `https://` OTLP back end that gets every export unchanged."
    )
    relay_protocol: Annotated[Literal["grpc", "http/protobuf"], AnyCase] = setting(
        "http/protobuf", "How it is reached."
    )
    relay_headers: SecretStr | None = setting(None, "`NAME=VALUE` pairs, as in `OTEL_EXPORTER_OTLP_HEADERS`.")
    relay_ca_file: FilePath | None = setting(None, "PEM authorities to trust for it.")
    relay_cert_file: FilePath | None = setting(None, "A PEM client certificate to show it.")
    relay_key_file: FilePath | None = setting(None, "That certificate's PEM key.")
    relay_queue_bytes: ByteSize = setting(
        "512MiB", "Exports waiting for the back end. Past it, the oldest are dropped and counted.", gt=0
    )
