"""Masks an export before anything keeps it, and stored content before it leaves."""

from collections.abc import Callable, Mapping

from otel_eval_forwarder.otlp.bundles import Rejections
from otel_eval_forwarder.otlp.signals import Signal
from otel_eval_forwarder.settings import Settings


class Redaction:
    """What other stages ask of redaction. This base class masks nothing. Masking twice changes nothing."""

    def export(self, signal: Signal, export: bytes, rejections: Rejections) -> bytes:
        """An export with nothing to mask is returned as it is. Items that cannot be masked are left out."""
        return export

    def stored(self, packed: bytes, signal: Signal = Signal.TRACES) -> bytes:
        """Mask a packed bundle or export that may have been stored under other settings."""
        return packed

    def bundles(self, packed: Mapping[bytes, bytes]) -> Mapping[bytes, bytes]:
        """Mask packed bundles, which are given by trace ID."""
        return {trace_id: self.stored(one) for trace_id, one in packed.items()}

    def text(self, text: str, trace_id: bytes = b"") -> str:
        """Mask a text, with the placeholders that its values have in that trace."""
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
