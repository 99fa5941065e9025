"""Masks an export before anything keeps it. Its libraries load only if redaction is on."""

from collections.abc import Callable, Mapping

from otel_eval_forwarder.otlp.bundles import Rejections
from otel_eval_forwarder.otlp.signals import Signal
from otel_eval_forwarder.settings import Settings


class Redaction:
    """What the other stages ask of redaction. This one masks nothing."""

    def export(self, signal: Signal, export: bytes, rejections: Rejections) -> bytes:
        """One with nothing to mask is returned as it is. Items that cannot be masked are left out."""
        return export

    def bundles(self, packed: Mapping[bytes, bytes]) -> Mapping[bytes, bytes]:
        """Takes packed bundles by trace ID, whose items have been decoded before."""
        return packed

    def text(self, text: str, trace_id: bytes = b"") -> str:
        """With the placeholders that its values have in that trace."""
        return text


NO_REDACTION = Redaction()


def open_redaction(settings: Settings, stored_key: Callable[[], bytes]) -> Redaction:
    """Raises UsageError."""
    if not settings.redacting:
        return NO_REDACTION
    from otel_eval_forwarder.redaction.redactor import Redactor

    return Redactor(
        settings, settings.redact_key.get_secret_value().encode() if settings.redact_key else stored_key()
    )
