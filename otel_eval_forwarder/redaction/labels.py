"""Finds the label of a value in structured text: the name that says what the value is.

A label may be the value's own key, a key further out (`password: {value: ...}`), the name beside it
(`{name: password, value: ...}`), the flag before it in a list, or the heading of its column.
"""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache

MAX_LABEL = 64  # Only the end of a longer name says what its value is.

NEUTRAL = (
    r"val(?:ues?)?|string|text|data|raw|plain(?:text)?|b ?64|base ?64|hash|header|number|num|no|\d+"
    r"|new|old|current|confirm\w*|again|repeat|primary|secondary|home|work|prod(?:uction)?|dev|staging|live"
)
"""Words that leave a label's meaning as it is, as in `password_confirmation` or `card: {number: ...}`."""
NAME_KEYS = frozenset(
    {"name", "key", "label", "field", "type", "system", "header", "param", "parameter", "id", "title"}
    | {"field name", "parameter name", "parameter key", "header name", "variable", "attribute", "property"}
    | {"k", "setting", "option", "var", "env", "column"}
)
VALUE_KEYS = frozenset({"value", "val", "v", "values", "field value", "parameter value", "header value"})
"""In a pair, a member with one of `NAME_KEYS` gives the label of a member with one of these keys."""

# A tool that fills in a form takes the field's name, and the text to type.
_FIELD_KEYS, _TYPED_KEYS = frozenset({"selector", "field", "label"}), frozenset({"text", "input"})

_WORD_BREAK = re.compile(r"(?<=[a-z])(?=[A-Z0-9])|(?<=[A-Z])(?=[A-Z][a-z]{2}|[0-9])|[_.-]")
_NEUTRAL_KEY = re.compile(rf"(?:(?:{NEUTRAL})(?: |$))+")
_SECRET_HOLDER = re.compile(r"(?:password|secret|api ?key|token|cookie|credential)s?$")
_PAGING = re.compile(r"(?:page|paging|pagination|cursor|next|continuation)$")
_DESCRIPTIVE_KEY = re.compile(
    r"(?:\b(?:id|ids|at|on|by|arn|ref|uri|url|user|login|email|host|server|account|database|region|domain|path"
    r"|file|type|kind|format|pattern|title|label|description|example|default|status|error|message|code|scopes?"
    r"|version|algorithm|provider|source|env|hint|prefix|address|symbol|expir\w*|created|updated)|name)$"
)
_HEADINGS_KEY = re.compile(r"col(?:umn)?s|column names|headers?|fields")
_LIST_OF_NAMES = re.compile(r"\b(?:required|enum|fields|columns|keys|names|scopes|tags)$")
_FLAG = re.compile(rb'"--?[A-Za-z][\w-]*"')
_IDENTIFIER = re.compile(rb'"[A-Za-z_ .-]*"')

_STRING = rb'"[^"\\]*+(?:\\.[^"\\]*+)*+"'
_JSON_TOKEN = re.compile(
    rb"%s(?=(?P<key>\s*:)?)|-?[0-9][0-9.eE+-]*|(?P<open>[\[{])|(?P<close>[\]}])" % _STRING
)
_NEXT_MEMBER = re.compile(rb"\s*,\s*(%s)\s*:\s*(%s|[\w.+-]+)" % (_STRING, _STRING))
_MEMBERS_AHEAD = 4  # How far after its value the name of a pair is looked for.

_HEADING = rb'[ *`"]*+(?:[^\W\d][\w ./#()-]{0,40}+)?[ *`"]*+'
_TABLE_START = re.compile(
    rb"^(?P<piped>%(h)s(?:\|%(h)s)++)\r?\n[ :|+]*+-[-:|+ ]*+\r?\n"
    rb"|(?:\A|^[^\n,;\t]*+\n)(?P<plain>%(h)s(?P<gap>[,;\t])(?! )%(h)s(?:(?P=gap)%(h)s)*+)\r?\n"
    % {b"h": _HEADING},
    re.MULTILINE,
)
_LINE = re.compile(rb"[^\r\n]++")

IsLabel = Callable[[str], bool]


def words(name: str) -> str:
    """`homePhone2` and `HOME_PHONE_2` both give `home phone 2`."""
    return _WORD_BREAK.sub(" ", name).lower()


@lru_cache(maxsize=4096)
def key_words(key: str) -> str:
    """As `words`, for a key. Keys repeat, so they are cached."""
    return words(key).strip()


@lru_cache(maxsize=4096)
def nested_label(outer: str, key: str) -> str:
    """The label of a member with this key, in an object whose own label is `outer`."""
    if outer and _NEUTRAL_KEY.fullmatch(key_words(key)):
        return f"{outer} {key}"[-MAX_LABEL:]
    if key == "token" and _PAGING.search(key_words(outer)):
        return "page token"
    if _SECRET_HOLDER.search(key_words(outer)) and not _DESCRIPTIVE_KEY.search(key_words(key)):
        # The key may name a service, as in `api_keys: {search: ...}`, or be a label of its own.
        return f"credential:{key}"[-MAX_LABEL:]
    return key


@dataclass(slots=True)
class _Container:
    label: str
    is_list: bool
    key: str = ""
    """In an object, the key of the current member."""
    name: str = ""
    """A label that an earlier member or element gave."""
    names_field: bool = False
    """Whether `name` is that of a form's field."""
    headings: dict[int, str] = field(default_factory=dict)
    """In an object that holds a table, the labelled columns by their place."""
    place: int = 0


def json_values(document: bytes, label: str, is_label: IsLabel) -> Iterator[tuple[str, re.Match[bytes]]]:
    """Yield each key, string and number of valid JSON in order, with its label."""
    stack = [inside := _Container(label, is_list=True)]
    for token in _JSON_TOKEN.finditer(document):
        if (kind := token.lastgroup) == "close":
            stack.pop()
            inside = stack[-1]
        elif kind == "key":
            inside.key = _name(token[0])
            yield "", token
        else:
            own = (_element_label if inside.is_list else _member_label)(inside, token, is_label)
            if kind == "open":
                stack.append(inside := _Container(own, is_list=token[0] == b"["))
            else:
                yield _column_label(stack, token, is_label) or own, token


def _column_label(stack: list[_Container], token: re.Match[bytes], is_label: IsLabel) -> str:
    """The heading of a cell in `{columns: [...], rows: [[...]]}`, if it is a label. Notes each heading."""
    if len(stack) < 3 or not (inside := stack[-1]).is_list:
        return ""
    if _HEADINGS_KEY.fullmatch(key_words((outer := stack[-2]).key)):
        if is_label(name := _short_name(token)):
            outer.headings[inside.place] = name
        return ""
    return stack[-3].headings.get(inside.place, "") if outer.is_list else ""


def _member_label(inside: _Container, token: re.Match[bytes], is_label: IsLabel) -> str:
    key = key_words(inside.key)
    if key in VALUE_KEYS and (name := inside.name or _name_ahead(token, is_label)):
        return name
    if key in _TYPED_KEYS and inside.names_field:
        return inside.name
    if (key in NAME_KEYS or key in _FIELD_KEYS) and is_label(name := _short_name(token)):
        inside.name, inside.names_field = name, key in _FIELD_KEYS
    return nested_label(inside.label, inside.key)


def _element_label(inside: _Container, token: re.Match[bytes], is_label: IsLabel) -> str:
    """An element is named by a flag before it, or by the first element of a pair such as a header."""
    name, inside.name = inside.name, ""
    inside.place += 1
    if name and (name.startswith("-") or not _IDENTIFIER.fullmatch(token.string, *token.span())):
        return name
    starts_pair = inside.place == 1 and not _LIST_OF_NAMES.search(key_words(inside.label))
    if (starts_pair or _FLAG.match(token.string, token.start())) and is_label(name := _short_name(token)):
        inside.name = name
    return inside.label


def _name_ahead(token: re.Match[bytes], is_label: IsLabel) -> str:
    place = token.end()
    for _ in range(_MEMBERS_AHEAD):
        if not (member := _NEXT_MEMBER.match(token.string, place)):
            break
        if key_words(_name(member[1])) in NAME_KEYS and is_label(name := _short_name(member, 2)):
            return name
        place = member.end()
    return ""


def _short_name(match: re.Match[bytes], group: int = 0) -> str:
    start, end = match.span(group)
    return _name(match[group]) if end - start <= MAX_LABEL and match.string.startswith(b'"', start) else ""


def _name(string: bytes) -> str:
    text = string.decode(errors="replace")
    return (json.loads(text) if "\\" in text else text[1:-1])[-MAX_LABEL:]


def table_cells(text: bytes, is_label: IsLabel) -> Iterator[tuple[str, int, int]]:
    """Yield the label, start and end of each cell in a labelled column of a Markdown, CSV or TSV table."""
    place = 0
    while table := _TABLE_START.search(text, place):
        gap, place = table["gap"] or b"|", table.end()
        headings = [one.strip(b' *`"').decode() for one in (table["plain"] or table["piped"]).split(gap)]
        columns = [(index, heading) for index, heading in enumerate(headings) if is_label(heading)]
        cell = re.compile(rb'(?:^|[%s])(?: *"((?:[^"]|"")*+)"|[ `]*+([^%s]*+))' % (gap, gap))
        while columns and (line := _LINE.match(text, place)) and line[0].count(gap) >= len(headings) - 1:
            # The space keeps an empty first cell from being taken for the start of the second.
            cells = cell.finditer(b" " + line[0])
            row = [one for _, one in zip(headings, cells, strict=False)]
            for index, heading in columns:
                if index < len(row) and (
                    value := row[index][group := row[index].lastindex or 0].rstrip(b" `")
                ):
                    start = place + row[index].start(group) - 1
                    yield heading, start, start + len(value)
            place = line.end() + 1 + text.startswith(b"\r\n", line.end())
