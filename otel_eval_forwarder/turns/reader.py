"""The one way from a trace's spans to its turns."""

import re
from collections.abc import Collection, Container, Sequence
from operator import attrgetter

import msgspec

from otel_eval_forwarder.model.outcomes import Outcome
from otel_eval_forwarder.records.v1.turn_pb2 import TurnMark
from otel_eval_forwarder.turns import validation
from otel_eval_forwarder.turns.agents import UNKNOWN, agent_key, as_label, naming_span, service_name
from otel_eval_forwarder.turns.boundaries import split_into_turns, sub_agents
from otel_eval_forwarder.turns.dialects import Span
from otel_eval_forwarder.turns.dialects.conventions import MODEL, TOOL
from otel_eval_forwarder.turns.extraction import Extraction, TurnSpans, extract_turn, speakers
from otel_eval_forwarder.turns.messages import Message, Turn
from otel_eval_forwarder.turns.summary import Rules, Summary, own_trace_id
from otel_eval_forwarder.turns.trace import NO_PARENT, Trace, bundle_of, by_end, is_entry, load, service_of
from otel_eval_forwarder.turns.values import MAX_CONTENT, as_text

# Sums a turn up for the sampler.

_EARLIER_MESSAGES, _EARLIER_CHARACTERS = 20, 2000  # A few exchanges, which is all that a follow-up refers to.
_ANSWER_END = 2000  # The characters that are kept of each end of an answer.
_MOST_TOOLS = 256  # A longer run says nothing more about what kind of run it is.
_CUT_OFF = re.compile("length|max_|content_filter", re.IGNORECASE)
_WORD = re.compile(r"[\u3040-\u9fff]|[^\W\u3040-\u9fff]+")  # Chinese and Japanese go by characters.
_id = attrgetter("id")  # The order of arrival must not decide.
_end = attrgetter("view.end")
_ELIGIBLE = Outcome.ELIGIBLE, ""
_NO_TURN = Turn((), Message.of("user", []))


def summarize(
    trace: Trace,
    run: TurnSpans,
    found: Extraction,
    spans: Collection[Span],
    rules: Rules,
    *,
    first: bool,
    many: bool,
) -> Summary:
    """`spans` are the run's own and their ancestors. `first` says that the turn goes by the trace's ID."""
    named, turn = naming_span(run, found.work), found.turn or _NO_TURN
    agent, span_id = agent_key(named, rules), standing_span(run, named).id
    failure = None if turn.reply else failure_of(run, found)
    excluded = validation.exclusion(spans, agent, rules)
    refusal = excluded or validation.fault(run, found, failure)
    as_sent = None if refusal else validation.fault_as_sent(spans, found, rules, many_turns=many)
    if trace.overflowed and not excluded:  # The spans that were dropped may be the cause of any fault.
        refusal, as_sent = refusal and validation.OVERFLOWED, validation.OVERFLOWED
    outcome, hint = refusal or (not rules.delivering and as_sent) or _ELIGIBLE
    if excluded:
        turn = _NO_TURN
    steps, tool_error = _steps(turn, found.work)
    version = service_of(named)[1]
    conversation_id, user_id = identities(run.agents[0], spans)
    return Summary(
        turn_id=trace.id if first else own_trace_id(trace.id, span_id),
        trace_id=trace.id,
        agent=agent,
        outcome=outcome,
        hint=hint,
        user_text=turn.request.text[:MAX_CONTENT].replace("\0", "\ufffd"),
        earlier_text=_earlier_text(turn.history),
        answer=_both_ends(turn.answer).replace("\0", "\ufffd"),
        tools=tuple(map(as_label, turn.tools[:_MOST_TOOLS])),
        tool_error=tool_error,
        steps=steps,
        loops=_loops(turn) if len(turn.tools) > 1 else 0,
        cut_off=_is_cut_off(turn, run, found.work),
        repeated=_repetition(turn) if len(turn.history) > 1 else 0.0,
        error=validation.error_label(failure) if failure else "",
        started_at=run.agents[0].view.start / 1e9,
        ended_at=max(map(_end, run.agents)) / 1e9,
        conversation_id=conversation_id,
        user_id=user_id,
        version=version and as_label(version),
        agent_span_id=span_id,
        many_turns=many,
        needs_copy=as_sent is not None,
    )


def summarize_turnless(trace: Trace, rules: Rules, *, finished: bool = True) -> Summary:
    spans = list(trace.spans.values())
    outcome, hint = validation.exclusion(spans, None, rules) or validation.why_no_turn(
        trace, finished=finished
    )
    conversation_id, user_id = identities(spans[0], spans) if spans else ("", "")
    return Summary(
        turn_id=trace.id,
        trace_id=trace.id,
        agent=as_label(service_name(spans[0])) if spans else UNKNOWN,
        outcome=outcome,
        hint=hint,
        started_at=min((span.view.start for span in spans), default=0) / 1e9,
        ended_at=max((span.view.end for span in spans), default=0) / 1e9,
        conversation_id=conversation_id,
        user_id=user_id,
    )


def standing_span(run: TurnSpans, named: Span) -> Span:
    """The span that stands for the turn, in its ID and in the judged copy."""
    outermost = (run.wrappers or run.agents)[0]
    return named if named is outermost or named.invokes_agent else outermost


def failure_of(run: TurnSpans, found: Extraction) -> Span | None:
    """Of an unanswered run: the failed span that best tells why."""
    if found.response and found.response.paused:
        return None
    steps = sorted((span for span in found.work if span.kind in (MODEL, TOOL)), key=by_end)
    failed = [span for span in (*reversed(run.agents), *steps[-1:], *run.wrappers) if span.failed]
    return next((span for span in failed if span.error_type()), failed[0] if failed else None)


def identities(agent: Span, spans: Collection[Span]) -> tuple[str, str]:
    """The IDs of the conversation and the user: the agent span's own, or else any other's."""
    session, user = agent.session(), agent.user()
    for span in () if session and user else sorted(spans, key=_id):
        if span is not agent:
            session, user = session or span.session(), user or span.user()
    return session and as_label(session), user and as_label(user)


def _steps(turn: Turn, work: list[Span]) -> tuple[int, bool]:
    """How many model calls and tool calls there were, and whether a tool failed."""
    steps, tool_error = 0, False
    for span in work:
        if span.kind is TOOL:
            steps += 1
            tool_error = tool_error or span.failed
        elif span.kind is MODEL:
            steps += 1
    if len(turn.response) > 1:
        tool_error = tool_error or any(result.failed for result in turn.results)
    return steps or len(turn.tools) + sum(m.role == "assistant" for m in turn.response), tool_error


def _loops(turn: Turn) -> int:
    calls = turn.calls
    return len(calls) - len({(call.name, as_text(call.arguments)) for call in calls})


def _is_cut_off(turn: Turn, run: TurnSpans, work: list[Span]) -> bool:
    if turn.reply and (reason := turn.reply.finish_reason):
        return reason != "stop" and _CUT_OFF.search(reason) is not None
    return any(span.cut_off() for span in (run.agents[-1], *speakers(work)[-1:]))


def _repetition(turn: Turn) -> float:
    """The Jaccard similarity of the words of the request and the previous one."""
    previous = next((m.text for m in reversed(turn.history) if m.role == "user" and m.text), "")
    now, before = (set(_WORD.findall(t[:_EARLIER_CHARACTERS].lower())) for t in (turn.user_text, previous))
    return len(now & before) / len(now | before) if before else 0.0


def _both_ends(text: str) -> str:
    return text if len(text) <= 2 * _ANSWER_END else text[:_ANSWER_END] + text[-_ANSWER_END:]


def _earlier_text(history: Sequence[Message]) -> str:
    if not history or (len(history) == 1 and history[0].role == "system"):
        return ""
    texts = [m.text for m in history[-_EARLIER_MESSAGES:] if m.text and m.role in ("user", "assistant")]
    return "\n".join(texts)[-_EARLIER_CHARACTERS:].replace("\0", "\ufffd")


class TraceTurn(msgspec.Struct, gc=False):
    summary: Summary
    finished: bool
    """False while spans that would change it may yet come."""
    missing_parent: bytes
    """The parent ID of its furthest ancestor that is here. Empty under a root."""
    trace: Trace
    run: TurnSpans | None
    own: dict[Span, None] | None = None
    """Its spans, unless it has all of the trace's."""

    @property
    def span_ids(self) -> list[bytes]:
        """Those of its agent spans and all below them."""
        return [span.id for span in self.trace.below(self.run.tops)] if self.run else []

    def bundle(self) -> bytes:
        """What to store of it. For a turn that is all of its trace, the very bytes that were read."""
        trace, run = self.trace, self.run
        if run is None or self.own is None:
            return trace.sent
        spans = _with_ancestors(trace, run, self.own)
        bundle = bundle_of(spans, (record for span in spans for record in trace.logs.get(span.id, ())))
        if not self.summary.many_turns:
            return bundle
        agents, wrappers = [span.id for span in run.agents], [span.id for span in run.wrappers]
        mark = TurnMark(turn=TurnMark.Turn(trace_id=trace.id, agents=agents, wrappers=wrappers))
        return bundle + mark.SerializeToString()


def read_turns(
    trace_id: bytes, bundle: bytes, rules: Rules, first: bytes = b"", gone: Container[bytes] = ()
) -> list[TraceTurn]:
    """Earliest first, and never none: a trace without a turn gives one refusal.

    Where a trace is read in parts, `first` is the agent span ID of the turn that goes by the trace's ID,
    and `gone` has the IDs of the spans that came before.
    """
    trace = load(trace_id, bundle)
    runs = split_into_turns(trace, model_calls=rules.model_calls_as_turns, continued=bool(first))
    if not runs:
        tops = trace.tops
        finished = bool(tops) and all(is_entry(top) or top.parent_id in gone for top in tops)
        return [TraceTurn(summarize_turnless(trace, rules, finished=finished), finished, b"", trace, None)]
    turns, nested = [], None
    for run in runs:
        own = _share(trace, run) if len(runs) == 1 and not first else trace.below(run.tops)
        is_first = trace.spans.get(first) in own if own and first else run is runs[0]
        found, top = extract_turn(trace, run), trace.top(run.agents[-1])
        spans = trace.spans.values() if own is None else _with_ancestors(trace, run, own)
        summary = summarize(
            trace, run, found, spans, rules, first=is_first, many=len(runs) > 1 or not is_first
        )
        parent = b"" if top.parent_id in NO_PARENT else top.parent_id
        finished = not parent or is_entry(top) or parent in gone
        if not finished and run in (nested := sub_agents(trace, runs) if nested is None else nested):
            outcome, hint = validation.CALLER_MISSING
            summary = msgspec.structs.replace(summary, outcome=outcome, hint=hint)
        # Under a remote parent, no span's end says that the rest of a tool loop isn't coming.
        if parent and found.response and found.response.on_tool:
            finished = False
        turns.append(TraceTurn(summary, finished, parent, trace, run, own))
    return turns


def remainder(bundle: bytes, turns: list[TraceTurn]) -> bytes:
    """The spans and log records that are none of these turns' own. The turns were read from this bundle."""
    if not turns or turns[0].own is None:
        return b"" if turns else bundle
    trace, taken = turns[0].trace, {span.id for turn in turns for span in turn.own or ()}
    return bundle_of(
        (span for span in trace.spans.values() if span.id not in taken),
        (record for span_id, records in trace.logs.items() if span_id not in taken for record in records),
    )


def _share(trace: Trace, run: TurnSpans) -> dict[Span, None] | None:
    """A trace's only turn has all its spans, but for the first ones of the next: those that began after its
    end, and still lack their parent."""
    tops = trace.tops
    if len(tops) == 1:
        return None
    end = max(span.view.end for span in run.tops)
    parents = {trace.top(span).parent_id for span in run.agents}
    orphans = (top for top in tops if top.parent_id not in parents and not is_entry(top))
    later = trace.below(top for top in orphans if top.view.start >= end)
    return {span: None for span in trace.spans.values() if span not in later} if later else None


def _with_ancestors(trace: Trace, run: TurnSpans, own: dict[Span, None]) -> list[Span]:
    return list(own | dict.fromkeys(trace.ancestors(run.tops[0])))
