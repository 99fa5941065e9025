"""Trace, response and conversation IDs, as people paste or export them."""

import csv
import io
import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from otel_eval_forwarder.errors import UsageError

MAX_FILE_BYTES = 32 * 2**20  # Room for 1,000 exported traces with their messages.

_TRACE_ID = re.compile(r"(?:0x)?([0-9a-f]{32})|00-([0-9a-f]{32})-[0-9a-f]{16}-[0-9a-f]{2}|([0-9a-f-]{36})")
_AROUND = " \t\"'`[](),;\ufeff\u200b\u00a0\u2018\u2019\u201c\u201d"
_BULLET = re.compile(r"^\s*(?:[-*\u2022]|\d{1,4}[.)])\s+")
_NO_DATA_ROW = re.compile(r"#.*|\s*(grand )?totals?:?\s*", re.IGNORECASE | re.DOTALL)  # By its first cell.
_HEADER_ROWS = 50  # How far down a header is looked for.


def trace_id(text: str) -> str:
    """32 lower-case hex digits, from those in any case, a GUID's spelling or a `traceparent`."""
    match = _TRACE_ID.fullmatch("".join(text.split()).strip(_AROUND).lower())
    digits = "".join(match.groups("")).replace("-", "") if match else ""
    if len(digits) == 32 and int(digits, 16):
        return digits
    hint = ""
    if re.fullmatch(r"[0-9a-fA-F]{16}", text):
        hint = " This looks like a span ID."
    elif re.fullmatch(r"[\d.,]+E\+\d+", text, re.IGNORECASE):
        hint = " A spreadsheet has turned it into a number; export the column as text."
    raise UsageError(f"{text[:60]!r} is not a trace ID, which has 32 hex digits, not all zero.{hint}")


def _opaque_id(text: str) -> str:
    if not text.isprintable() or "\N{REPLACEMENT CHARACTER}" in text or len(text) > 512:
        raise UsageError(f"{text[:60]!r} is not an ID, which is up to 512 printable characters of UTF-8.")
    return text


@dataclass(frozen=True)
class IdKind:
    noun: str
    columns: tuple[str, ...]
    """What a header or a JSON key may call it, best first, in lower case and without punctuation."""
    parse: Callable[[str], str]


TRACES = IdKind("trace", ("traceid", "operationid", "id"), trace_id)
RESPONSES = IdKind("response", ("responseid", "respid", "id"), _opaque_id)
CONVERSATIONS = IdKind(
    "conversation", ("conversationid", "convid", "threadid", "sessionid", "id"), _opaque_id
)


def from_arguments(arguments: Sequence[str], kind: IdKind) -> list[str]:
    separators = r"[\r\n,]+" if kind is CONVERSATIONS else r"[\s,;]+"
    words = (word.strip(_AROUND) for argument in arguments for word in re.split(separators, argument))
    return [kind.parse(word) for word in words if word]


def from_file(name: str, content: bytes, kind: IdKind) -> list[str]:
    """A plain list, a table with a header, JSON or JSON Lines. One bad entry refuses it all."""
    if len(content) > MAX_FILE_BYTES:
        raise UsageError(f"{name} is over {MAX_FILE_BYTES // 2**20} MiB. Export the column of IDs alone.")
    if content.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b")):
        raise UsageError(f"{name} is a workbook or an archive. Save the IDs as CSV or plain text.")
    text = content.decode(json.detect_encoding(content), errors="replace")
    found = []
    for place, entry in _entries(name, text, kind):
        try:
            if word := entry.strip().strip(_AROUND):
                found.append(kind.parse(word))
        except UsageError as error:
            raise UsageError(f"{name}, {place}: {error} {_advice(kind)}") from None
    return found


def _entries(name: str, text: str, kind: IdKind) -> Iterator[tuple[str, str]]:
    if re.match(r'\s*(\[\s*)?\{\s*"', text):
        return _from_json(name, text, kind)
    csv.field_size_limit(MAX_FILE_BYTES)
    tables = [(found, mark) for mark in ",;\t|" if (found := _header(text, mark, kind))]
    if tables:
        (_, _, row, column), mark = min(tables)
        return _from_table(text, mark, row, column, kind)
    return _from_list(name, text, kind)


def _column(names: Sequence[str], kind: IdKind) -> tuple[int, int] | None:
    """The rank of the best name among these, and its place. A prefix such as `gen_ai.` is allowed."""
    plain = [re.sub(r"[^a-z0-9]", "", name[:100].lower()).removesuffix("s") for name in names]
    plain = [name.removeprefix("customdimensions").removeprefix("genai") for name in plain]
    return next(((rank, plain.index(name)) for rank, name in enumerate(kind.columns) if name in plain), None)


def _rows(text: str, mark: str) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=mark, skipinitialspace=True)
    return ((reader.line_num, row) for row in reader)


def _header(text: str, mark: str, kind: IdKind) -> tuple[int, int, int, int] | None:
    """Sorts best first: the name's rank, the number of columns negated, the line and the column."""
    for line, row in _rows(text, mark):
        if line > _HEADER_ROWS:
            break
        if found := _column(row, kind):
            return found[0], -len(row), line, found[1]
    return None


def _from_table(text: str, mark: str, header: int, column: int, kind: IdKind) -> Iterator[tuple[str, str]]:
    for line, row in _rows(text, mark):
        if line < header:  # A title, unless lists were joined.
            yield from (
                (f"line {line}", cell) for cell in row if kind is TRACES and _TRACE_ID.fullmatch(cell.lower())
            )
        elif len(row) > column and not _NO_DATA_ROW.fullmatch(row[0]):
            cell = row[column]
            if cell.strip("-: ") and not _column([cell], kind):  # Neither a rule nor a repeated header.
                yield f"line {line}", cell


def _from_list(name: str, text: str, kind: IdKind) -> Iterator[tuple[str, str]]:
    lines = [
        (n, _BULLET.sub("", re.sub(r"(^|\s)#.*", "", line))) for n, line in enumerate(text.splitlines(), 1)
    ]
    rows = [(n, words) for n, line in lines if (words := re.findall(r"[^\s,;\[\]]+", line))]
    for line, words in rows:
        # Any word could be such an ID, so a table's other cells would be taken for more of them.
        if kind is not TRACES and len(rows) > 1 and len(words) > 1:
            raise UsageError(f"{name}, line {line}: it has several values. {_advice(kind)}")
        yield from ((f"line {line}", word) for word in words)


def _from_json(name: str, text: str, kind: IdKind) -> Iterator[tuple[str, str]]:
    records: list[Any] = []
    decoder, blank, end = json.JSONDecoder(strict=False), re.compile(r"[\s\ufeff]*"), 0
    try:
        while (gap := blank.match(text, end)) and gap.end() < len(text):
            value, end = decoder.raw_decode(text, gap.end())
            records += value if isinstance(value, list) else [value]
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{name} is not valid JSON: {error}.") from None
    for number, record in enumerate(records, 1):
        found = _column(list(record), kind) if isinstance(record, dict) else None
        if not found:
            raise UsageError(f"{name}, record {number}: it has no `{kind.noun}_id`.")
        value = list(record.values())[found[1]]
        values = value if isinstance(value, list) else [value]
        yield from ((f"record {number}", str(each)) for each in values if each is not None)


def _advice(kind: IdKind) -> str:
    return f"Give one ID on each line, or a table with a `{kind.noun}_id` column."
