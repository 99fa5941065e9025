"""The data of the pages that show turns one by one: a trace, and a window's picks."""

from dataclasses import replace

import msgspec

from otel_eval_forwarder.admin.query import Listing, PageRequest, page_of
from otel_eval_forwarder.ledger.states import Kind
from otel_eval_forwarder.results import funnel
from otel_eval_forwarder.results.explanation import Explanation, explanation, turns_of
from otel_eval_forwarder.results.funnel import PickSummary, WindowSummary
from otel_eval_forwarder.results.scope import NotFoundError, parse_range
from otel_eval_forwarder.results.scores import Score, scores_of
from otel_eval_forwarder.results.transcript import Line, transcript

TURNS_PER_PAGE = 10  # Each turn is shown with its whole history.
_PICKS_PER_PAGE = 100


class TurnView(msgspec.Struct, frozen=True):
    turn: Explanation
    conversation: list[Line]


class TraceView(msgspec.Struct, frozen=True):
    trace: Explanation
    """`trace` and `conversation` repeat the first turn."""
    conversation: list[Line]
    turns: Listing[TurnView]


def trace_view(request: PageRequest) -> TraceView:
    turn_ids = turns_of(request.db, request.settings, request.query.id)
    listed = page_of(turn_ids, request.query.page, TURNS_PER_PAGE)
    turns = {turn_id: _turn(request, turn_id) for turn_id in {turn_ids[0], *listed.rows}}
    first, rows = turns[turn_ids[0]], [turns[turn_id] for turn_id in listed.rows]
    return TraceView(first.turn, first.conversation, Listing(rows, listed.page, listed.more, listed.total))


def _turn(request: PageRequest, turn_id: str) -> TurnView:
    found, turn = explanation(request.db, request.settings, turn_id)
    return TurnView(found, transcript(turn) if turn else [])


class WindowView(msgspec.Struct, frozen=True, kw_only=True):
    window: WindowSummary
    not_covered: int
    """About how many of the valid turns are like no pick."""
    diverse: Listing[PickSummary]
    baseline: Listing[PickSummary]
    scores: dict[str, list[Score]]
    """The picks' scores, by turn ID."""


def window_view(request: PageRequest) -> WindowView:
    db, query = request.db, request.query
    scope = replace(parse_range(query.start, query.end, request.now), agents=(request.agent,), exact=True)
    found = funnel.windows(db, scope, most=1)
    if not found:
        raise NotFoundError("No window of that agent starts and ends at those times. Its page lists them.")
    chosen = funnel.picks_in(db, scope)
    diverse, baseline = (
        page_of([pick for pick in chosen if pick.chosen == kind], query.page, _PICKS_PER_PAGE)
        for kind in (Kind.DIVERSE, Kind.BASELINE)
    )
    return WindowView(
        window=found[0],
        not_covered=max(0, round(found[0].valid - sum(pick.stands_for for pick in chosen))),
        diverse=diverse,
        baseline=baseline,
        scores=dict(scores_of(db, [pick.turn_id for pick in (*diverse.rows, *baseline.rows)])),
    )
