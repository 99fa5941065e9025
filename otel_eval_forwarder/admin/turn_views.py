"""The data of the pages about single turns."""

import msgspec

from otel_eval_forwarder.admin.query import Listing, PageRequest, page_of
from otel_eval_forwarder.results.explanation import Explanation, explanation, turns_of
from otel_eval_forwarder.results.transcript import Line, transcript

TURNS_PER_PAGE = 10  # On one page. Each has its whole history.


class TurnView(msgspec.Struct, frozen=True):
    turn: Explanation
    conversation: list[Line]


class TraceView(msgspec.Struct, frozen=True):
    trace: Explanation
    """Of the first turn, as is the conversation."""
    conversation: list[Line]
    turns: Listing[TurnView]


def trace_view(asked: PageRequest) -> TraceView:
    turn_ids = turns_of(asked.db, asked.settings, asked.query.id)
    listed = page_of(turn_ids, asked.query.page, TURNS_PER_PAGE)
    turns = {turn_id: _turn(asked, turn_id) for turn_id in {turn_ids[0], *listed.rows}}
    first, rows = turns[turn_ids[0]], [turns[turn_id] for turn_id in listed.rows]
    return TraceView(first.turn, first.conversation, Listing(rows, listed.page, listed.more, listed.total))


def _turn(asked: PageRequest, turn_id: str) -> TurnView:
    found, turn = explanation(asked.db, asked.settings, turn_id)
    return TurnView(found, transcript(turn) if turn else [])
