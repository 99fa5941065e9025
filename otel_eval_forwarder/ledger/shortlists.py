"""Each replica's shortlists, and their candidates' spans, until they are merged."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, Connection, Select, Table, and_, bindparam, exists, func, select

from otel_eval_forwarder.intake.migrations import upgraded
from otel_eval_forwarder.intake.tallies import count
from otel_eval_forwarder.ledger.database import Ledger, insert, storable
from otel_eval_forwarder.ledger.tables import contents, offers, selections, shortlists
from otel_eval_forwarder.model.outcomes import VALID
from otel_eval_forwarder.model.windows import Window
from otel_eval_forwarder.records.v1.shortlist_pb2 import Shortlist

_UNMERGED = shortlists.c.merged == False  # noqa: E712 (`IS false` would not use the index)
_SLICE_BYTES, _SLICE_ROWS = 2**20, 2_000


class Offer(NamedTuple):
    turn_id: bytes
    conversation_id: str
    user_id: str
    content: bytes
    """The turn's packed bundle."""
    delivered: bool = False
    """Whether Application Insights has taken its trace."""


@dataclass
class Waiting:
    ids: list[str] = field(default_factory=list)
    valid: int = 0
    candidates: int = 0


class Unmerged(NamedTuple):
    window: Window
    flushed: bool
    since: float


def offer(ledger: Ledger, shortlist_id: str, some: Sequence[Offer], now: float) -> None:
    """Store some of a shortlist's spans, ahead of `publish`. Offering it again changes nothing."""
    rows = [
        {
            "turn_id": one.turn_id.hex(),
            "conversation_id": storable(one.conversation_id),
            "user_id": storable(one.user_id),
            "content": one.content,
            "delivered": one.delivered,
        }
        for one in some
    ]
    with ledger.write() as db:
        if rows and not db.scalar(select(shortlists.c.id).where(shortlists.c.id == shortlist_id)):
            new = insert(db, offers).values(shortlist_id=shortlist_id, offered_at=now)
            db.execute(new.on_conflict_do_nothing(), rows)


def publish(ledger: Ledger, shortlist: Shortlist, now: float) -> None:
    """Publishing a shortlist again, as after a crash, changes nothing."""
    with ledger.write() as db:
        row = insert(db, shortlists).values(
            id=shortlist.id,
            agent=shortlist.agent,
            window_start=shortlist.window_start,
            window_end=shortlist.window_end,
            published_at=now,
            flushed=shortlist.flushed,
            valid=count(shortlist.tallies, VALID),
            candidates=len(offered(db, [shortlist.id])),
            record=shortlist.SerializeToString(),
        )
        db.execute(row.on_conflict_do_nothing())


def unmerged(db: Connection) -> list[Unmerged]:
    """The windows that have unmerged shortlists, the earliest first."""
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


def waiting(db: Connection, window: Window) -> dict[str, Waiting]:
    """The window's unmerged shortlists, by agent."""
    found: defaultdict[str, Waiting] = defaultdict(Waiting)
    query = select(*shortlists.c["agent", "id", "valid", "candidates"]).where(
        _UNMERGED, _in(shortlists, window)
    )
    for agent, shortlist_id, valid, candidates in db.execute(query):
        found[agent].ids.append(shortlist_id)
        found[agent].valid += valid
        found[agent].candidates += candidates
    return found


def load(db: Connection, ids: Collection[str]) -> list[Shortlist]:
    """The shortlists among these that are still unmerged."""
    query = select(shortlists.c.record).where(shortlists.c.id.in_(ids), shortlists.c.record.is_not(None))
    return [upgraded(Shortlist.FromString(record)) for record in db.scalars(query)]


def offered(db: Connection, ids: Collection[str]) -> set[bytes]:
    """The candidates whose spans have not been purged."""
    return set(map(bytes.fromhex, db.scalars(select(offers.c.turn_id).where(offers.c.shortlist_id.in_(ids)))))


def spans(db: Connection, ids: Collection[str], turn_id: bytes) -> tuple[bytes, bool] | None:
    """A turn's packed bundle, and whether it has been delivered."""
    row = db.execute(_offer_of(ids, turn_id.hex(), offers.c.content, offers.c.delivered)).first()
    return (row.content, row.delivered) if row else None


def fill_contents(db: Connection, ids: Collection[str], turn_ids: Iterable[bytes]) -> None:
    """Copy picks' spans from their offers, within the database."""
    for turn_id in map(bytes.hex, turn_ids):
        content, size = (
            _offer_of(ids, turn_id, one).scalar_subquery()
            for one in (offers.c.content, func.length(offers.c.content))
        )
        empty = contents.update().where(contents.c.turn_id == turn_id, contents.c.size == 0)
        db.execute(empty.values(content=content, size=size))


def _offer_of(ids: Collection[str], turn_id: str, *columns: ColumnElement[Any]) -> Select[Any]:
    """Of a turn that two replicas offered, the same copy each time."""
    query = select(*columns).where(offers.c.shortlist_id.in_(ids), offers.c.turn_id == turn_id)
    return query.order_by(offers.c.shortlist_id).limit(1)


def are_waiting(db: Connection, ids: Collection[str], window: Window) -> bool:
    query = select(*shortlists.c["merged", "window_start", "window_end"]).where(shortlists.c.id.in_(ids))
    return list(map(tuple, db.execute(query))) == [(False, *window)] * len(ids)


def mark_merged(db: Connection, ids: Collection[str]) -> None:
    db.execute(shortlists.update().where(shortlists.c.id.in_(ids)).values(merged=True, record=None))


def drop_offers(db: Connection) -> None:
    """Their turns are still counted at the merge, and none of them can be picked."""
    db.execute(offers.delete())


def drop_merged_offers(ledger: Ledger) -> None:
    """Delete them a slice at a time, since deleting also writes, and the disk may be nearly full."""
    is_merged = exists().where(shortlists.c.id == offers.c.shortlist_id, shortlists.c.merged)
    with ledger.read() as db:
        sizes = select(offers.c.shortlist_id, offers.c.turn_id, func.length(offers.c.content))
        rows = list(db.execute(sizes.where(is_merged)))
    while rows:
        keys, size = list[list[str]](), 0
        while rows and size < _SLICE_BYTES and len(keys) < _SLICE_ROWS:
            *key, length = rows.pop()
            keys.append(key)
            size += length
        with ledger.write() as db:
            db.execute(
                offers.delete().where(
                    offers.c.shortlist_id == bindparam("s"), offers.c.turn_id == bindparam("t")
                ),
                [{"s": s, "t": t} for s, t in keys],
            )


def _in(table: Table, window: Window) -> ColumnElement[bool]:
    return and_(table.c.window_start == window.start, table.c.window_end == window.end)
