"""JUDGE=inline: a run carries the turns as rows, so Application Insights plays no part."""

from collections.abc import Sequence
from contextlib import suppress

import msgspec

from otel_eval_forwarder.judging.foundry import sources
from otel_eval_forwarder.judging.foundry.definitions import Material
from otel_eval_forwarder.judging.foundry.replies import OutputItem
from otel_eval_forwarder.judging.foundry.runs import FoundryJudge
from otel_eval_forwarder.judging.judge import REMOVED, Capacity, Case, Cause, JudgeError
from otel_eval_forwarder.turns.row_formats import agent_row
from otel_eval_forwarder.turns.stored import stored_turn

MAX_ROW_BYTES = 2_000_000  # Foundry's limit.
REQUEST_BYTES = 4_000_000  # Foundry states none. This much is sent well within a request's time-out.
_MOST_ROWS = 1000  # Far under Foundry's limit, so that a poll can read all the items.


class InlineJudge(FoundryJudge):
    name = "inline"
    reads_insights = False
    material = Material.ROWS
    not_judged_note = "Foundry's run has no item for this turn. Its report may say why."

    @property
    def capacity(self) -> Capacity:
        return Capacity(_MOST_ROWS, REQUEST_BYTES, request_seconds=self._foundry.request_seconds)

    def weigh(self, case: Case) -> int:
        return len(_row(case))

    def _source(self, cases: Sequence[Case]) -> sources.Source:
        rows = []
        for case in cases:
            with suppress(JudgeError):  # It was erased after it was weighed.
                rows.append(msgspec.json.decode(_row(case)))
        return sources.rows(rows)

    def _subject(self, item: OutputItem) -> str:
        return item.turn_id

    def _id(self, case: Case) -> str:
        return case.turn_id


def _row(case: Case) -> bytes:
    """As JSON, which also turns a tool's NaN into the null that a request can carry."""
    packed = case.content()
    if not (turn := packed and stored_turn(bytes.fromhex(case.turn_id), packed)):
        raise JudgeError(Cause.REJECTED, REMOVED)
    row = msgspec.json.encode({"turn_id": case.turn_id, "trace_id": case.trace_id, **agent_row(turn)})
    if len(row) > MAX_ROW_BYTES:
        raise JudgeError(Cause.REJECTED, "Even shortened, it is over Foundry's limit of 2 MB for a row.")
    return row
