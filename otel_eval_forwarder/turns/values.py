"""Attribute values and the JSON inside them."""

import ast
import json
import re
from base64 import b64encode
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import msgspec

from otel_eval_forwarder.model.outcomes import Outcome
from otel_eval_forwarder.records.v1.span_view_pb2 import ValueView

Attributes = Mapping[str, ValueView]

MAX_CONTENT = 262_144
"""The characters of a content attribute that Application Insights' exporter keeps."""

# Far above any tool's data, and low enough that every later encoder has stack to spare.
MAX_DEPTH = 200

_NESTING = frozenset({dict, list})
_decode = msgspec.json.Decoder().decode
_NUMBER_END = re.compile(r"[-.]?|[eE][-+]?")  # What stays unparsed of a number that is cut.
_CUT_MARK = re.compile(r"(\.\.\.|…|truncated[\])>]?)$", re.IGNORECASE)
_STRUCTURE = re.compile(r"""[\s\[]*+\{\s*+(["']|$)|\s*\[[\s\[]*+(["'\]]|$)""")
_MOST_LITERALS = 50_000  # Python's parser takes about 1 KB for each literal.
_WITHHELD = r"(content[ _])?(redacted|elided|masked|scrubbed|omitted|filtered)"
# In brackets, the word may have a reason or a size after it. Markdown's emphasis needs it in capitals.
_PLACEHOLDER = re.compile(
    rf"[\[<] ?{_WITHHELD}( ?[:(-].*| (due to|by|for|because) .*| \d+ (char|byte|token).*| content)? ?[\]>]"
    rf"|(__|\*{{3,}}) ?{_WITHHELD} ?(__|\*{{3,}})|(?-i:\*+(REDACTED|MASKED)\*+|REDACTED)",
    re.IGNORECASE,
)


class UnreadableError(Exception):
    """Content is there, but is cut or is no conversation."""

    def __init__(self, outcome: Outcome = Outcome.BROKEN_SESSION, length: int = 0) -> None:
        self.outcome = outcome
        self.length = length
        """The length of a value that was cut, which is the limit that cut it."""


def plain(value: ValueView | None) -> Any:
    """A value as JSON would hold it."""
    if value is None:
        return None
    if text := value.text:
        return text
    match value.WhichOneof("kind"):
        case None:
            return None
        case "items":
            return [plain(item) for item in value.items.values]
        case "fields":
            return {field.key: plain(field.value) for field in value.fields.values}
        case "data":
            return b64encode(value.data).decode()
        case kind:
            return getattr(value, kind)


def text_of(attributes: Attributes, key: str) -> str:
    """An attribute as text, empty if it is absent."""
    if key not in attributes:
        return ""
    value = attributes[key]
    return value.text or as_text(plain(value))


def as_text(value: Any) -> str:
    if isinstance(value, str):
        return value
    return "" if value is None else msgspec.json.encode(value).decode()


def parsed(value: Any) -> Any:
    """What a JSON string holds. A value that is already structured stays as it is."""
    if not isinstance(value, str):
        return value
    try:
        return _decode(value)
    except (msgspec.MsgspecError, RecursionError) as error:
        ends_early = "truncated" in str(error)
    try:
        # Python's exporters write NaN, and JavaScript's write half an emoji where a text was shortened.
        return json.loads(json.dumps(json.loads(value), ensure_ascii=False).encode(errors="replace"))
    except json.JSONDecodeError as error:
        ends_early |= bool(_NUMBER_END.fullmatch(value, error.pos)) or error.msg.startswith("Unterminated")
    except (ValueError, RecursionError):
        pass
    if value.lstrip().startswith(("[", "{")) and (ends_early or _CUT_MARK.search(value[-16:])):
        raise UnreadableError(Outcome.TRUNCATED, len(value))
    raise UnreadableError


def decoded(value: Any) -> Any:
    """What a string holds as JSON or as a Python literal. Ordinary text stays as it is."""
    if type(value) is not str or value.lstrip()[:1] not in ("[", "{", '"'):
        return value
    try:
        return parsed(value)
    except UnreadableError:
        if not _STRUCTURE.match(value):
            return value
        if "'" in value and (content := from_repr(value)) is not None:
            return content
        raise


def from_repr(text: str) -> Any:
    """What a Python repr holds, as JSON would: an object is its named fields. None if it is no such repr."""
    if text.count(",") < _MOST_LITERALS:
        with suppress(ValueError, TypeError, SyntaxError, MemoryError, RecursionError, UnreadableError):
            return parsed(json.dumps(_literal(ast.parse(text.strip(), mode="eval").body)))
    return None


def _literal(node: ast.expr) -> Any:
    match node:
        case ast.List(items):
            return list(map(_literal, items))
        case ast.Dict(keys, values):
            return {key and _literal(key): _literal(value) for key, value in zip(keys, values, strict=True)}
        case ast.Call(keywords=fields):
            return {field.arg: _literal(field.value) for field in fields}
    return ast.literal_eval(node)


def leniently(value: Any) -> Any:
    """The same as `decoded`, but what can't be decoded stays as it is."""
    try:
        return shallow(decoded(value))
    except UnreadableError:
        return value if isinstance(value, str) else None


def first_of(fields: Mapping[str, Any], *keys: str) -> Any:
    for key in keys:
        if (value := fields.get(key)) is not None:
            return value
    return None


def shallow(value: Any) -> Any:
    """The value itself, unless it nests too deep."""
    if type(value) not in _NESTING:
        return value
    level = [value]
    for _ in range(MAX_DEPTH):
        level = [
            inner
            for outer in level
            for inner in (outer.values() if type(outer) is dict else outer)
            if type(inner) in _NESTING
        ]
        if not level:
            return value
    raise UnreadableError


def is_placeholder(text: str) -> bool:
    """Whether a text stands in for content that was withheld, as `[REDACTED]` does."""
    return len(text) < 64 and _PLACEHOLDER.fullmatch(text.strip()) is not None
