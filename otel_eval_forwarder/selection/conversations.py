"""Samples whole conversations, with the pools, the choice and the limits that sample turns.

Every replica hands the turns of drawn conversations to the ledger. When a window ends, the lease's holder
puts together those that have gone quiet, and makes one selection for each agent.
"""

import logging
import math
import threading
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import pairwise
from operator import attrgetter

import msgspec

from otel_eval_forwarder.errors import StoreUnavailableError, describe
from otel_eval_forwarder.intake.intake import Intake
from otel_eval_forwarder.intake.pools import Pools
from otel_eval_forwarder.intake.tallies import count, count_turns, scaled
from otel_eval_forwarder.kill_points import kill_point
from otel_eval_forwarder.ledger import conversations
from otel_eval_forwarder.ledger.conversations import Closing
from otel_eval_forwarder.ledger.database import Ledger
from otel_eval_forwarder.ledger.learning import record_choice, sampler_key
from otel_eval_forwarder.ledger.picks import taken
from otel_eval_forwarder.ledger.selections import SERVE, Pick, Selection, chosen_in, record_selection
from otel_eval_forwarder.ledger.shortlists import Waiting
from otel_eval_forwarder.metrics import Metrics
from otel_eval_forwarder.model.criteria import Level
from otel_eval_forwarder.model.outcomes import VALID, Hint
from otel_eval_forwarder.model.windows import Clock, Window
from otel_eval_forwarder.records.v1.shortlist_pb2 import LabelCount, Tally
from otel_eval_forwarder.sampling.choice import Quota
from otel_eval_forwarder.sampling.pool import Entry
from otel_eval_forwarder.sampling.reasons import Feature
from otel_eval_forwarder.selection.budget import Grant, grants
from otel_eval_forwarder.selection.learning import experience, select
from otel_eval_forwarder.settings import Settings
from otel_eval_forwarder.state import chunks
from otel_eval_forwarder.turns.conversations import (
    Conversation,
    Member,
    is_in_conversation,
    refused,
    subject_id,
    very_long,
)
from otel_eval_forwarder.turns.summary import Summary, rules_from

log = logging.getLogger(__name__)

_SLICE_BYTES = 2 * 2**20
_BATCH = 64  # Conversations whose summaries are in memory at once.
_REPEATED = 0.7  # The share of their words that two requests have in common, if one repeats the other.
_RETRY_SECONDS = 30  # How long exporters may take to send again what a restart refused.
_LEAST_PATIENCE = 60  # How long a silent replica is waited for, unless conversations may idle for longer.


def summarize(
    whole: Conversation, agent: str, long_from: float, *, thumbs_down: bool = False, failed: bool = False
) -> Summary:
    """Its summary, with its signs of trouble. `failed` says that a judge has failed one of its turns."""
    summary = whole.summary(agent)
    signs = {
        Feature.THUMBS_DOWN: thumbs_down,
        Feature.FAILED_TURN: failed or whole.has_unanswered_turn,
        Feature.REPEATED: summary.repeated >= _REPEATED,
        Feature.VERY_LONG: whole.length >= long_from,
    }
    return msgspec.structs.replace(summary, signs=tuple(sign for sign, shows in signs.items() if shows))


def conversations_among(
    turns: Mapping[bytes, tuple[Summary, bytes]], settings: Settings
) -> dict[bytes, tuple[Summary, bytes]]:
    """The conversations that turns from a file make, in the turns' own form: by ID, with packed bundles.

    Quiet is measured by the spans' times. As in `serve`, what follows a conversation's end is only counted.
    """
    by_id: defaultdict[str, list[Summary]] = defaultdict(list)
    for turn in sorted((turn for turn, _ in turns.values()), key=attrgetter("started_at")):
        if is_in_conversation(turn):
            by_id[turn.conversation_id].append(turn)
    found, lengths = {}, defaultdict(list)
    for name, own in by_id.items():
        pauses = (after.started_at - before.ended_at for before, after in pairwise(own))
        end = next(
            (n for n, pause in enumerate(pauses, 1) if pause > settings.conversation_idle_seconds), None
        )
        if end:
            first = own[end]
            found[first.turn_id] = _unjudged(first.turn_id, first, Hint.RESUMED), b""
            by_id[name] = own[:end]
        lengths[by_id[name][-1].agent].append(len(by_id[name]))
    rules, long_from = rules_from(settings), {agent: very_long(some) for agent, some in lengths.items()}
    for name, own in by_id.items():
        whole, last = (
            Conversation((Member(one.turn_id, turns[one.turn_id][1]) for one in own), rules),
            own[-1],
        )
        found[subject_id(name)] = (
            (_unjudged(subject_id(name), last, whole.obstacle), b"")
            if whole.obstacle
            else (summarize(whole, last.agent, long_from[last.agent]), whole.content())
        )
    return found


def _unjudged(subject: bytes, turn: Summary, why: Hint) -> Summary:
    about = {"ended_at": turn.ended_at, "conversation_id": turn.conversation_id}
    return msgspec.structs.replace(refused(subject, turn.agent, turn.labels, why), **about)


class ConversationFeed:
    """Hands this replica's drawn turns to the ledger, and says how far it has got."""

    def __init__(self, settings: Settings, intake: Intake, ledger: Ledger, clock: Clock) -> None:
        self._settings, self._intake, self._ledger, self._clock = settings, intake, ledger, clock
        self._pause = min(10, settings.conversation_idle_seconds / 100)
        self._started_at, self._reported_at, self._busy = clock.elapsed(), -math.inf, False
        self._left = False

    def hurry(self) -> None:
        self._reported_at = -math.inf

    def publish(self) -> None:
        """Does so only every few seconds, unless it was hurried or has news."""
        settings, intake, clock = self._settings, self._intake, self._clock
        is_due = clock.elapsed() - self._reported_at >= self._pause or intake.drawn_bytes >= _SLICE_BYTES
        is_due |= not self._busy and bool(intake.open_traces or intake.drawn_bytes)
        if self._left or not (is_due and settings.conversation_budget):
            return
        self._reported_at = clock.elapsed()
        complete_to, began = self._settled_to(), clock.now()
        self._busy = bool(intake.open_traces or intake.drawn_bytes)
        while some := intake.drawn_turns(_SLICE_BYTES):
            with self._ledger.write() as db:
                conversations.add_turns(db, list(some.values()), settings, clock.now())
                conversations.report(db, intake.replica, clock.now(), complete_to=None, busy=True)
            kill_point("drawn turns handed over, not yet deleted")
            intake.drop_drawn_turns(list(some))
            if max(turn.settled_at for turn in some.values()) > began:
                break
        with self._ledger.write() as db:
            conversations.report(db, intake.replica, clock.now(), complete_to=complete_to, busy=self._busy)
            halvings = conversations.halvings(db)
        intake.use_halvings(halvings)

    def leave(self) -> None:
        """At a stop in a fleet, so that the others do not wait for this replica."""
        self._left = True
        with self._ledger.write() as db:
            conversations.leave(db, self._intake.replica)

    def _settled_to(self) -> float | None:
        """The time before which all that this replica received has settled. None if that is not known yet."""
        now, elapsed = self._clock.now(), self._clock.elapsed()
        oldest = min(elapsed, self._intake.oldest_arrival())
        catching_up = (
            0 if self._intake.is_new else min(_RETRY_SECONDS, self._settings.conversation_idle_seconds)
        )
        return now - (elapsed - oldest) if oldest >= self._started_at + catching_up else None


class _UnreadableError(Exception):
    """A conversation could not be read, and now counts as having lost a turn."""


class ConversationChooser:
    def __init__(
        self,
        settings: Settings,
        ledger: Ledger,
        metrics: Metrics,
        *,
        replica: str,
        clock: Clock,
        stopping: threading.Event,
    ) -> None:
        self._settings, self._ledger, self._metrics = settings.for_conversations, ledger, metrics
        self._replica, self._clock, self._stopping = replica, clock, stopping
        self._rules, self._dry_run = rules_from(settings), not settings.sending
        self._lock = threading.Lock()
        self._steady_since = self._stepped_at = clock.elapsed()

    def ask_for_flush(self) -> None:
        if self._settings.budget:
            with self._ledger.write() as db:
                conversations.ask_for_flush(db, self._replica, self._clock.now())

    def step(self) -> None:
        """Choose among the conversations that had ended by the latest window's end, or by a later flush."""
        if not self._settings.budget:
            return
        with self._lock:
            settings, idle = self._settings, self._settings.conversation_idle_seconds
            conversations.fit_draws(self._ledger, settings, self._clock.now())
            complete_to = conversations.complete_to(self._ledger, self._patience(), idle, self._clock.now())
            with self._ledger.read() as db:
                flushed_at = conversations.flushed_at(db)
            window_start = Window.at(complete_to, settings.window_seconds).start
            due = flushed_at if window_start < flushed_at <= complete_to else window_start
            if due and (closing := conversations.close(self._ledger, due - idle)):
                self._choose_all(Window.at(due - 0.001, settings.window_seconds), closing)
            self._stepped_at = self._clock.elapsed()

    def _patience(self) -> float:
        """Silence counts only while this replica itself has been running and reaching the ledger."""
        elapsed = self._clock.elapsed()
        patience = max(_LEAST_PATIENCE, self._settings.conversation_idle_seconds)
        if elapsed - self._stepped_at > _LEAST_PATIENCE / 2:
            self._steady_since = elapsed
        return patience if elapsed - self._steady_since >= _LEAST_PATIENCE / 2 else math.inf

    def _choose_all(self, window: Window, closing: Sequence[Closing]) -> None:
        by_agent = defaultdict(list)
        for one in closing:
            by_agent[one.agent].append(one)
        whole = {agent: sum(not one.obstacle for one in _drawn(some)) for agent, some in by_agent.items()}
        waiting = {agent: Waiting(valid=number, candidates=number) for agent, number in whole.items()}
        with self._ledger.read() as db:
            granted = grants(db, self._settings, window, waiting, self._clock.now(), Level.CONVERSATION)
        for agent, grant in granted.items():
            if not self._stopping.is_set():
                with suppress(_UnreadableError):  # The next step chooses without that conversation.
                    self._choose(agent, window, by_agent[agent], grant)

    def _choose(self, agent: str, window: Window, closing: Sequence[Closing], grant: Grant) -> None:
        """Stores nothing if what the choice rested on has changed. The next step then makes it anew."""
        settings, ledger, key = self._settings, self._ledger, sampler_key(agent, Level.CONVERSATION)
        pools, tallies, labels = Pools(settings), list[Tally](), list[LabelCount]()
        signs: dict[bytes, Sequence[str]] = {}
        for summaries in self._summaries(agent, _drawn(closing)):
            if self._stopping.is_set():
                return
            pooled = pools.take(Entry(summary, 0) for summary in summaries.values())
            counted = count_turns(
                (one, summaries[i]) for one, ids in pooled.dispositions.items() for i in ids
            )
            tallies += counted[0]
            labels += counted[1]
            signs.update((id_, summary.signs) for id_, summary in summaries.items() if summary.signs)
        with ledger.read() as db:
            past = experience(db, key)
        pool, quota = pools.sampler.drain(agent), _for_whole_ones(grant.quota, tallies)
        choice = select(
            settings, [pool], past, quota, earlier=grant.earlier, cut_by=grant.cut_by, signs=signs
        )
        picks = []
        for decision in (decision for decision in choice.decisions if decision.kind):
            with self._reading(decision.turn_id.hex()) as whole:
                if whole.obstacle:
                    return
                picks.append(Pick(decision, whole.summary(agent), whole.content()))
        tallies, labels = scaled(tallies, labels, 2 ** max(one.halvings for one in closing))
        selection = Selection(agent, SERVE, window, tallies, choice.decisions, picks, labels=labels)
        selection = replace(selection, limited=grant.limited, level=Level.CONVERSATION)
        with ledger.write() as db:
            spent = chosen_in(db, window, agent, dry_run=self._dry_run, level=Level.CONVERSATION)[agent]
            if spent != grant.earlier or conversations.closing(db, agent) != closing:
                return
            if tallies:
                now = self._clock.now()
                made = record_selection(db, selection, now=now, dry_run=self._dry_run, replica=self._replica)
                record_choice(db, key, made, choice, now)
            conversations.end(db, agent)
            kill_point("choosing conversations")
        for pick in picks:
            self._metrics.chosen.labels(agent, pick.decision.kind).inc()
        log.info("Agent %r: chose %d of %d whole conversations.", agent, len(picks), count(tallies, VALID))

    def _summaries(self, agent: str, closing: Sequence[Closing]) -> Iterator[Mapping[bytes, Summary]]:
        long_from = very_long([one.turns for one in closing if not one.obstacle])
        with self._ledger.read() as db:
            thumbs_down, failed = conversations.with_bad_turns(db, agent)
            judged = taken(db, [bytes.fromhex(one.id) for one in closing], dry_run=self._dry_run)

        def summary(one: Closing) -> Summary:
            subject = bytes.fromhex(one.id)
            why = Hint.RESUMED if subject in judged else one.obstacle
            if why:
                return refused(subject, agent, one.labels, why)
            with self._reading(one.id) as whole:
                if whole.obstacle:
                    return refused(subject, agent, one.labels, whole.obstacle)
                return summarize(
                    whole, agent, long_from, thumbs_down=one.id in thumbs_down, failed=one.id in failed
                )

        return ({one.turn_id: one for one in map(summary, some)} for some in chunks(closing, _BATCH))

    @contextmanager
    def _reading(self, id_: str) -> Iterator[Conversation]:
        try:
            yield Conversation(conversations.members(self._ledger, id_), self._rules)
        except StoreUnavailableError:
            raise
        except Exception as error:  # noqa: BLE001 (One odd conversation must not hold up the others for ever.)
            log.error("Conversation %s could not be read. %s", id_, describe(error))
            with self._ledger.write() as db:
                conversations.give_up(db, [id_])
            raise _UnreadableError from None


def _for_whole_ones(quota: Quota, tallies: Sequence[Tally]) -> Quota:
    """Conversations that lost a turn leave their share of the other places to the baseline."""
    lost = sum(tally.traces for tally in tallies if tally.hint_code == Hint.LOST_TURN)
    moved = round(quota.diverse * lost / (lost + count(tallies, VALID))) if lost and quota.baseline else 0
    return Quota(quota.baseline + moved, quota.diverse - moved)


def _drawn(closing: Sequence[Closing]) -> list[Closing]:
    """The conversations that the narrowest draw that any of them met would have kept.

    A long conversation meets more changes of the draw than a short one. One draw for all favours neither.
    """
    halvings = max(one.halvings for one in closing)
    return [one for one in closing if one.depth >= halvings]
