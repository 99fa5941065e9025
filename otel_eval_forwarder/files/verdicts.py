"""Reads the file of `sample --verdicts`: JSON Lines of `trace_id` and `passed`, or what `export` wrote."""

from collections import defaultdict
from collections.abc import Iterator
from json import JSONDecodeError, JSONDecoder, detect_encoding
from pathlib import Path
from typing import Any, NamedTuple

from otel_eval_forwarder.errors import ForwarderError
from otel_eval_forwarder.files.loader import bytes_of
from otel_eval_forwarder.turns.summary import Summary

UNNAMED = "verdict"
"""The evaluator of a row that names none."""
_VERDICTS = {"true": "pass", "pass": "pass", "1": "pass", "false": "fail", "fail": "fail", "0": "fail"}
_NO_VERDICT = {"none", "", "skipped", "errored"}
_EXPECTED = 'Each line should be like {"trace_id": "4bf9...", "passed": true}, or a row that `export` wrote.'


class KnownVerdict(NamedTuple):
    evaluator: str
    criteria_id: str
    """Empty unless the row names the criteria that it was scored under."""
    passed: bool
    reason: str


class VerdictFile:
    def __init__(self, path: Path) -> None:
        """A later row replaces an earlier one's verdict for the same turn and evaluator."""
        self._rows: defaultdict[tuple[int, int], dict[str, KnownVerdict]] = defaultdict(dict)
        line = 1
        try:
            data = bytes_of(path)
            for line, row in _rows(data.decode(detect_encoding(data))):  # noqa: B007 (The message names it.)
                self._add(row)
        except JSONDecodeError as error:
            raise ForwarderError(
                f"Cannot read {path}: line {error.lineno} is not JSON. {_EXPECTED}"
            ) from None
        except UnicodeError:
            raise ForwarderError(f"Cannot read {path}: it is not text. Save it as UTF-8.") from None
        except (ValueError, RecursionError) as error:
            raise ForwarderError(f"Cannot read {path}, line {line}: {error}. {_EXPECTED}") from None
        except ForwarderError as error:
            raise ForwarderError(f"Cannot read {path}. {error}") from None
        if not self._rows:
            raise ForwarderError(f"There is no verdict in {path}. {_EXPECTED}")

    def on(self, turn: Summary) -> list[KnownVerdict]:
        """A turn's verdicts. A row without a `span_id` is for every turn of its trace."""
        trace, span, own = map(int.from_bytes, (turn.trace_id, turn.agent_span_id, turn.turn_id))
        keys = (trace, span), (own, 0), (trace, 0)
        return next(([*self._rows[key].values()] for key in keys if key in self._rows), [])

    def _add(self, row: object) -> None:
        fields = _fields(row)
        key = _id("trace_id", fields.get("trace_id")), _id("span_id", fields.get("span_id") or "0")
        if "passed" in fields:
            scores = [fields | {"verdict": fields["passed"]}]
        elif isinstance(fields.get("scores"), list):
            scores = [*map(_fields, fields["scores"])]
        else:
            raise ValueError("it has neither `passed` nor `scores`")
        for score in scores:
            word, evaluator = (
                str(score.get("verdict")).strip().lower(),
                str(score.get("evaluator") or UNNAMED),
            )
            if verdict := _VERDICTS.get(word.removesuffix(".0")):
                reason, criteria_id = (str(score.get(name) or "") for name in ("reason", "criteria_id"))
                self._rows[key][evaluator] = KnownVerdict(evaluator, criteria_id, verdict == "pass", reason)
            elif word not in _NO_VERDICT:
                raise ValueError(f"{word[:40]!r} is neither true nor false")


def _rows(text: str) -> Iterator[tuple[int, object]]:
    """Each with the line on which its value starts. A value may span lines, or be an array of rows."""
    decoder, line, start, end = JSONDecoder(), 1, 0, 0
    while end < len(text):
        if text[end].isspace():
            end += 1
            continue
        line, start = line + text.count("\n", start, end), end
        value, end = decoder.raw_decode(text, start)
        yield from ((line, row) for row in (value if isinstance(value, list) else [value]))


def _fields(row: object) -> dict[str, Any]:
    if not isinstance(row, dict):
        raise ValueError("it is not an object")
    return {name.strip().lower(): value for name, value in row.items()}


def _id(name: str, value: object) -> int:
    """As a number, so that case, `0x`, a UUID's dashes and lost leading zeros make no difference."""
    try:
        return int(value.replace("-", "") if isinstance(value, str) else "", 16)
    except ValueError:
        raise ValueError(f"`{name}` is missing, or is not hexadecimal text") from None
