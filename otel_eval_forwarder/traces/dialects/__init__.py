"""One small reader for each way in which frameworks record messages.

A dialect is a module with `inputs(span)` and `outputs(span)`. Each gives the span's messages in the
normal form, or none if the span doesn't speak that dialect, or raises `UnreadableError`.
"""

from collections.abc import Callable, Iterable

from otel_eval_forwarder.traces.conversation import WITHHELD, Message
from otel_eval_forwarder.traces.dialects import conventions, events, google_adk, pydantic_ai, wrapped
from otel_eval_forwarder.traces.trace import Span

Reader = Callable[[Span], list[Message]]

_OTHERS = (wrapped, pydantic_ai, google_adk, events)
_INPUTS: list[Reader] = [dialect.inputs for dialect in _OTHERS]
_OUTPUTS: list[Reader] = [dialect.outputs for dialect in _OTHERS]


def inputs(span: Span) -> tuple[list[Message], bool]:
    """What the span was given, and whether that stands in the attribute that Foundry reads."""
    return _first(span, conventions.inputs(span), _INPUTS)


def outputs(span: Span) -> tuple[list[Message], bool]:
    """What the span produced, and whether that stands in the attribute that Foundry reads."""
    return _first(span, conventions.outputs(span), _OUTPUTS)


def _first(span: Span, standard: list[Message], others: Iterable[Reader]) -> tuple[list[Message], bool]:
    if standard and (standard[-1].text or not _is_blank(standard)):
        return standard, True
    for reader in others:
        if not _is_blank(messages := reader(span)):
            return messages, False
        standard = standard or messages
    return standard, False


def _is_blank(messages: list[Message]) -> bool:
    return all(part is WITHHELD for message in messages for part in message.parts)
