"""Gives each turn its outcome: the first check that it fails, or `eligible`."""

import re
from collections.abc import Collection, Iterable
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from otel_eval_forwarder.model.outcomes import Hint, Outcome
from otel_eval_forwarder.turns.agents import excluding_list, has_attribute
from otel_eval_forwarder.turns.dialects import Span, is_content
from otel_eval_forwarder.turns.dialects.conventions import DEFINITIONS, INPUT, MODEL, OUTPUT
from otel_eval_forwarder.turns.extraction import Extraction, TurnSpans, speakers
from otel_eval_forwarder.turns.messages import WITHHELD, Turn
from otel_eval_forwarder.turns.summary import Rules
from otel_eval_forwarder.turns.trace import REPLAY_STATE, Trace, service_of
from otel_eval_forwarder.turns.values import UnreadableError, is_placeholder, parsed, text_of

_SOME_ERROR = "an error"
_ERROR_TYPE = re.compile(r"[\w.:$+-]{1,80}|<class '[\w.]{1,70}'>", re.ASCII)
_ANSWERS = "output|answer|reply|response|completion|result|assistant"
_ANSWER_NAME = re.compile(_ANSWERS, re.IGNORECASE)
_CONTENT_NAME = re.compile(
    f"{_ANSWERS}|input|prompt|question|utterance|transcript|message|conversation"
    r"|[._](in|out|q|msg|text|content|query)$",
    re.IGNORECASE,
)
# The conventions' own names, other conventions' namespaces, and what describes an agent or a call.
_NO_CONTENT_NAME = re.compile(
    r"^gen_ai\.((in|out)put\.messages|system_instructions|tool\.|usage\.)"
    r"|^(code|db|error|exception|http|url|rpc|messaging|otel|user_agent|logfire)\."
    r"|(^|[._])(description|instructions?|parameters|schema|metadata|tools|id|name|type|model|reasons?|format|status|role|goal|tags)$",
    re.IGNORECASE,
)
_PLAIN_NAME = re.compile(r"[\w.:/-]{1,80}", re.ASCII)  # Any other name may itself quote the user.
_WORDS = re.compile(r"[^\W\d_]{2}\W* +\W*\w|[^\W\x00-\x7f]{2}|\w[.?!]$")
_SENTENCE = re.compile(r"(?:[^\W\d_]+,? ){3}\w|[^\W\x00-\x7f]{6}")
_MOST_SEARCHED, _MOST_NAMED = 16, 4  # Spans and attributes.
_SEARCHED_TEXT = 200  # Characters.
_JSON_GROWTH = 8  # Writing a structured value as JSON makes it at most so many times longer.


class Refusal(NamedTuple):
    outcome: Outcome
    hint: Hint = Hint.NONE
    detail: str = ""


OVERFLOWED = Refusal(Outcome.TOO_LARGE, Hint.OVERFLOWED)


def exclusion(spans: Collection[Span], agent: str | None, rules: Rules) -> Refusal | None:
    if _is_replayed(spans):
        return Refusal(Outcome.FILTERED, Hint.REPLAY)
    setting = ""
    if agent and (rules.allow_agents or rules.deny_agents):
        setting = excluding_list(agent, rules.allow_agents, rules.deny_agents)
    if not setting and rules.exclude_attributes and has_attribute(spans, rules.exclude_attributes):
        setting = "EXCLUDE_ATTRIBUTES"
    return Refusal(Outcome.FILTERED, Hint.EXCLUDED, setting) if setting else None


def _is_replayed(spans: Collection[Span]) -> bool:
    """The spans of a replay share their mark, so one resource is enough to look at."""
    last = None
    for last in spans:
        if (state := last.view.trace_state) and REPLAY_STATE in map(
            str.strip, state.decode(errors="replace").split(",")
        ):
            return True
    return last is not None and service_of(last).is_replayed


def why_no_turn(trace: Trace, *, finished: bool) -> Refusal:
    if trace.overflowed:
        return OVERFLOWED
    if trace.logs and not trace.spans:
        return Refusal(Outcome.NO_AGENT_SPAN, Hint.ONLY_LOGS)
    if any(span.kind is MODEL for span in trace.spans.values()):
        return Refusal(Outcome.NO_AGENT_SPAN, Hint.ONLY_MODEL_CALLS if finished else Hint.STILL_RUNNING)
    if unknown := _unknown_attributes(trace.spans.values(), _CONTENT_NAME):
        return Refusal(Outcome.NO_AGENT_SPAN, Hint.UNKNOWN_ATTRIBUTES, unknown)
    return Refusal(Outcome.NO_AGENT_SPAN)


def error_label(failure: Span) -> str:
    """The type of a span's error. A type that reads like a message may quote the user, and is left out."""
    kind = failure.error_type()
    return kind if _ERROR_TYPE.fullmatch(kind) else _SOME_ERROR


def refusal_of(turn_spans: TurnSpans, found: Extraction, failure: Span | None) -> Refusal | None:
    """Why no judge can score the turn."""
    turn = found.turn
    if found.error and (turn is None or turn.user_text):
        return Refusal(found.error.outcome)
    if turn is None or not turn.request.text:
        return Refusal(Outcome.NO_CONTENT, *_why_no_text(turn_spans, found, failure))
    if _has_cut_definitions(turn_spans.agents[0]):
        return Refusal(Outcome.TRUNCATED)
    if found.response and any(call.malformed for call in found.response.calls):
        return Refusal(Outcome.MALFORMED_TOOL_CALL)
    return None if turn.reply else _why_no_reply(turn_spans, found, turn, failure)


def refusal_as_sent(
    spans: Collection[Span], found: Extraction, rules: Rules, *, many_turns: bool
) -> Refusal | None:
    """Why a trace run can't score a sound turn from the application's own spans."""
    if many_turns:
        return Refusal(Outcome.CONTENT_ELSEWHERE, Hint.SHARED_TRACE)
    for span in spans:
        if len(span.item) * _JSON_GROWTH > rules.max_content and _would_be_cut(span, rules.max_content):
            return Refusal(Outcome.TOO_LARGE)
    if found.in_place or found.turn is None:
        return None
    agents = [span for span in spans if span.has_messages and span.invokes_agent]
    texts = set()
    for span in agents:
        with suppress(UnreadableError):
            sides = span.inputs(), span.outputs()
            texts |= {(m.role, m.text) for messages, in_place in sides if in_place for m in messages}
    if {("user", found.turn.user_text), ("assistant", found.turn.answer)} <= texts:
        return None
    if any(_is_no_array(span.text(key)) for span in agents for key in (INPUT, OUTPUT)):
        return Refusal(Outcome.BROKEN_SESSION, Hint.NO_ARRAY)
    return Refusal(Outcome.CONTENT_ELSEWHERE)


def _would_be_cut(span: Span, limit: int) -> bool:
    return span.invokes_agent and any(len(span.text(key)) > limit for key in (INPUT, OUTPUT, DEFINITIONS))


def _is_no_array(text: str) -> bool:
    return bool(text) and not text.startswith("[") and not is_placeholder(text)


def _why_no_text(turn_spans: TurnSpans, found: Extraction, failure: Span | None) -> tuple[Hint, str]:
    if found.turn is not None:
        is_withheld = WITHHELD in found.turn.request.parts
        return _content_hint(turn_spans, found) if is_withheld else (Hint.NO_TEXT, "")
    if any(message.role == "tool" for message in found.inputs):
        return Hint.MID_LOOP, ""
    if unknown := _unknown_attributes(
        [*turn_spans.agents, *speakers(found.work)], _CONTENT_NAME, sentences=True
    ):
        return Hint.UNKNOWN_ATTRIBUTES, unknown
    if any(message.text for message in found.inputs) or (found.response and found.response.reply):
        return Hint.NO_USER_MESSAGE, ""
    hint, detail = _content_hint(turn_spans, found)
    if failure and hint is Hint.CONTENT_OFF:
        return Hint.FAILED_UNRECORDED, f"{error_label(failure)}/{detail}"
    return hint, detail


def _why_no_reply(turn_spans: TurnSpans, found: Extraction, turn: Turn, failure: Span | None) -> Refusal:
    if found.response and found.response.paused:
        return Refusal(Outcome.NO_RESPONSE, Hint.PAUSED)
    if failure:
        return Refusal(Outcome.NO_RESPONSE, Hint.CRASHED, error_label(failure))
    if turn.response and WITHHELD in turn.response[-1].parts:  # The agent did answer, so it did not fail.
        return Refusal(Outcome.NO_CONTENT, *_content_hint(turn_spans, found))
    spans = [*turn_spans.agents, *speakers(found.work)]
    if not turn.response and (unknown := _unknown_attributes(spans, _ANSWER_NAME)):
        return Refusal(Outcome.NO_CONTENT, Hint.UNKNOWN_ATTRIBUTES, unknown)  # One of them may be the answer.
    return Refusal(Outcome.NO_RESPONSE)


def _unknown_attributes(spans: Iterable[Span], name: re.Pattern[str], *, sentences: bool = False) -> str:
    """A few attributes that no dialect reads and that seem to hold what was said, as a hint's detail.

    Words under such a `name` show that, and so may a whole sentence under any name.
    """
    by_name, by_text = set[str](), set[str]()
    for span in islice(spans, _MOST_SEARCHED):
        events = (event.attributes for event in span.view.events if not is_content(event.name, span))
        for attributes in (span.attributes, *events):
            for key in attributes:
                if not _PLAIN_NAME.fullmatch(key) or _NO_CONTENT_NAME.search(key) or is_content(key, span):
                    continue
                text, shown = text_of(attributes, key)[:_SEARCHED_TEXT].strip(), re.sub(r"\d+", "N", key)
                if name.search(key) and _WORDS.search(text) and not is_placeholder(text):
                    by_name.add(shown)
                elif sentences and _SENTENCE.search(text) and not is_placeholder(text):
                    by_text.add(shown)
    return ", ".join([*sorted(by_name), *sorted(by_text - by_name)][:_MOST_NAMED])


def _content_hint(turn_spans: TurnSpans, found: Extraction) -> tuple[Hint, str]:
    """The agent span may be the application's own, above the library that has the switch."""
    general = Hint.CONTENT_OFF, ""
    hints = (span.content_hint() for span in [turn_spans.agents[0], *speakers(found.work)[:2]])
    return next((hint for hint in hints if hint != general), general)


def _has_cut_definitions(agent: Span) -> bool:
    try:
        if (text := agent.text(DEFINITIONS)) and not text.endswith("}]"):
            parsed(text)
    except UnreadableError as error:
        return error.outcome is Outcome.TRUNCATED
    return False
