"""Reads cases: the rows that `export` wrote, or requests that a person typed, one on each line."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

import msgspec
from xxhash import xxh3_128_hexdigest

from otel_eval_forwarder.errors import ForwarderError, UsageError
from otel_eval_forwarder.files.loader import bytes_of
from otel_eval_forwarder.ledger.states import Verdict
from otel_eval_forwarder.model.criteria import Level
from otel_eval_forwarder.redaction.placeholders import PLACEHOLDER
from otel_eval_forwarder.turns.agents import split_version
from otel_eval_forwarder.turns.messages import Turn
from otel_eval_forwarder.turns.row_formats import Row, turn_from_row
from otel_eval_forwarder.turns.values import UnreadableError

MAX_CASES = 5_000  # Far more than a regression set needs, and as many as a replay can hold in memory.

_EXPECTED = 'Each line should be a request, a row like {"query": "..."}, or a row that `export` wrote.'
# White space, the byte order marks of joined files, commas between rows, comments and code fences.
_BETWEEN_ROWS = re.compile(r"(?:[\s\ufeff,]+|(?:#+(?=\s|$)|//|```).*)*")
_JSON_ROW = re.compile(r"""\{|\[\s*[{\]"]|"(?:[^"\\\n]|\\.)*"[ \t,]*$""", re.MULTILINE)
_TABLE_HEADER = re.compile(
    r"""(?:.*[,;\t])?"?(?:query|question|prompt|input)"?(?:[,;\t].*)?""", re.IGNORECASE
)
_CONTROL = re.compile(r"[\0-\x08\x0e-\x1f]")


class PersonsReview(msgspec.Struct, frozen=True):
    judge_verdict: str = ""


class RecordedScore(msgspec.Struct, frozen=True):
    evaluator: str
    verdict: str
    """A person's if it has a review, and otherwise the judge's."""
    reason: str = ""
    criteria_id: str = ""
    """The ID of the criteria under which the judge scored it."""
    review: PersonsReview | None = None


@dataclass(frozen=True)
class Case:
    """A request with its history, and whatever was recorded of its answer."""

    place: str
    """Its file and line."""
    trace_id: str
    """The recorded trace's, or a hash of a request that has none."""
    span_id: str
    agent: str
    level: Level
    turn: Turn
    """Its response is empty if no answer was recorded."""
    right_answer: str
    scores: Mapping[str, RecordedScore]
    """By evaluator."""
    row: Row

    @property
    def masked(self) -> bool:
        """Whether the candidate would get a placeholder in place of a value."""
        sent = (*self.turn.history, self.turn.request)
        return PLACEHOLDER.search(msgspec.json.encode(sent).decode()) is not None

    @property
    def reviews(self) -> dict[str, str]:
        """People's verdicts, by evaluator."""
        return {name: score.verdict for name, score in self.scores.items() if score.review}


@dataclass(frozen=True)
class CaseFiles:
    cases: list[Case]
    repeats: int
    """Rows that were left out because an earlier one is the same case."""


def read_cases(paths: Sequence[Path], default_agent: str | None = None) -> CaseFiles:
    """Of two rows for one case the later is kept, so a newer export can be appended to a set.

    A case that names no agent is the default's, or else that of the others if they all have the same.
    """
    found = (_case(row, f"{path}, line {line}") for path in paths for line, row in _rows(path))
    read = list(islice(found, MAX_CASES + 1))
    if len(read) > MAX_CASES:
        raise UsageError(
            f"A replay takes at most {MAX_CASES:,} cases. `export --limit N` picks the most diverse."
        )
    if not read:
        raise UsageError(f"There is no case in {', '.join(map(str, paths))}. {_EXPECTED}")
    named = {split_version(case.agent)[0] for case in read if case.agent}
    agent = default_agent or (named.pop() if len(named) == 1 else "agent")
    cases = {
        (case.trace_id, case.span_id, case.agent, _request_hash(case.turn), case.turn.answer): case
        for case in read
    }
    return CaseFiles(
        [replace(case, agent=case.agent or agent) for case in cases.values()], len(read) - len(cases)
    )


def _rows(path: Path) -> Iterator[tuple[int, object]]:
    """Each row with its first line. JSON may span lines, or be an array of rows."""
    try:
        data = bytes_of(path)
        text = data.decode(json.detect_encoding(data))
    except ForwarderError as error:
        raise UsageError(f"Cannot read {path}. {error}") from None
    except UnicodeError:
        raise UsageError(f"Cannot read {path}: it is not text. Save it as UTF-8.") from None
    text, decoder = re.sub(r"\r\n?", "\n", text), json.JSONDecoder(strict=False)
    line, counted, end = 1, 0, 0
    while (start := _BETWEEN_ROWS.match(text, end).end()) < len(text):  # type: ignore[union-attr]
        line, counted = line + text.count("\n", counted, start), start
        if _JSON_ROW.match(text, start):
            try:
                value, end = decoder.raw_decode(text, start)
            except (ValueError, RecursionError) as error:
                cause = f"is not JSON ({getattr(error, 'msg', 'too deep')})"
                raise UsageError(f"Cannot read {path}: the row on line {line} {cause}. {_EXPECTED}") from None
            yield from ((line, row) for row in (value if isinstance(value, list) else [value]))
            continue
        end = text.find("\n", start) % (len(text) + 1)
        request = text[start:end].strip()
        is_after_row = text[text.rfind("\n", 0, start) + 1 : start].strip(" \t\ufeff,")
        if is_after_row or _CONTROL.search(request) or _TABLE_HEADER.fullmatch(request):
            raise UsageError(f"Cannot read {path}: line {line} is neither JSON nor a request. {_EXPECTED}")
        yield line, request


def _case(value: object, place: str) -> Case:
    given = {"query": value} if isinstance(value, str) else value
    if not isinstance(given, dict):
        raise UsageError(f"Cannot read {place}: it is neither a request nor a row. {_EXPECTED}")
    row = {key.strip().lower(): field for key, field in given.items() if field not in (None, "")}
    try:
        msgspec.json.encode(row)
        turn = turn_from_row(row)
        scores = msgspec.convert(row.get("scores", []), list[RecordedScore])
    except (msgspec.ValidationError, UnreadableError, UnicodeError, RecursionError) as error:
        cause = f"its `scores` are wrong ({error})" if isinstance(error, msgspec.ValidationError) else None
        raise UsageError(f"Cannot read {place}: {cause or 'its messages cannot be read'}.") from None
    if not turn.user_text:
        raise UsageError(f"Cannot read {place}: it has no `query` with a user's request. {_EXPECTED}")
    _check_copies(row, turn, place)
    return Case(
        place=place,
        trace_id=str(row.get("trace_id") or _request_hash(turn)),
        span_id=str(row.get("span_id", "")),
        agent=str(row.get("agent", "")).strip(),
        level=Level.CONVERSATION if row.get("level") == Level.CONVERSATION else Level.TURN,
        turn=turn,
        right_answer=_text(row.get("ground_truth", "")),
        scores={score.evaluator: _checked(score, place) for score in scores},
        row=row,
    )


def _check_copies(row: Row, turn: Turn, place: str) -> None:
    """An exported row has its request and answer twice, and an edit may have changed only one of them."""
    for name, text in (("query", turn.user_text), ("response", turn.answer)):
        copy = _text(row.get(f"{name}_text", "")).strip()
        if name in row and copy and copy not in text:
            raise UsageError(
                f"In {place}, `{name}` and `{name}_text` differ. Make them agree, or delete one of them."
            )


def _checked(score: RecordedScore, place: str) -> RecordedScore:
    verdict = score.verdict.strip().lower()
    if verdict not in set(Verdict):
        raise UsageError(f"In {place}, the verdict {verdict[:40]!r} is none of {', '.join(Verdict)}.")
    return msgspec.structs.replace(score, verdict=verdict)


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _request_hash(turn: Turn) -> str:
    return xxh3_128_hexdigest(msgspec.json.encode([turn.history, turn.request]))
