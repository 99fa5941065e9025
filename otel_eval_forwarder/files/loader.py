"""Turns files of any known format into fragments of traces."""

import json
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import msgspec

from otel_eval_forwarder.errors import ForwarderError
from otel_eval_forwarder.files import FORMATS, insights
from otel_eval_forwarder.files.containers import MAX_FILE_BYTES, TOO_LARGE, payloads, read_binary, stretches
from otel_eval_forwarder.files.formats import (
    MISTYPED,
    Export,
    read_cloudwatch,
    read_console_log,
    read_console_span,
    read_id,
    read_jaeger,
    read_langfuse,
)
from otel_eval_forwarder.otlp.bundles import Fragment, Rejections, UndecodableError, split
from otel_eval_forwarder.otlp.json_encoding import Fields, fields_to_protobuf, signal_of, whole_characters
from otel_eval_forwarder.otlp.signals import Signal

_NO_SPANS = "This JSON holds no spans in a form that is known."
_UNKNOWN = "It is in no format that is known."
# The keys under which Jaeger, Tempo and Langfuse put their traces, and CloudWatch its records.
_WRAPPERS = ("data", "trace", "result", "events", "results", "@message", "message")
_DEEPEST = 6
_contents = msgspec.json.Decoder(dict[str, msgspec.Raw] | list[msgspec.Raw] | str | None)


def read_files(
    paths: Iterable[Path], add: Callable[[list[Fragment], Rejections], None], warn: Callable[[str], None]
) -> None:
    """`-` is standard input. What cannot be read of a file is warned of, and its neighbours are kept."""
    rows = insights.InsightsRows()
    for path in paths:
        file = FileReader(rows)
        try:
            for export in file.exports(bytes_of(path)):
                add(split(*export, file.rejections), file.rejections)
        except ForwarderError as error:
            raise ForwarderError(f"Cannot read {path}. {error}") from None
        for warning in (*file.warnings, *_refused(file.rejections)):
            warn(f"{path}: {warning}")
    rejections = Rejections()
    for export in rows.exports(warn):
        add(split(*export, rejections), rejections)
    for warning in _refused(rejections):
        warn(warning)


def bytes_of(path: Path) -> bytes:
    try:
        with nullcontext(sys.stdin.buffer) if str(path) == "-" else path.open("rb") as file:
            too_large = path.is_file() and path.stat().st_size > MAX_FILE_BYTES
            data = b"" if too_large else file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise ForwarderError(f"{error.strerror}.") from None
    if too_large or len(data) > MAX_FILE_BYTES:
        raise ForwarderError(TOO_LARGE)
    return data


def _refused(rejections: Rejections) -> list[str]:
    return [f"{rejections.count} span(s) refused. {rejections.cause}"] if rejections.count else []


class FileReader:
    """Reads one file. Rows of Application Insights go to `rows`, and everything else comes out as exports."""

    def __init__(self, rows: insights.InsightsRows) -> None:
        self.rejections, self.warnings = Rejections(), list[str]()
        self._all_rows, self._rows = rows, list[dict[str, Any]]()
        self._recognised = False
        self._skipped, self._first_skipped, self._first_problem = 0, "", ""

    def exports(self, data: bytes) -> Iterator[Export]:
        for payload in payloads(data, self._warn):
            if (binary := read_binary(payload)) is not None:
                self._recognised = True
                yield from binary
            elif (rows := insights.csv_rows(text := _utf8(payload))) is not None:
                self._recognised = True
                self._rows += rows
            else:
                yield from self._json(text)
        if self._skipped and not self._recognised:
            raise UndecodableError(f"{self._first_problem or _UNKNOWN} These are read: {FORMATS}.")
        if self._skipped:
            self._warn(f"{self._skipped} unreadable line(s) skipped. The first: {self._first_skipped}")
        self._all_rows.add(self._rows, self.rejections, self._warn)

    def _warn(self, warning: str) -> None:
        if warning not in self.warnings:
            self.warnings.append(warning)

    def _json(self, text: bytes) -> Iterator[Export]:
        for stretch in stretches(whole_characters(text)):
            if stretch.document is None:
                self._skip(stretch.line, stretch.problem, stretch.lines)
            else:
                yield from self._document(stretch.document, stretch.line)

    def _skip(self, line: int, problem: str, lines: int = 1) -> None:
        self._skipped += lines
        self._first_skipped = self._first_skipped or f"line {line}. {problem or 'It is not JSON.'}"
        self._first_problem = self._first_problem or (problem and f"Line {line}: {problem}")

    def _document(self, document: msgspec.Raw, line: int, depth: int = 0) -> Iterator[Export]:
        try:
            document, value = _opened(document)
            if not isinstance(value, Mapping):
                inner = value or []
            elif (exports := self._known(value, document, wrapped=depth > 0)) is not None:
                self._recognised = True
                yield from exports
                return
            else:
                inner = [value[name] for name in _WRAPPERS if name in value]
            if (value and not inner) or depth == _DEEPEST:
                raise UndecodableError(_NO_SPANS)
        except UndecodableError as error:
            self._skip(line, str(error))
        except MISTYPED:
            self._skip(line, "This JSON has a missing or mistyped field, or text that is not UTF-8.")
        else:
            for each in inner:
                yield from self._document(each, line, depth + 1)

    def _known(self, fields: Fields, document: msgspec.Raw, *, wrapped: bool) -> list[Export] | None:
        """The exports in an object, or None if it is of no known kind."""
        signal, names = signal_of(fields), fields.keys()
        if "batches" in names or (wrapped and signal is Signal.TRACES):  # Tempo does not keep to hex IDs.
            export = {"resourceSpans": fields["batches"]} if "batches" in names else fields
            return [(Signal.TRACES, fields_to_protobuf(Signal.TRACES, export, self.rejections, read_id))]
        if signal is Signal.METRICS:
            return []
        if signal:
            return [(signal, fields_to_protobuf(signal, fields, self.rejections))]
        if rebuilt := self._rebuilt(fields, document):
            return [rebuilt]
        if "tables" in names:
            self._rows += insights.table_rows(fields["tables"])
        elif insights.is_row(list(names)):
            self._rows.append(msgspec.json.decode(document))
        else:
            return None
        return []

    def _rebuilt(self, fields: Fields, document: msgspec.Raw) -> Export | None:
        """An object in another tool's format, as OTLP."""
        names = fields.keys()
        if "spans" in names and names & {"traceID", "processes"}:
            return read_jaeger(fields, self.rejections)
        if names >= {"context", "start_time"}:
            return read_console_span(document)
        if names >= {"body", "severity_number"}:
            return read_console_log(document)
        if names >= {"traceId", "spanId"} and names & {"startTimeUnixNano", "body"}:
            return read_cloudwatch(document)
        if (
            "observations" in names
            or names >= {"id", "traceId", "startTime"}
            or names >= {"id", "timestamp", "input", "output"}
        ):
            return read_langfuse(fields, document)
        return None


def _opened(document: msgspec.Raw) -> tuple[msgspec.Raw, Fields | list[msgspec.Raw] | None]:
    """A document with its fields or items. CloudWatch quotes a record, or puts it in a table's cell."""
    value = _contents.decode(document)
    if isinstance(value, str):
        value = _contents.decode(document := msgspec.Raw(value.encode()))
    if isinstance(value, str):
        raise UndecodableError(_NO_SPANS)
    if isinstance(value, dict) and value.keys() == {"field", "value"}:
        return document, [value["value"]] if bytes(value["field"]) == b'"@message"' else []
    return document, value


def _utf8(data: bytes) -> bytes:
    """Bytes that are not text stay as they are, and fail only the span that holds them."""
    encoding = json.detect_encoding(data)
    return data if encoding.startswith("utf-8") else data.decode(encoding, "replace").encode()
