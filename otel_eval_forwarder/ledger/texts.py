"""The types of the columns that hold users' words. They mask whatever is read from them.

That matters for what was stored under other settings. It sits below every query, so that no page, command or
judge can forget it.
"""

from collections.abc import Callable
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

from sqlalchemy import Dialect, Engine, LargeBinary, Text, TypeDecorator

from otel_eval_forwarder.redaction import NO_REDACTION, Redaction

# Each engine has a dialect of its own, which is all that a column's type is told of its connection.
_redactions: WeakKeyDictionary[Dialect, Callable[[], Redaction]] = WeakKeyDictionary()


def mask_reads(engine: Engine, make: Callable[[], Redaction]) -> None:
    """The redaction is made at the first read of a text, so that other commands start without it."""
    _redactions[engine.dialect] = cache(make)


def has_masking(engine: Engine) -> bool:
    return engine.dialect in _redactions


def redaction_of(dialect: Dialect) -> Redaction:
    return _redactions[dialect]() if dialect in _redactions else NO_REDACTION


class UserText(TypeDecorator[str]):
    """A text that may quote a conversation."""

    impl, cache_ok = Text, True

    def process_result_value(self, value: Any, dialect: Dialect) -> str | None:
        return redaction_of(dialect).text(value) if value else value


class PackedBundle(TypeDecorator[bytes]):
    impl, cache_ok = LargeBinary, True

    def process_result_value(self, value: Any, dialect: Dialect) -> bytes | None:
        return redaction_of(dialect).stored(value) if value else value
