"""Has picks delivered: puts them in the queue, and moves them on when the queue says how that ended.

In a fleet, a pick belongs to the replica whose queue holds its trace. That replica keeps the pick's
`due_at` in the future. Once that lapses, its disk is taken to be gone, and the leader queues the pick.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence

from otel_eval_forwarder.ledger import arrivals, waiting
from otel_eval_forwarder.ledger.arrivals import Arriving
from otel_eval_forwarder.ledger.backfills import BACKFILL
from otel_eval_forwarder.ledger.database import Ledger
from otel_eval_forwarder.ledger.states import UNSENT, PickState
from otel_eval_forwarder.relay.queue import Item, Queue
from otel_eval_forwarder.settings import Settings
from otel_eval_forwarder.state import chunks
from otel_eval_forwarder.turns.stored import read_stored
from otel_eval_forwarder.turns.summary import rules_from

_CLAIM_SECONDS = 60  # Long enough for a replica to restart with its disk.
_GRACE_SECONDS = 15  # For the replica that received a trace to claim its pick. Each looks twice a second.
_BATCH_PICKS = 50
_PURGED = "Its content was removed before it could be delivered."


class PickDelivery:
    def __init__(self, settings: Settings, ledger: Ledger, queue: Queue, clock: Callable[[], float]) -> None:
        self._settings, self._ledger, self._queue, self._clock = settings, ledger, queue, clock
        self._unclaimed_since: dict[str, float] = {}

    def report(self) -> None:
        """Write into the ledger what this replica's queue knows of the picks. Every replica does."""
        # With `all`, a delivered trace can still gain turns while its pick waits.
        states = UNSENT if self._settings.deliver == "all" else [PickState.CHOSEN]
        with self._ledger.read() as db:
            unsent = arrivals.in_states(db, states)
        self._report(unsent)

    def enqueue(self, due: Sequence[Arriving]) -> list[Arriving]:
        """Queue those that no replica holds. Returns those that are left to the application's exporter."""
        left: list[Arriving] = []
        for some in chunks(self._abandoned(self._report(due)), _BATCH_PICKS):
            with self._ledger.read() as db:
                stored = {pick: waiting.content(db, pick.turn_id) for pick in some}
            purged = [pick for pick in some if not stored[pick]]
            copies = {
                pick: packed for pick, packed in stored.items() if packed and self._needs_copy(pick, packed)
            }
            left += [pick for pick in some if stored[pick] and pick not in copies]
            with self._ledger.write() as db:
                now = self._clock()
                arrivals.move_on(db, purged, PickState.EXPIRED, _PURGED, now, now)
                self._queue.deliver_picks(
                    Item(copies[pick], pick.key, bytes.fromhex(pick.trace_id), bytes.fromhex(pick.turn_id))
                    for pick in arrivals.claim(db, list(copies), now, now + _CLAIM_SECONDS)
                )
        return left

    def _separate(self, unsent: Sequence[Arriving]) -> list[Arriving]:
        """Keeps a run from judging a whole session for its first turn. Returns the other picks."""
        alone = [pick for pick in unsent if not pick.many_turns and pick.source != BACKFILL]
        grown = self._queue.sent_spans.with_many_agents([pick.key for pick in alone])
        if grown:
            with self._ledger.write() as db:
                arrivals.separate(db, [pick for pick in alone if pick.key in grown], self._clock())
        return [pick for pick in unsent if pick.key not in grown]

    def _report(self, unsent: Sequence[Arriving]) -> list[Arriving]:
        """Returns the undelivered ones of which the queue knows nothing."""
        chosen = [pick for pick in self._separate(unsent) if pick.state == PickState.CHOSEN]
        keys, now = [pick.key for pick in chosen], self._clock()
        queued = self._queue.queued(keys)  # First, since a row gets its receipt before it leaves.
        receipts = self._queue.receipts.of(keys)
        held: defaultdict[str, list[Arriving]] = defaultdict(list)
        ended: defaultdict[str, list[Arriving]] = defaultdict(list)
        for key, pick in zip(keys, chosen, strict=True):
            if key in queued:
                note = queued[key] and f"Delivery will be retried. {queued[key]}"
                if note != pick.note or pick.due_at < now + _CLAIM_SECONDS / 2:
                    held[note].append(pick)
            elif key in receipts:
                ended[receipts[key]].append(pick)
        if held or ended:
            with self._ledger.write() as db:
                for note, some in held.items():
                    arrivals.postpone(db, some, now + _CLAIM_SECONDS, note)
                for failure, some in ended.items():
                    state = PickState.FAILED if failure else PickState.DELIVERED
                    arrivals.move_on(db, some, state, failure and f"Delivery failed. {failure}", now, now)
        return [pick for pick in chosen if pick.key not in queued and pick.key not in receipts]

    def _abandoned(self, unknown: Sequence[Arriving]) -> Sequence[Arriving]:
        """With DELIVER=all, another replica may hold a trace and not have seen yet that it was picked."""
        if not self._ledger.shared or self._settings.deliver != "all":
            return unknown
        now = self._clock()
        since = self._unclaimed_since = {
            p.turn_id: self._unclaimed_since.get(p.turn_id, now) for p in unknown
        }
        return [pick for pick in unknown if pick.many_turns or now - since[pick.turn_id] >= _GRACE_SECONDS]

    def _needs_copy(self, pick: Arriving, packed: bytes) -> bool:
        """Where the application exports too, a second copy of a scorable turn would be judged twice."""
        if pick.many_turns or not self._settings.deliver_only_repairs:
            return True
        try:
            return read_stored(bytes.fromhex(pick.turn_id), packed, rules_from(self._settings)).needs_copy
        except Exception:  # noqa: BLE001 (Its delivery reports it.)
            return True
