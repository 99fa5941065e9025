"""Reads people's verdicts from a spreadsheet's CSV, from JSON Lines or from a JSON array."""

import csv
import io
import json
import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from otel_eval_forwarder.errors import UsageError

MAX_FILE_BYTES = 32 * 2**20

# Each field, and what a column or a key may call it, best first, in lower case and without punctuation.
_NAMES = {
    "id": ("turnid", "traceid", "operationid", "id"),
    "verdict": ("verdict",),
    "evaluator": ("evaluator",),
    "span_id": ("spanid",),
    "note": ("note", "notes", "comment", "comments"),
    "answer": ("rightanswer", "groundtruth", "answer"),
}
_VERDICTS = {"pass": "pass", "passed": "pass", "fail": "fail", "failed": "fail"}
_HEADER_LINES = 50  # A title may stand above the header.
_SHAPE = "It needs `trace_id` and `verdict`, and may have `evaluator`, `span_id`, `note` and `answer`."
_COMMENT_MARKS = ("#", "//", "```")
_BETWEEN_OBJECTS = re.compile(rf"(?:[\s,\[\]\ufeff]|(?:{'|'.join(_COMMENT_MARKS)}).*)*+")
_JSON_START = re.compile(rf'{_BETWEEN_OBJECTS.pattern}\{{\s*"')


@dataclass(frozen=True, kw_only=True)
class ReviewRow:
    """A field that is absent or empty is None."""

    line: int
    id: str | None
    verdict: str | None
    evaluator: str | None
    span_id: str | None
    note: str | None
    answer: str | None


def read_review_file(name: str, content: bytes) -> list[ReviewRow]:
    """The rows that name a turn or give a verdict."""
    if len(content) > MAX_FILE_BYTES:
        raise UsageError(
            f"{name} is over {MAX_FILE_BYTES // 2**20} MiB. Leave out the columns it need not have."
        )
    try:
        text = content.decode(json.detect_encoding(content))
    except UnicodeDecodeError:
        raise UsageError(f"{name} is not UTF-8 text. Save it as CSV UTF-8, or as JSON Lines.") from None
    records = _json_records if _JSON_START.match(text) else _csv_records
    rows = [_row(line, record) for line, record in records(name, text)]
    return [row for row in rows if row.id or row.verdict]


def _plain(name: str) -> str:
    return re.sub(r"[^a-z]", "", name.lower())


def _row(line: int, record: Mapping[str, Any]) -> ReviewRow:
    cells = {_plain(name): "" if value is None else str(value).strip() for name, value in record.items()}
    fields = {to: next(filter(None, map(cells.get, names)), None) for to, names in _NAMES.items()}
    if verdict := fields["verdict"]:
        fields["verdict"] = _VERDICTS.get(unicodedata.normalize("NFKC", verdict).lower().rstrip("."), verdict)
    return ReviewRow(line=line, **fields)


def _json_records(name: str, text: str) -> Iterator[tuple[int, Mapping[str, Any]]]:
    decoder, start, end, line = json.JSONDecoder(), 0, 0, 1
    while (gap := _BETWEEN_OBJECTS.match(text, end)) and gap.end() < len(text):
        line, start = line + text.count("\n", start, gap.end()), gap.end()
        try:
            record, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError):
            record = None
        if not isinstance(record, dict):
            raise UsageError(f"{name}, line {line}: this is not a whole JSON object. {_SHAPE}")
        yield line, record


def _is_header(cells: Sequence[str]) -> bool:
    names = set(map(_plain, cells))
    return "verdict" in names and not names.isdisjoint(_NAMES["id"])


def _csv_records(name: str, text: str) -> Iterator[tuple[int, Mapping[str, Any]]]:
    lines = io.StringIO(text, newline=None).readlines()
    headers = (
        (number, mark)
        for number, line in enumerate(lines[:_HEADER_LINES])
        for mark in ",;\t|"
        if _is_header(line.split(mark))
    )
    if not (header := next(headers, None)):
        raise UsageError(f"{name} has no header that names its columns. {_SHAPE}")
    above, mark = header
    csv.field_size_limit(MAX_FILE_BYTES)
    reader = csv.reader(lines[above:], delimiter=mark, skipinitialspace=True, strict=True)
    names: list[str] = []
    try:
        for cells in reader:
            if _is_header(cells):  # Joined files have several.
                names = cells
            elif any(map(str.strip, cells[len(names) :])):
                raise csv.Error("it has more cells than the header")
            elif cells and not cells[0].startswith(_COMMENT_MARKS):
                yield above + reader.line_num, dict(zip(names, cells, strict=False))
    except csv.Error as error:
        raise UsageError(
            f"{name}, line {above + reader.line_num}: {error}. Put a text in quotes if it holds {mark!r}, "
            "and double any quote inside it."
        ) from None
