"""Tells from a connection's first bytes that its exporter speaks the wrong protocol for the port."""

from enum import StrEnum

from otel_eval_forwarder.settings import Settings


class Mismatch(StrEnum):
    """Each value is a `result` of the metric `exports_total`."""

    GRPC_AT_HTTP = "grpc_at_http_port"
    HTTP_AT_GRPC = "http_at_grpc_port"
    TLS_AT_PLAIN = "tls_at_plain_port"
    PLAIN_AT_TLS = "plain_at_tls_port"

    def hint(self, settings: Settings) -> str:
        grpc, http = settings.grpc_address.dialable, settings.http_address.dialable
        return {
            Mismatch.GRPC_AT_HTTP: f"An exporter sent gRPC to the HTTP port. Point it at {grpc}, "
            "or set `OTEL_EXPORTER_OTLP_PROTOCOL=http/protobuf`.",
            Mismatch.HTTP_AT_GRPC: f"An exporter sent HTTP to the gRPC port. Point it at {http}, "
            "or set `OTEL_EXPORTER_OTLP_PROTOCOL=grpc`.",
            Mismatch.TLS_AT_PLAIN: "An exporter used TLS, which is off here. Start its endpoint with `http://`.",
            Mismatch.PLAIN_AT_TLS: "An exporter did not use TLS. Start its endpoint with `https://`.",
        }[self]


def mismatch_of(start: bytes, *, grpc: bool, tls: bool) -> Mismatch | None:
    """`grpc` and `tls` say what the port expects."""
    is_tls, is_grpc, is_http = (start.startswith(one) for one in (b"\x16\x03", b"PRI * ", b"POST "))
    if tls:
        return Mismatch.PLAIN_AT_TLS if is_grpc or is_http else None
    if is_tls:
        return Mismatch.TLS_AT_PLAIN
    if grpc:
        return Mismatch.HTTP_AT_GRPC if is_http else None
    return Mismatch.GRPC_AT_HTTP if is_grpc else None
