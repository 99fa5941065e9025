"""Puts a conversation together from its turns.

A whole conversation has the form of its last turn, with all the earlier ones as its history. So it is stored,
shown, exported and judged by the code that does so for a turn.

A turn's spans may repeat all the history, a part of it or none. Each turn therefore gives its own request and
response, and the history gives only the exchanges for which there is no turn.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain, pairwise
from os.path import commonprefix
from statistics import median
from typing import Any, NamedTuple

from msgspec.structs import replace
from xxhash import xxh3_128_digest

from otel_eval_forwarder.memory import turn_for
from otel_eval_forwarder.model.labels import TOOL, Labels
from otel_eval_forwarder.model.outcomes import VALID, Hint, Outcome
from otel_eval_forwarder.otlp.bundles import pack, unpack, unpacked_size
from otel_eval_forwarder.turns.agents import split_version
from otel_eval_forwarder.turns.judged import judgeable, notice, shortened, without_middle
from otel_eval_forwarder.turns.messages import Message, Text, Turn, calls_in, last_reply, results_in
from otel_eval_forwarder.turns.reader import similarity
from otel_eval_forwarder.turns.stored import reopen, users_in, write_turn
from otel_eval_forwarder.turns.summary import Rules, Summary
from otel_eval_forwarder.turns.values import MAX_CONTENT, as_text

_READABLE = VALID | {Outcome.NO_RESPONSE, Outcome.MALFORMED_TOOL_CALL}
_REMNANTS = (Hint.STILL_RUNNING, Hint.CALLER_MISSING, Hint.OVERFLOWED)
_UNANSWERED = "[The agent gave no answer.{}]"
_PAUSED = "[The agent stopped to wait for an approval or an outside tool.]"
_ON_A_TOOL = "[The conversation ends on this result of a tool.]"
_GAP = "[The middle of this conversation is left out here, for its length: {} of the user's turns.]"
_MASKED_NOTE = "[Private values are masked, and the same value has a different mask in each turn.]"
_MASK = re.compile(r"\[[A-Z][A-Z0-9_]*_[0-9][a-z]{7}\]")
_SHORTEST_TEMPLATE = 100  # Characters.
_SHORTEST_REPEAT = 12  # Characters. To say "yes" twice is not to ask again.
_LONG_TURNS, _LONG_RATIO = 8, 2.5


def subject_id(conversation_id: str) -> bytes:
    """The ID under which a conversation is drawn, picked and scored. It has the form of a trace ID."""
    return xxh3_128_digest(b"conversation\0" + conversation_id.encode(errors="replace"))


def is_in_conversation(turn: Summary) -> bool:
    """A trace with no turn counts only if it is what is left of one."""
    is_turn = turn.agent_span_id and turn.outcome is not Outcome.NO_AGENT_SPAN
    is_turn = is_turn or turn.hint_code in _REMNANTS
    return bool(turn.conversation_id and is_turn) and turn.hint_code != Hint.REPLAY


def obstacle(turn: Summary) -> Hint:
    """Why this turn keeps its conversation from being judged. What only a trace run minds is no obstacle."""
    if turn.outcome is Outcome.FILTERED:
        return Hint.EXCLUDED_TURN
    is_whole = turn.outcome in _READABLE or (turn.needs_copy and turn.hint_code != Hint.OVERFLOWED)
    # Where the application samples its traces, nothing says that the other turns were kept.
    return Hint.NONE if is_whole and turn.weight <= 1 else Hint.LOST_TURN


def very_long(lengths: Sequence[int]) -> float:
    """From how many turns a conversation stands out among an agent's conversations of these lengths."""
    return max(_LONG_TURNS, _LONG_RATIO * median(lengths or [0]))


def refused(subject: bytes, agent: str, labels: Labels, why: Hint) -> Summary:
    """The summary of a conversation that is counted, and not judged."""
    outcome = Outcome.BROKEN_SESSION if why is Hint.LOST_TURN else Outcome.FILTERED
    return Summary(
        turn_id=subject, trace_id=subject, agent=agent, outcome=outcome, hint_code=why, labels=labels
    )


class Member(NamedTuple):
    """One stored turn of a conversation."""

    turn_id: bytes
    content: bytes
    """Its packed bundle."""
    gap: int = 0
    """How many turns just before it were given up, since the conversation is too long."""


@dataclass
class _Exchange:
    """A request with its response. The agent's opening message has no request."""

    request: Message | None
    response: list[Message] = field(default_factory=list)
    ending: str = ""
    """What the judge is told in place of an answer."""
    gap: int = 0

    @cached_property
    def wording(self) -> tuple[str, str]:
        """The request and the answer as they are in every trace. Each trace masks a value differently."""
        request, reply = (one.text if one else "" for one in (self.request, last_reply(self.response)))
        return _MASK.sub("[]", request), _MASK.sub("[]", reply)

    def is_same(self, other: "_Exchange") -> bool:
        """A history may word the request or the answer otherwise than the turn did, but seldom both."""
        return any(own and own == theirs for own, theirs in zip(self.wording, other.wording, strict=True))

    @property
    def messages(self) -> list[Message]:
        ending = [Message.of("assistant", [Text(self.ending)])] if self.ending else []
        return [*filter(None, [self.request]), *self.response, *ending]


class Conversation:
    """Takes the turns in their order, and reads one at a time."""

    def __init__(self, members: Iterable[Member], rules: Rules) -> None:
        self.obstacle = Hint.NONE
        """Why it cannot be judged whole, if so."""
        self._turns: list[Summary] = []
        self._exchanges: list[_Exchange] = []
        self._instructions: dict[str, str] = {}
        self._definitions: dict[str, dict[str, Any]] = {}
        self._passages: dict[str, None] = {}
        self._left_out: dict[str, None] = {}
        self._users: set[str] = set()
        for member in members:
            with turn_for(unpacked_size(member.content)):
                self._read(member, rules)
            if self.obstacle:
                break
        if not self._turns:  # A purge has taken them.
            self.obstacle = Hint.LOST_TURN

    @property
    def length(self) -> int:
        return sum(1 + one.gap for one in self._exchanges if one.request)

    @property
    def has_unanswered_turn(self) -> bool:
        return any(one.ending not in ("", _PAUSED) for one in self._exchanges)

    def summary(self, agent: str) -> Summary:
        """What the sampler and the counts read. Its labels are its last turn's, with every turn's tools."""
        turns, last = self._turns, self._turns[-1]
        subject = subject_id(last.conversation_id)
        tools = {label for turn in turns for label in turn.labels if label[0] == TOOL}
        requests = [one.request.text for one in self._exchanges if one.request]
        own_words = _without_template(requests)
        long_enough = [request for request in own_words if len(request) >= _SHORTEST_REPEAT]
        return Summary(
            turn_id=subject,
            trace_id=subject,
            agent=agent,
            outcome=Outcome.ELIGIBLE,
            user_text="\n".join([requests[0], *own_words[1:]])[:MAX_CONTENT].replace("\0", "\ufffd"),
            answer=last.answer,
            tools=tuple(chain.from_iterable(turn.tools for turn in turns)),
            tool_error=any(turn.tool_error for turn in turns),
            failed_tools=tuple(dict.fromkeys(name for turn in turns for name in turn.failed_tools)),
            steps=sum(turn.steps for turn in turns),
            loops=sum(turn.loops for turn in turns),
            cut_off=any(turn.cut_off for turn in turns),
            repeated=max((similarity(*pair) for pair in pairwise(long_enough)), default=0),
            started_at=turns[0].started_at,
            ended_at=max(turn.ended_at for turn in turns),
            service=last.service,
            conversation_id=last.conversation_id,
            user_id=next((turn.user_id for turn in turns if turn.user_id), ""),
            labels=tuple(sorted({*last.labels, *tools})),
            input_tokens=sum(turn.input_tokens for turn in turns),
            output_tokens=sum(turn.output_tokens for turn in turns),
            agent_span_id=subject[:8],
        )

    def content(self) -> bytes:
        """Its packed bundle. It names every user, so that a purge of any of them finds it."""
        last = self._turns[-1]
        names = [("gen_ai.conversation.id", last.conversation_id)]
        names += [("user.id", user) for user in sorted(self._users)]
        return pack(
            write_turn(self.whole(), subject_id(last.conversation_id), last.agent, last.ended_at, names)
        )

    def whole(self) -> Turn:
        """Every message once, within the size that a judge is given."""
        instructions = list(dict.fromkeys(filter(None, self._instructions.values())))
        exchanges, gaps = [one.messages for one in self._exchanges], [one.gap for one in self._exchanges]
        kept, left_out = without_middle(exchanges, [*instructions, *self._passages])
        messages, missing, total = list[Message](), 0, 0
        for exchange, gap in zip(kept, gaps, strict=True):
            missing += gap + (not exchange)
            if exchange and missing:
                messages.append(Message.of("assistant", [Text(_GAP.format(missing))]))
                total, missing = total + missing, 0
            messages += exchange
        if messages[-1].role != "assistant":
            messages.append(Message.of("assistant", [Text(_ON_A_TOOL)]))
        left_out += [f"{total} of the {self.length} turns, from the middle"] if total else []
        masked = _MASKED_NOTE if any(_MASK.search(message.text) for message in messages) else ""
        last = max(place for place, message in enumerate(messages) if message.role == "user")
        everything = Turn((), messages[last], tuple(messages), definitions=tuple(self._definitions.values()))
        return Turn(
            history=tuple(messages[:last]),
            request=messages[last],
            response=tuple(messages[last + 1 :]),
            reply=last_reply(messages),
            instructions="\n\n".join(
                filter(
                    None, [*instructions, notice(list({**self._left_out, **dict.fromkeys(left_out)})), masked]
                )
            ),
            definitions=judgeable(everything).definitions,
            passages=tuple(self._passages),
            is_whole=True,
        )

    def _read(self, member: Member, rules: Rules) -> None:
        bundle = unpack(member.content)
        stored = reopen(member.turn_id, bundle, model_calls=True)
        summary, turn = stored.summary(rules), stored.turn()
        self._turns.append(replace(summary, user_text="", earlier_text="", earlier_requests=""))
        self._users |= users_in(summary.trace_id, bundle)
        if obstacle(summary) or not turn:
            self.obstacle = obstacle(summary) or Hint.LOST_TURN
        else:
            self._add(turn, summary, member.gap)

    def _add(self, turn: Turn, summary: Summary, gap: int) -> None:
        self._instructions[split_version(summary.agent)[0]] = turn.instructions
        self._definitions.update((definition["name"], definition) for definition in turn.definitions)
        is_answered, known = bool(turn.reply), self._exchanges
        turn = judgeable(replace(turn, reply=None) if _holds_its_answer(turn) else turn)
        fitted, left_out = shortened(replace(turn, history=()), MAX_CONTENT)
        self._left_out.update(dict.fromkeys(left_out))
        self._passages.update(dict.fromkeys(fitted.passages))
        own = _Exchange(fitted.request, list(fitted.response))
        if not is_answered:
            failure = f" It failed with {turn.error:.500}" if turn.error else ""
            own.ending = _PAUSED if summary.hint_code == Hint.PAUSED else _UNANSWERED.format(failure)
        if known and known[-1].ending == _PAUSED and known[-1].is_same(own):
            paused = known.pop()
            own.gap, again = paused.gap, {call.id for call in calls_in(own.response)}
            if again.isdisjoint(call.id for call in calls_in(paused.response)):
                own.response[:0] = paused.response
        unseen = self._unseen(_exchanges_in(turn.history))
        answered = sum(bool(one.request and one.response) for one in unseen)
        # A history that leaves out tool calls cannot stand in for a turn, whose calls the judge must see.
        if answered and not calls_in(turn.history) and any(calls_in(one.response) for one in known):
            self.obstacle = Hint.NONE if gap else Hint.LOST_TURN
            unseen, answered = [], 0
        own.gap += max(0, gap - answered)
        known += [*unseen, own]

    def _unseen(self, history: list[_Exchange]) -> list[_Exchange]:
        """The exchanges at the end of a history that no earlier turn has given."""
        if not (known := self._exchanges):
            return history
        history, matched, place = [one for one in history if one.request], 0, 0
        for count, told in enumerate(history, 1):
            found = next((i for i in range(place, len(known)) if known[i].is_same(told)), None)
            if found is not None:
                matched, place = count, found + 1
                has_more = calls_in(told.response) and not calls_in(known[found].response)
                if has_more and told.wording == known[found].wording:
                    known[found].response = told.response
        # An answered turn that matched nothing is taken to be there in other words, or in a summary.
        reworded = sum(bool(one.request and not one.ending) for one in known[place:])
        return history[matched + reworded :]


def _holds_its_answer(turn: Turn) -> bool:
    """Whether the turn ends on a tool's result, and its answer is that result or an earlier message."""
    results = [as_text(result.response).strip() for result in results_in(turn.response[-1:])]
    return bool(results and turn.answer) and turn.answer in [*results, *(one.text for one in turn.response)]


def _exchanges_in(history: Sequence[Message]) -> list[_Exchange]:
    exchanges: list[_Exchange] = []
    for message in history:
        if message.role == "user":
            exchanges.append(_Exchange(message))
        elif exchanges:
            exchanges[-1].response.append(message)
        else:
            exchanges.append(_Exchange(None, [message]))
    return exchanges


def _shared_start(texts: Sequence[str]) -> int:
    return len(commonprefix(texts))  # noqa: RUF071 (These are texts, not paths.)


def _without_template(requests: Sequence[str]) -> list[str]:
    """The requests without the long start and end that they all share, unless that is all there is."""
    start = _shared_start(requests)
    end = _shared_start([request[start:][::-1] for request in requests])
    if start + end < _SHORTEST_TEMPLATE or len(set(requests)) == 1:
        return list(requests)
    return [request[start : len(request) - end] for request in requests]
