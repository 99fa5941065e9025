"""The one way from a trace's spans to its turns, each with the summary that is counted and sampled."""

import re
from collections.abc import Collection, Container, Sequence
from operator import attrgetter

import msgspec

from otel_eval_forwarder.model import labels
from otel_eval_forwarder.model.outcomes import Hint, Outcome
from otel_eval_forwarder.records.v1.turn_pb2 import TurnMark
from otel_eval_forwarder.turns import validation
from otel_eval_forwarder.turns.agents import (
    UNKNOWN,
    agent_key,
    as_label,
    naming_span,
    service_name,
    split_version,
)
from otel_eval_forwarder.turns.boundaries import split_into_turns, sub_agents
from otel_eval_forwarder.turns.dialects import Span
from otel_eval_forwarder.turns.dialects.conventions import MODEL, TOOL
from otel_eval_forwarder.turns.extraction import Extraction, TurnSpans, extract_turn, failure_of, speakers
from otel_eval_forwarder.turns.messages import Message, Turn
from otel_eval_forwarder.turns.summary import Rules, Summary, own_trace_id
from otel_eval_forwarder.turns.trace import (
    NO_PARENT,
    Trace,
    bundle_of,
    is_entry,
    load,
    resource_of,
    service_of,
)
from otel_eval_forwarder.turns.validation import Refusal
from otel_eval_forwarder.turns.values import MAX_CONTENT, as_text, text_of

_EARLIER_MESSAGES, _EARLIER_CHARACTERS = 20, 2000  # A few exchanges, which is all that a follow-up refers to.
_ANSWER_END = 2000  # The characters that are kept of each end of an answer.
_MOST_TOOLS = 256  # Further calls say nothing more about what kind of turn it is.
_CUT_OFF = re.compile("length|max_|content_filter", re.IGNORECASE)
_WORD = re.compile(r"[\u3040-\u9fff]|[^\W\u3040-\u9fff]+")  # Chinese and Japanese go by characters.
_ELIGIBLE = Refusal(Outcome.ELIGIBLE)
_NO_TOKENS = 0, 0
_NO_TURN = Turn((), Message.of("user", []))


class TraceTurn(msgspec.Struct, gc=False):
    """A turn as it was read from its trace."""

    summary: Summary
    finished: bool
    """False while spans that would change the turn may yet come."""
    missing_parent: bytes
    """The parent ID of the turn's furthest ancestor that is here. Empty under a root."""
    trace: Trace
    turn_spans: TurnSpans | None
    own: dict[Span, None] | None = None
    """The spans that belong to this turn, or None if all of the trace's do."""

    @property
    def span_ids(self) -> list[bytes]:
        """The IDs of the turn's agent spans and of all spans below them."""
        return [span.id for span in self.trace.below(self.turn_spans.tops)] if self.turn_spans else []

    def bundle(self) -> bytes:
        """What to store of the turn. If it is all of its trace, these are the very bytes that were read."""
        trace, turn_spans = self.trace, self.turn_spans
        if turn_spans is None or self.own is None:
            return trace.sent
        spans = _with_ancestors(trace, turn_spans, self.own)
        bundle = bundle_of(spans, (record for span in spans for record in trace.logs.get(span.id, ())))
        if not self.summary.many_turns:
            return bundle
        agents, wrappers = ([span.id for span in some] for some in (turn_spans.agents, turn_spans.wrappers))
        mark = TurnMark(turn=TurnMark.Turn(trace_id=trace.id, agents=agents, wrappers=wrappers))
        return bundle + mark.SerializeToString()


def read_turns(
    trace_id: bytes, bundle: bytes, rules: Rules, first: bytes = b"", gone: Container[bytes] = ()
) -> list[TraceTurn]:
    """A trace's turns, earliest first. A trace without a turn gives one refusal.

    Where a trace is read in parts, `first` is the agent span ID of the turn that goes by the trace's ID,
    and `gone` has the IDs of the spans that came before.
    """
    trace = load(trace_id, bundle)
    split = split_into_turns(trace, model_calls=rules.model_calls_as_turns, continued=bool(first))
    if not split:
        finished = bool(trace.tops) and all(is_entry(top) or top.parent_id in gone for top in trace.tops)
        return [TraceTurn(summarize_turnless(trace, rules, finished=finished), finished, b"", trace, None)]
    turns, nested = [], None
    for turn_spans in split:
        is_alone = len(split) == 1 and not first
        own = _spans_of_only_turn(trace, turn_spans) if is_alone else trace.below(turn_spans.tops)
        is_first = trace.spans.get(first) in own if own and first else turn_spans is split[0]
        found, top = extract_turn(trace, turn_spans), trace.top(turn_spans.agents[-1])
        spans = trace.spans.values() if own is None else _with_ancestors(trace, turn_spans, own)
        many = len(split) > 1 or not is_first
        summary = summarize(trace, turn_spans, found, spans, rules, first=is_first, many=many)
        parent = b"" if top.parent_id in NO_PARENT else top.parent_id
        finished = not parent or is_entry(top) or parent in gone
        if not finished and turn_spans in (nested := sub_agents(trace, split) if nested is None else nested):
            summary = msgspec.structs.replace(
                summary, outcome=Outcome.NO_AGENT_SPAN, hint_code=Hint.CALLER_MISSING, hint_detail=""
            )
        # Under a remote parent, no span's end says that the rest of a tool loop isn't coming.
        if parent and found.response and found.response.on_tool:
            finished = False
        turns.append(TraceTurn(summary, finished, parent, trace, turn_spans, own))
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


def _spans_of_only_turn(trace: Trace, turn_spans: TurnSpans) -> dict[Span, None] | None:
    """The spans of a trace's only turn, or None for all. Spans that began after its end and still lack their
    parent are the start of the next turn."""
    if len(trace.tops) == 1:
        return None
    end = max(span.view.end for span in turn_spans.tops)
    parents = {trace.top(span).parent_id for span in turn_spans.agents}
    orphans = (top for top in trace.tops if top.parent_id not in parents and not is_entry(top))
    later = trace.below(top for top in orphans if top.view.start >= end)
    return {span: None for span in trace.spans.values() if span not in later} if later else None


def _with_ancestors(trace: Trace, turn_spans: TurnSpans, own: dict[Span, None]) -> list[Span]:
    return list(own | dict.fromkeys(trace.ancestors(turn_spans.tops[0])))


def summarize(
    trace: Trace,
    turn_spans: TurnSpans,
    found: Extraction,
    spans: Collection[Span],
    rules: Rules,
    *,
    first: bool,
    many: bool,
) -> Summary:
    """`spans` are the turn's own and their ancestors. `first` says that the turn goes by the trace's ID."""
    named, opening, turn = (
        naming_span(trace, turn_spans, found.work),
        turn_spans.agents[0],
        found.turn or _NO_TURN,
    )
    agent, span_id = agent_key(named, rules), _standing_span(turn_spans, named).id
    failure = None if turn.reply else failure_of(turn_spans, found)
    excluded = validation.exclusion(spans, agent, rules)
    refusal = excluded or validation.refusal_of(turn_spans, found, failure)
    as_sent = None if refusal else validation.refusal_as_sent(spans, found, rules, many_turns=many)
    if trace.overflowed and not excluded:  # The spans that were dropped may be the cause of any fault.
        refusal, as_sent = refusal and validation.OVERFLOWED, validation.OVERFLOWED
    outcome, hint, detail = refusal or (not rules.delivering and as_sent) or _ELIGIBLE
    if excluded:
        turn = _NO_TURN
    calls = [span for span in found.work if span.kind is MODEL]
    executions = [span for span in found.work if span.kind is TOOL]
    tools, failed_tools = tuple(map(as_label, turn.tools[:_MOST_TOOLS])), _failed_tools(turn, executions)
    earlier = [m for m in turn.history[-_EARLIER_MESSAGES:] if m.role in ("user", "assistant") and m.text]
    conversation_id, user_id = _identities(opening, spans)
    input_tokens, output_tokens = _tokens(trace, turn_spans)
    return Summary(
        turn_id=trace.id if first else own_trace_id(trace.id, span_id),
        trace_id=trace.id,
        agent=agent,
        outcome=outcome,
        hint_code=hint,
        hint_detail=detail,
        user_text=_storable(turn.request.text[:MAX_CONTENT]),
        earlier_text=_joined_texts(earlier) if earlier else "",
        earlier_requests=_joined_texts([m for m in earlier if m.role == "user"]) if earlier else "",
        answer=_storable(_both_ends(turn.answer)),
        tools=tools,
        tool_error=bool(failed_tools),
        failed_tools=tuple(map(as_label, filter(None, failed_tools[:_MOST_TOOLS]))),
        steps=len(calls) + len(executions) or _steps_in_messages(turn),
        loops=_loops(turn),
        cut_off=_is_cut_off(turn, turn_spans, found.work),
        repeated=_repetition(turn) if earlier else 0.0,
        error=validation.error_label(failure) if failure else "",
        started_at=opening.view.start / 1e9,
        ended_at=max([span.view.end for span in turn_spans.agents]) / 1e9,
        service=as_label(service_of(named).name),
        conversation_id=conversation_id,
        user_id=user_id,
        labels=_labels(agent, named, calls, tools, spans, rules),
        input_tokens=input_tokens,
        output_tokens=output_tokens,
        weight=opening.weight() or trace.top(opening).weight() or 1.0,
        agent_span_id=span_id,
        many_turns=many,
        needs_copy=as_sent is not None,
    )


def summarize_turnless(trace: Trace, rules: Rules, *, finished: bool = True) -> Summary:
    """The refusal of a trace that holds no turn."""
    spans = list(trace.spans.values())
    refusal = validation.exclusion(spans, None, rules) or validation.why_no_turn(trace, finished=finished)
    conversation_id, user_id = _identities(spans[0], spans) if spans else ("", "")
    return Summary(
        turn_id=trace.id,
        trace_id=trace.id,
        agent=as_label(service_name(spans[0])) if spans else UNKNOWN,
        outcome=refusal.outcome,
        hint_code=refusal.hint,
        hint_detail=refusal.detail,
        started_at=min((span.view.start for span in spans), default=0) / 1e9,
        ended_at=max((span.view.end for span in spans), default=0) / 1e9,
        conversation_id=conversation_id,
        user_id=user_id,
    )


def _standing_span(turn_spans: TurnSpans, named: Span) -> Span:
    """The span that stands for the turn, in its ID and in the judged copy."""
    outermost = (turn_spans.wrappers or turn_spans.agents)[0]
    return named if named is outermost or named.invokes_agent else outermost


def _in_fixed_order(spans: Collection[Span]) -> list[Span]:
    """The spans by ID, so that the order of arrival decides nothing."""
    return sorted(spans, key=attrgetter("id"))


def _identities(agent: Span, spans: Collection[Span]) -> tuple[str, str]:
    """The IDs of the conversation and the user: the agent span's own, or else any other's."""
    session, user = agent.session(), agent.user()
    for span in () if session and user else _in_fixed_order(spans):
        if span is not agent:
            session, user = session or span.session(), user or span.user()
    return session and as_label(session), user and as_label(user)


def _labels(
    agent: str, named: Span, calls: list[Span], tools: tuple[str, ...], spans: Collection[Span], rules: Rules
) -> labels.Labels:
    """A turn's labels. Its model is the last one that it called."""
    service = service_of(named)
    model = (calls[-1].model() if calls else "") or named.model()
    values = {
        labels.VERSION: split_version(agent)[1] or named.agent_version() or service.version,
        labels.MODEL: model or next(filter(None, (span.model() for span in reversed(calls))), ""),
        labels.ENVIRONMENT: service.environment or named.environment(),
    }
    for name in rules.label_attributes:
        on_spans = (span.text(name) or span.metadata(name) for span in (named, *_in_fixed_order(spans)))
        value = next(filter(None, on_spans), "") or text_of(resource_of(named), name).strip()
        values[name] = value or values.get(name, "")
    pairs = [(name, as_label(value)) for name, value in values.items() if value]
    return tuple(sorted({*pairs, *[(labels.TOOL, tool) for tool in tools if tool]}))


def _tokens(trace: Trace, turn_spans: TurnSpans) -> tuple[int, int]:
    """The sums over the turn's outermost model calls that state any, or else over its agent spans.

    Two instrumentations may have recorded a call, one inside the other. An agent span's own count comes
    second because some frameworks add up the agent's whole life there.
    """
    given = made = 0
    queue, seen = turn_spans.agents + turn_spans.unlinked, set()
    for span in queue:
        counts = span.tokens() if span.kind is MODEL else _NO_TOKENS
        if counts != _NO_TOKENS:
            given, made = given + counts[0], made + counts[1]
        elif span.id in trace.children and span not in seen:
            seen.add(span)
            queue += trace.children[span.id]
    if given or made:
        return given, made
    stated = [span.tokens() for span in turn_spans.agents]
    return sum(counts[0] for counts in stated), sum(counts[1] for counts in stated)


def _failed_tools(turn: Turn, executions: list[Span]) -> list[str]:
    """The names of the tools whose spans or results say that they failed. An unknown name is empty."""
    failed = [span.tool_name() for span in executions if span.failed]
    if failed_ids := [result.id for result in turn.results if result.failed]:
        names = {call.id: call.name for call in turn.calls}
        failed += [names.get(call_id, "") for call_id in failed_ids]
    return list(dict.fromkeys(failed))


def _steps_in_messages(turn: Turn) -> int:
    return len(turn.tools) + sum(message.role == "assistant" for message in turn.response)


def _loops(turn: Turn) -> int:
    calls = turn.calls if len(turn.tools) > 1 else []
    return len(calls) - len({(call.name, as_text(call.arguments)) for call in calls})


def _is_cut_off(turn: Turn, turn_spans: TurnSpans, work: list[Span]) -> bool:
    if turn.reply and (reason := turn.reply.finish_reason):
        return _CUT_OFF.search(reason) is not None
    return any(span.cut_off() for span in (turn_spans.agents[-1], *speakers(work)[-1:]))


def _repetition(turn: Turn) -> float:
    previous = next((m.text for m in reversed(turn.history) if m.role == "user" and m.text), "")
    return similarity(previous, turn.user_text) if previous else 0.0


def similarity(previous: str, request: str) -> float:
    """The Jaccard similarity of two requests' words."""
    now, before = (set(_WORD.findall(t[:_EARLIER_CHARACTERS].lower())) for t in (request, previous))
    return len(now & before) / len(now | before) if before else 0.0


def _both_ends(text: str) -> str:
    return text if len(text) <= 2 * _ANSWER_END else text[:_ANSWER_END] + text[-_ANSWER_END:]


def _joined_texts(messages: Sequence[Message]) -> str:
    return _storable("\n".join(message.text for message in messages)[-_EARLIER_CHARACTERS:])


def _storable(text: str) -> str:
    """PostgreSQL takes no NUL in a text."""
    return text.replace("\0", "\ufffd")
