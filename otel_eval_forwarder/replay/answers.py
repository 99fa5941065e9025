"""Runs the cases against a candidate, and makes a turn of each answer and of the spans that came with it."""

import asyncio
import re
import secrets
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from otel_eval_forwarder.intake.limits import TraceCollector
from otel_eval_forwarder.otlp.bundles import Rejections, split, unpack
from otel_eval_forwarder.otlp.signals import Signal
from otel_eval_forwarder.replay.candidates import Attempt, Candidate, NoAnswerError
from otel_eval_forwarder.replay.cases import Case
from otel_eval_forwarder.settings import Settings
from otel_eval_forwarder.turns.evidence import full_turn
from otel_eval_forwarder.turns.messages import Message, Turn, calls_in, last_reply
from otel_eval_forwarder.turns.reader import read_turns
from otel_eval_forwarder.turns.summary import Rules

SPAN_WAIT_SECONDS = 12.0  # For a server's last spans. An SDK exports every 5 s by default.
_FAILURES_IN_A_ROW = 5  # With no answer before them, the candidate is taken to be down.
_TRACE_ID = re.compile(rb"[0-9a-f]{32}")
_RULES = Rules(model_calls_as_turns=True)


@dataclass(frozen=True)
class Answer:
    turn: Turn | None
    """The case's request and history, with what the candidate did about it."""
    problem: str = ""
    """Why there is no turn."""
    steps_unseen: bool = False
    """Whether the recorded answer used tools or passages, and nothing shows whether this one did."""


@dataclass(frozen=True)
class Limits:
    concurrency: int
    seconds: float
    """For each case."""
    with_instructions: bool
    """Whether the candidate is a bare model, which is given the recorded instructions and passages."""


class CandidateSpans:
    """Keeps the OTLP that a candidate sends about the attempts, and no other. Any thread may use it."""

    def __init__(self, settings: Settings) -> None:
        self._settings, self._lock = settings, threading.Lock()
        self._by_attempt: dict[bytes, TraceCollector] = {}

    def expect(self, attempt: Attempt) -> None:
        with self._lock:
            self._by_attempt[attempt.trace_id] = TraceCollector(self._settings)

    def take(self, signal: Signal, export: bytes, rejections: Rejections) -> None:
        """A trace belongs to an attempt by its ID, or by the attempt's ID among its attributes."""
        for fragment in split(signal, export, rejections) if signal is not Signal.METRICS else ():
            with self._lock:
                named = (bytes.fromhex(i.decode()) for i in _TRACE_ID.findall(fragment.bundle))
                if owner := next((i for i in (fragment.trace_id, *named) if i in self._by_attempt), None):
                    self._by_attempt[owner].add([fragment], rejections)

    def turn_of(self, attempt: Attempt, *, finished_only: bool = False) -> Turn | None:
        """The turn with the case's request. Failing that, the outermost: an agent may reword a request."""
        with self._lock:
            bundles = self._by_attempt[attempt.trace_id].bundles()
        read = [one for i, packed in bundles.items() for one in read_turns(i, unpack(packed), _RULES)]
        turns = [
            turn
            for one in sorted(read, key=lambda one: -one.summary.latency)
            if one.turn_spans
            and (one.finished or not finished_only)
            and (turn := full_turn(one.trace, one.turn_spans))
        ]
        request = attempt.case.turn.user_text
        return min(turns, key=lambda turn: request not in turn.user_text, default=None)


async def get_answers(
    cases: Sequence[Case],
    candidate: Candidate,
    limits: Limits,
    spans: CandidateSpans,
    advance: Callable[[], None],
    *,
    spans_come_late: bool,
) -> list[Answer]:
    """One for each case. A command has sent its spans when it ends, and a server sends them later."""
    attempts = [
        Attempt(
            case, secrets.token_bytes(16), secrets.token_bytes(8), limits.with_instructions, limits.seconds
        )
        for case in cases
    ]
    slots, replies, problems = (
        asyncio.Semaphore(limits.concurrency),
        dict[bytes, list[Message]](),
        dict[bytes, str](),
    )

    async def ask(attempt: Attempt) -> None:
        async with slots:
            spans.expect(attempt)
            if not replies and len(problems) >= _FAILURES_IN_A_ROW:
                problems[attempt.trace_id] = "It was not sent, since the candidate had answered no case."
            else:
                try:
                    replies[attempt.trace_id] = await candidate.answer(attempt)
                except NoAnswerError as error:
                    problems[attempt.trace_id] = str(error)
            advance()

    async with asyncio.TaskGroup() as asking:  # On Ctrl-C it waits until each command has been ended.
        for attempt in attempts:
            asking.create_task(ask(attempt))
    waiting = [attempt for attempt in attempts if spans_come_late and attempt.trace_id in replies]
    latest = time.monotonic() + SPAN_WAIT_SECONDS
    while waiting and time.monotonic() < latest:
        await asyncio.sleep(0.2)
        waiting = [attempt for attempt in waiting if not spans.turn_of(attempt, finished_only=True)]
    return [
        _answer(attempt, replies[attempt.trace_id], spans.turn_of(attempt))
        if attempt.trace_id in replies
        else Answer(None, problems[attempt.trace_id])
        for attempt in attempts
    ]


def _answer(attempt: Attempt, printed: Sequence[Message], traced: Turn | None) -> Answer:
    """The answer is the one that the user would get. The spans add the steps and evidence behind it."""
    asked, reply = attempt.case.turn, last_reply(printed)
    response = tuple(printed)
    if traced and (traced.calls or not printed) and not calls_in(printed):
        response = (*(traced.steps if reply else traced.response), *printed)
        reply = reply or traced.reply
    if reply is None and not calls_in(response):
        return Answer(None, "The candidate's answer is empty.")
    own = traced or Turn((), asked.request)
    turn = replace(
        asked,
        response=response,
        reply=reply,
        tools=tuple(call.name for call in calls_in(response)),
        instructions=own.instructions or asked.instructions,
        definitions=own.definitions or asked.definitions,
        passages=asked.passages if attempt.with_instructions and not own.passages else own.passages,
        error="",
    )
    seen = traced or turn.calls or attempt.with_instructions
    return Answer(turn, steps_unseen=not seen and bool(asked.calls or asked.passages))
