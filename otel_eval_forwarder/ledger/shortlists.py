"""Each replica's shortlists, and their candidates' spans, until they are merged."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from sqlalchemy import ColumnElement, Connection, Table, and_, func, select

from otel_eval_forwarder.intake.store import Held
from otel_eval_forwarder.intake.tallies import count
from otel_eval_forwarder.intake.windows import Window
from otel_eval_forwarder.ledger.database import Ledger, storable
from otel_eval_forwarder.ledger.tables import offers, selections, shortlists
from otel_eval_forwarder.records.v1.shortlist_pb2 import Shortlist
from otel_eval_forwarder.state import chunks
from otel_eval_forwarder.traces.outcomes import VALID

_UNMERGED = shortlists.c.merged == False  # noqa: E712 (`IS false` would not use the index)


class Unmerged(NamedTuple):
    window: Window
    flushed: bool
    since: float


def publish(ledger: Ledger, shortlist: Shortlist, slices: Iterable[Sequence[Held]], now: float) -> None:
    """Publishing the same one again, as after a crash, changes nothing."""
    with ledger.write() as db:
        if db.scalar(select(shortlists.c.id).where(shortlists.c.id == shortlist.id)):
            return
        candidates = 0
        for spans in slices:
            rows = [
                {
                    "turn_id": held.trace_id.hex(),
                    "conversation_id": storable(held.conversation_id),
                    "delivered": held.delivered,
                    "content": held.content,
                }
                for held in spans
            ]
            db.execute(offers.insert().values(shortlist_id=shortlist.id), rows)
            candidates += len(rows)
        db.execute(
            shortlists.insert().values(
                id=shortlist.id,
                agent=shortlist.agent,
                window_start=shortlist.window_start,
                window_end=shortlist.window_end,
                published_at=now,
                flushed=shortlist.flushed,
                valid=count(shortlist.tallies, VALID),
                candidates=candidates,
                record=shortlist.SerializeToString(),
            )
        )


def unmerged(db: Connection) -> list[Unmerged]:
    """The earliest window first."""
    keys = (shortlists.c.window_start, shortlists.c.window_end, shortlists.c.flushed)
    query = (
        select(*keys, func.min(shortlists.c.published_at)).where(_UNMERGED).group_by(*keys).order_by(*keys)
    )
    return [Unmerged(Window(start, end), *rest) for start, end, *rest in db.execute(query)]


def defer_latecomers(db: Connection, window: Window, following: Window) -> None:
    """What is published for a closed window joins the next."""
    closed = select(selections.c.agent).where(_in(selections, window), selections.c.closes_window)
    late = shortlists.update().where(_UNMERGED, _in(shortlists, window), shortlists.c.agent.in_(closed))
    db.execute(late.values(window_start=following.start, window_end=following.end, flushed=False))


def waiting(db: Connection, window: Window) -> dict[str, dict[str, int]]:
    """By agent, each unmerged shortlist's ID and its number of candidates."""
    found: defaultdict[str, dict[str, int]] = defaultdict(dict)
    query = select(shortlists.c["agent", "id", "candidates"]).where(_UNMERGED, _in(shortlists, window))
    for agent, shortlist_id, candidates in db.execute(query):
        found[agent][shortlist_id] = candidates
    return found


def load(db: Connection, ids: Collection[str]) -> list[Shortlist]:
    """Those that are still unmerged."""
    query = select(shortlists.c.record).where(shortlists.c.id.in_(ids), shortlists.c.record.is_not(None))
    return [Shortlist.FromString(record) for record in db.scalars(query)]


def offered(db: Connection, ids: Collection[str]) -> set[bytes]:
    """The candidates whose spans have not been purged."""
    return set(map(bytes.fromhex, db.scalars(select(offers.c.turn_id).where(offers.c.shortlist_id.in_(ids)))))


def spans(db: Connection, ids: Collection[str], turn_ids: Iterable[bytes]) -> dict[bytes, tuple[bytes, bool]]:
    """Each turn's packed bundle, and whether it has been delivered."""
    query = select(offers.c["turn_id", "content", "delivered"]).where(offers.c.shortlist_id.in_(ids))
    return {
        bytes.fromhex(turn_id): (content, delivered)
        for some in chunks([turn_id.hex() for turn_id in turn_ids])
        for turn_id, content, delivered in db.execute(query.where(offers.c.turn_id.in_(some)))
    }


def are_waiting(db: Connection, ids: Collection[str], window: Window) -> bool:
    query = select(shortlists.c["merged", "window_start", "window_end"]).where(shortlists.c.id.in_(ids))
    return list(map(tuple, db.execute(query))) == [(False, *window)] * len(ids)


def mark_merged(db: Connection, ids: Collection[str]) -> None:
    db.execute(offers.delete().where(offers.c.shortlist_id.in_(ids)))
    db.execute(shortlists.update().where(shortlists.c.id.in_(ids)).values(merged=True, record=None))


def _in(table: Table, window: Window) -> ColumnElement[bool]:
    return and_(table.c.window_start == window.start, table.c.window_end == window.end)
