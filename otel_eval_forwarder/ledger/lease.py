"""What replicas tell one another through the ledger: who leads, and when to flush.

The lease only spares the database, and Azure, from every replica doing the same work. Nothing rests
on it: two replicas that both believe they hold it still cannot choose or send a turn twice.
"""

from collections.abc import Callable

from sqlalchemy import Connection, select

from otel_eval_forwarder.ledger.database import Ledger, insert
from otel_eval_forwarder.ledger.tables import shortlists, signals

LEASE_SECONDS = 9  # How long a dead replica delays the fleet. It is renewed after a third of this.
_LEADER, _FLUSH = "leader", "flush"


class Lease:
    def __init__(self, ledger: Ledger, replica: str, clock: Callable[[], float]) -> None:
        self._ledger, self._replica, self._clock = ledger, replica, clock
        self._until = 0.0
        self._started_at = clock()
        self._last_flush: float | None = None

    @property
    def held(self) -> bool:
        return not self._ledger.shared or self._clock() < self._until

    def poll(self) -> bool:
        """Take or renew the lease if that is due. Returns whether another replica asked for a flush."""
        if not self._ledger.shared:
            return False
        with self._ledger.read() as db:
            found = _signals(db)
        if self._should_claim(found):
            with self._ledger.write() as db:
                if self._should_claim(_signals(db)):
                    found[_LEADER] = self._signal(db, _LEADER, self._clock() + LEASE_SECONDS)
        holder, until = found.get(_LEADER, ("", 0.0))
        self._until = until if holder == self._replica else 0.0
        asker, asked_at = found.get(_FLUSH, ("", 0.0))
        is_new = asked_at > self._started_at if self._last_flush is None else asked_at != self._last_flush
        self._last_flush = asked_at
        return is_new and asker != self._replica

    def ask_for_flush(self) -> None:
        """Ask every replica to flush, and flush what stopped replicas published for this window."""
        if self._ledger.shared:
            with self._ledger.write() as db:
                _, now = self._signal(db, _FLUSH, self._clock())
                early = ~shortlists.c.merged & ~shortlists.c.flushed & (shortlists.c.window_end > now)
                db.execute(shortlists.update().where(early).values(flushed=True, published_at=now))

    def release(self) -> None:
        if self._ledger.shared and self.held:
            self._until = 0.0
            with self._ledger.write() as db:
                db.execute(
                    signals.delete().where(signals.c.name == _LEADER, signals.c.replica == self._replica)
                )

    def _should_claim(self, found: dict[str, tuple[str, float]]) -> bool:
        holder, until = found.get(_LEADER, ("", 0.0))
        left = until - self._clock()
        if left > 10 * LEASE_SECONDS:  # A clock has stepped.
            return True
        return left <= (LEASE_SECONDS * 2 / 3 if holder == self._replica else 0)

    def _signal(self, db: Connection, name: str, at: float) -> tuple[str, float]:
        values = {"replica": self._replica, "at": at}
        db.execute(
            insert(db, signals)
            .values(name=name, **values)
            .on_conflict_do_update(index_elements=["name"], set_=values)
        )
        return self._replica, at


def _signals(db: Connection) -> dict[str, tuple[str, float]]:
    return {name: (replica, at) for name, replica, at in db.execute(select(signals))}
