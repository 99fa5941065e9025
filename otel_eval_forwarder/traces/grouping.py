"""Tells from their messages which neighbouring runs work on the same request."""

import re
from contextlib import suppress
from itertools import pairwise

import msgspec

from otel_eval_forwarder.traces.conversation import calls_in, results_in
from otel_eval_forwarder.traces.kinds import MODEL
from otel_eval_forwarder.traces.requests import looks_supplied
from otel_eval_forwarder.traces.trace import NO_PARENT, Trace
from otel_eval_forwarder.traces.turns import FoundTurn, Run, find_turn
from otel_eval_forwarder.traces.values import UnreadableError, as_text

_HANDOFF = re.compile("transfer|hand_?(off|over)|delegate|route|escalate", re.IGNORECASE)
_SHORTEST_QUOTE = 20  # Characters. A shorter text is found in another by chance.


class _Piece(msgspec.Struct, gc=False):
    """What one outermost span shows of its run."""

    run: Run
    agent: str
    request: str
    asked_before: int
    """How often the user had said the same, in the history."""
    answer: str | None
    """None if it ended otherwise than on the agent's own words."""
    found: FoundTurn


def grouped(trace: Trace, runs: list[Run]) -> list[Run]:
    """Joins each run to the earlier one that it carries on, if there is one."""
    if len(runs) < 2:
        return runs
    kept: list[Run] = []
    # The latest piece of all, and that with each parent, request, answer and open call.
    latest: dict[object, _Piece] = {}
    overlap = any(b.agents[0].view.start < a.agents[-1].view.end for a, b in pairwise(runs))
    for run in runs:
        piece, parent = _piece(trace, run), run.tops[0].parent_id
        previous = latest.get(parent) or latest.get(None)
        if previous and _is_unlinked(trace, piece, previous):
            previous.run.unlinked += run.tops
            continue
        keys = [("call", result.id) for result in results_in(piece.found.inputs[-1:])]
        # Among concurrent pipelines, the step that answered need not be the previous one.
        is_telling = overlap and len(piece.request) >= _SHORTEST_QUOTE
        waiting = (
            one
            for key in [*keys, piece.request, ("answer", piece.request)]
            if (one := latest.get(key)) and (one.answer is None or is_telling)
        )
        earlier = next((one for one in (*waiting, previous) if one and _carries_on(piece, one)), None)
        if earlier:
            earlier.run.agents += run.agents
            earlier.run.wrappers += run.wrappers
            earlier.answer = piece.answer  # Under its other keys, it waits no more.
            piece.run, piece.request = earlier.run, piece.request or earlier.request
        else:
            kept.append(run)
        calls = calls_in(piece.found.response.messages[-1:]) if piece.found.response else []
        latest.update(dict.fromkeys([None, parent, piece.request or None, ("answer", piece.answer)], piece))
        latest.update((("call", call.id), piece) for call in calls)
    return kept


def is_job(trace: Trace, runs: list[Run], returned: list[str]) -> bool:
    """Whether the last of several runs is an earlier one's step over again, for an unrelated request.

    A chain's last step has instructions of its own, or is given the first request or an earlier answer, or
    gives the answer that is `returned`.
    """
    *earlier, last = (_piece(trace, run) for run in runs)
    first = earlier[0].request
    if not (first and last.request) or last.answer in returned:
        return False
    if looks_supplied(last.request) and any(message.text == first for message in last.found.inputs):
        return False  # A tool's result, in a loop that is written in plain text.
    passed_on = (first, *(one.answer for one in earlier if one.answer))
    is_repeat = _instructions(last) in map(_instructions, earlier)
    return is_repeat and not any(_quotes(last, text) for text in passed_on)


def is_series(trace: Trace, runs: list[Run]) -> bool:
    """Whether one agent was given another request each time, as in a session or a batch job."""
    pieces = [_piece(trace, run) for run in runs]
    requests = {piece.request for piece in pieces} - {""}
    return len({piece.agent for piece in pieces}) == 1 and len(requests) == len(pieces)


def _piece(trace: Trace, run: Run) -> _Piece:
    found = find_turn(trace, run)
    turn, response = found.turn, found.response
    request = turn.user_text if turn else ""
    asked_before = sum(m.role == "user" and m.text == request for m in turn.history) if turn else 0
    answer = response.reply.text if response and response.reply and not response.on_tool else None
    return _Piece(run, run.agents[0].agent_name(), request, asked_before, answer, found)


def _is_unlinked(trace: Trace, piece: _Piece, previous: _Piece) -> bool:
    """Whether it is another agent that ran within the previous one, with spans missing between them."""
    inner, outer = piece.run.agents[0], previous.run.agents[-1]
    return (
        bool(previous.request)
        and piece.agent != previous.agent
        and piece.request != previous.request
        and inner.view.end <= outer.view.end
        and trace.top(inner).parent_id not in (*NO_PARENT, trace.top(outer).parent_id)
    )


def _carries_on(piece: _Piece, earlier: _Piece) -> bool:
    same_agent, answered = piece.agent == earlier.agent, earlier.answer is not None
    if not piece.request:
        is_given_results = any(message.role == "tool" for message in piece.found.inputs[-1:])
        first, before = piece.run.agents[0], earlier.run.agents[-1]
        # A model's client may record, without content, the call that an instrumentation of it does.
        is_echo = first.kind is MODEL and first.view.end <= before.view.end
        return is_given_results or not same_agent or (bool(earlier.request) and (is_echo or not answered))
    if not earlier.request:  # A gateway's span, say, that holds no messages.
        return not same_agent or piece.run.agents[0].view.end <= earlier.run.agents[-1].view.end
    if piece.request == earlier.request:
        return piece.asked_before <= earlier.asked_before and not (same_agent and answered)
    # A handoff may reword the request, and a pipeline passes on the request or the answer.
    return not same_agent and (
        _hands_over(earlier, piece) or _quotes(piece, earlier.request) or _quotes(piece, earlier.answer or "")
    )


def _hands_over(earlier: _Piece, piece: _Piece) -> bool:
    """Whether it stopped at a call that leads to this agent. Any other is a pause, or gives the answer."""
    response = earlier.found.response
    if not (response and response.on_tool and response.calls):
        return False
    call = response.calls[-1]
    said = f"{call.name} {as_text(call.arguments)}".lower()
    is_named = any(text and text.lower() in said for text in (piece.agent, piece.request))
    return is_named or _HANDOFF.search(call.name) is not None


def _instructions(piece: _Piece) -> list[str]:
    texts = [message.text for message in piece.found.inputs if message.role == "system"]
    with suppress(UnreadableError):
        texts.append(piece.run.agents[0].instructions())
    return texts


def _quotes(piece: _Piece, text: str) -> bool:
    return text == piece.request or (len(text) >= _SHORTEST_QUOTE and text in piece.request)
