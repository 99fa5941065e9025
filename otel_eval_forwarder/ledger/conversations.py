"""Gathers each drawn conversation's turns from all replicas, until it has been quiet for long enough.

    open --> closing --> ended --> open again, without its turns, if it resumes

A conversation closes only once every replica has handed over all that came before its quiet ended. The row
of an ended one keeps it from being counted twice, or from being judged without its first part.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from enum import StrEnum
from functools import cache
from itertools import count
from typing import Any, NamedTuple

import msgspec
from sqlalchemy import ColumnElement, Connection, Select, Table, case, exists, func, select, true

from otel_eval_forwarder.intake.conversations import DrawnTurn, depth
from otel_eval_forwarder.intake.pools import Owner
from otel_eval_forwarder.ledger.database import Ledger, insert, storable
from otel_eval_forwarder.ledger.tables import (
    conversation_draws,
    conversation_feeds,
    conversation_turns,
    conversations,
    feedback,
    picks,
    signals,
)
from otel_eval_forwarder.ledger.verdicts import verdicts
from otel_eval_forwarder.model.labels import Labels
from otel_eval_forwarder.model.outcomes import Hint
from otel_eval_forwarder.model.windows import DAY_SECONDS
from otel_eval_forwarder.settings import Settings
from otel_eval_forwarder.state import chunks
from otel_eval_forwarder.turns.agents import split_version
from otel_eval_forwarder.turns.conversations import Member

MOST_TURNS = 50_000
"""Of all open conversations. Reading so many when a window closes takes about a minute."""
MOST_ENDED = 200_000
LONGEST_TURNS = 200
"""A conversation with more, or with more than its share of the bytes, loses turns from its middle."""
_LARGEST_SHARE = 1 / 16
_MOST_HALVINGS = 40
_SLICE = 10  # Turns in memory at once.
_FLUSH = "conversations_flush"


class State(StrEnum):
    OPEN = "open"
    CLOSING = "closing"
    ENDED = "ended"


_conversation, _turn, _feed = conversations.c, conversation_turns.c, conversation_feeds.c
_OPEN, _CLOSING, _ENDED = (_conversation.state == state for state in State)
_BLANK = {"state": State.OPEN, "halvings": 0, "last_at": 0, "turns": 0, "size": 0}
_PICKED = exists().where(picks.c.turn_id == _conversation.id)


class Closing(NamedTuple):
    id: str
    agent: str
    labels: Labels
    depth: int
    halvings: int
    turns: int
    obstacle: Hint


# Gathering.


def add_turns(db: Connection, turns: Sequence[DrawnTurn], settings: Settings, now: float) -> None:
    """Adding a turn again changes nothing, and a new reading of a turn replaces the old one."""
    draws = {row.family: row for row in db.execute(select(conversation_draws))}
    ids = {turn.subject_id.hex() for turn in turns}
    known = {r.id: r._asdict() for r in db.execute(select(conversations).where(_conversation.id.in_(ids)))}
    kept: dict[bytes, DrawnTurn] = {}
    for turn in turns:
        id_, family, times = turn.subject_id.hex(), split_version(turn.agent)[0], turn.halvings
        own_depth = depth(turn.subject_id, settings.seed)
        if draw := draws.get(family):
            if own_depth < draw.halvings and id_ not in known:
                continue
            # After the draw has widened, a conversation may have begun with turns that were not drawn.
            times = max(times, draw.earlier if now < draw.earlier_until else draw.halvings)
        new = {"id": id_, "depth": own_depth, "obstacle": "", "first_at": turn.settled_at, **_BLANK}
        if _continue(known.setdefault(id_, new), turn, family, times):
            kept[turn.turn_id] = turn
            kept = (
                {t: one for t, one in kept.items() if t not in _ids_in(turn.replaces)}
                if turn.replaces
                else kept
            )
    if known:
        _upsert(db, conversations, list(known.values()))
    if kept:
        replaced_ids = [id_.hex() for turn in turns for id_ in _ids_in(turn.replaces)]
        db.execute(conversation_turns.delete().where(_turn.turn_id.in_(replaced_ids)))
        _upsert(db, conversation_turns, list(map(_row, kept.values())))
        _measure(db, {turn.subject_id.hex() for turn in kept.values()}, settings)


def _continue(row: dict[str, Any], turn: DrawnTurn, family: str, times: int) -> bool:
    """Note a turn in its conversation's row. Returns whether the turn is to be kept."""
    if row["state"] != State.OPEN:
        if row["state"] == State.CLOSING or turn.settled_at <= row["last_at"]:
            return False
        row.update(_BLANK, obstacle=Hint.RESUMED)
    if "agent" not in row or (turn.settled_at >= row["last_at"] and turn.obstacle != Hint.LOST_TURN):
        row.update(agent=turn.agent, family=family, labels=turn.labels)
    row["last_at"] = max(row["last_at"], turn.settled_at)
    row["halvings"] = max(row["halvings"], times)
    return not row["obstacle"]


def _ids_in(joined: bytes) -> list[bytes]:
    return [joined[at : at + 16] for at in range(0, len(joined), 16)]


def _row(turn: DrawnTurn) -> dict[str, object]:
    return {
        "turn_id": turn.turn_id.hex(),
        "subject_id": turn.subject_id.hex(),
        "trace_id": turn.trace_id.hex(),
        "agent": turn.agent,
        "conversation_id": storable(turn.conversation_id),
        "user_id": storable(turn.user_id),
        "started_at": turn.started_at,
        "settled_at": turn.settled_at,
        "obstacle": turn.obstacle,
        "size": len(turn.content),
        "content": turn.content or None,
    }


def _upsert(db: Connection, table: Table, rows: Sequence[dict[str, object]]) -> None:
    add, (key,) = insert(db, table), table.primary_key
    others = {name: add.excluded[name] for name in rows[0] if name != key.key}
    db.execute(add.on_conflict_do_update(index_elements=[key], set_=others), rows)


def _measure(db: Connection, ids: Collection[str], settings: Settings) -> None:
    """Bring conversations' sizes up to date, and take the middle out of those that are too long."""
    own, most = _turn.subject_id == _conversation.id, settings.max_hold_bytes * _LARGEST_SHARE
    turns, size = (
        select(total).where(own).scalar_subquery()
        for total in (func.count(), func.coalesce(func.sum(_turn.size), 0))
    )
    measure = conversations.update().values(turns=turns, size=size)
    db.execute(measure.where(_conversation.id.in_(ids)))
    too_long = (_conversation.turns > LONGEST_TURNS) | (_conversation.size > most)
    for id_ in db.scalars(select(_conversation.id).where(_conversation.id.in_(ids), too_long)).all():
        rows = [list(row) for row in db.execute(_in_order(id_, *_turn["turn_id", "size", "gap"]))]
        left, gone = sum(size for _, size, _ in rows), []
        after_gap = next((place for place, (*_, gap) in enumerate(rows) if gap), len(rows) // 2)
        while len(rows) > 2 and (len(rows) > LONGEST_TURNS or left > most):
            # The gap grows on the side that has more turns, so that there is only one.
            after_gap -= after_gap > len(rows) - after_gap
            turn_id, freed, gap = rows.pop(after_gap)
            rows[after_gap][2] += gap + 1
            left -= freed
            gone.append(turn_id)
        db.execute(conversation_turns.delete().where(_turn.turn_id.in_(gone)))
        turn_id, _, gap = rows[after_gap]
        db.execute(conversation_turns.update().where(_turn.turn_id == turn_id).values(gap=gap))
        db.execute(measure.where(_conversation.id == id_))


def _in_order(id_: str, *columns: ColumnElement[Any]) -> Select[Any]:
    order = _turn["started_at", "settled_at", "turn_id"]
    return select(*columns).where(_turn.subject_id == id_).order_by(*order)


def halvings(db: Connection) -> dict[str, int]:
    """How often each agent family's draw is halved."""
    return dict(db.execute(select(*conversation_draws.c["family", "halvings"])).all())


def fit_draws(ledger: Ledger, settings: Settings, now: float) -> None:
    """Halve the largest families' draws until the open conversations fit, or widen those that have room."""
    while True:
        with ledger.read() as db:
            shares, draws = _shares(db, settings), db.execute(select(conversation_draws)).all()
        if (free := 1 - sum(shares.values())) >= 0:
            break
        family = max(shares, key=shares.__getitem__)
        with ledger.write() as db:
            times = halvings(db).get(family, 0) + 1
            row = {"family": family, "halvings": times, "earlier": times}
            _upsert(db, conversation_draws, [row | {"earlier_until": now + _settling_time(settings)}])
            own = _OPEN & (_conversation.family == family)
            _forget(db, own & (_conversation.depth < (times if times < _MOST_HALVINGS else 65)))
            db.execute(
                conversations.update().where(own, _conversation.halvings < times).values(halvings=times)
            )
    for draw in (draw for draw in draws if draw.earlier_until <= now):
        share = shares[draw.family]
        doublings = math.floor(math.log2(1 + free / 2 / len(draws) / share)) if share else draw.halvings
        if doublings or not draw.halvings:
            with ledger.write() as db:
                _widen(db, draw.family, draw.halvings, doublings, now + _settling_time(settings))


def _settling_time(settings: Settings) -> float:
    """How long a change of the draw takes to show in full: conversations stay until their window closes."""
    return 2 * settings.conversation_idle_seconds + settings.window_seconds


def _widen(db: Connection, family: str, times: int, doublings: int, until: float) -> None:
    draw = conversation_draws.c
    same = (draw.family == family) & (draw.halvings == times)
    wider = {"halvings": max(0, times - doublings), "earlier": times, "earlier_until": until}
    change = conversation_draws.update().values(wider) if times else conversation_draws.delete()
    db.execute(change.where(same))


def _shares(db: Connection, settings: Settings) -> defaultdict[str, float]:
    """The part of the room that each family's open conversations take."""
    rows = func.sum(case((_conversation.turns > 0, _conversation.turns), else_=1))
    query = select(_conversation.family, rows, func.sum(_conversation.size)).where(_OPEN)
    found = db.execute(query.group_by(_conversation.family))
    return defaultdict(
        float,
        {name: max(int(n) / MOST_TURNS, int(size) / settings.max_hold_bytes) for name, n, size in found},
    )


def _forget(db: Connection, which: ColumnElement[bool]) -> None:
    """Delete open conversations. One that was picked before it resumed keeps its turns' links."""
    db.execute(conversations.update().where(which, _PICKED).values(state=State.ENDED))
    db.execute(conversation_turns.delete().where(_turn.subject_id.in_(select(_conversation.id).where(which))))
    db.execute(conversations.delete().where(which))


def give_up(db: Connection, ids: Collection[str]) -> None:
    lose(db, _conversation.id.in_(ids))


def lose(db: Connection, which: ColumnElement[bool]) -> None:
    """Note that these conversations have lost a turn, unless they have ended, and drop their other turns."""
    which = which & ~_ENDED & (_conversation.obstacle == "")
    db.execute(conversation_turns.delete().where(_turn.subject_id.in_(select(_conversation.id).where(which))))
    db.execute(conversations.update().where(which).values(obstacle=Hint.LOST_TURN, turns=0, size=0))


# How far the replicas have got.


def report(db: Connection, replica: str, now: float, *, complete_to: float | None, busy: bool) -> None:
    """The replica has handed over all that it received before `complete_to`. `busy`: it may hold more."""
    progress = {} if complete_to is None else {"complete_to": complete_to}
    _upsert(db, conversation_feeds, [{"replica": replica, "at": now, "busy": busy, **progress}])


def leave(db: Connection, replica: str) -> None:
    db.execute(conversation_feeds.delete().where(_feed.replica == replica))


def complete_to(ledger: Ledger, patience: float, idle: float, now: float) -> float:
    """The time before which every turn that any replica received is here.

    A replica that has been silent for too long is given up. If it held turns, any conversation that was
    going on may have lost one.
    """
    with ledger.read() as db:
        feeds = db.execute(select(conversation_feeds)).all()
    for silent in (feed for feed in feeds if abs(now - feed.at) > patience):
        with ledger.write() as db:
            same = (_feed.replica == silent.replica, _feed.at == silent.at)
            if db.execute(conversation_feeds.delete().where(*same)).rowcount and silent.busy:
                since = silent.complete_to or silent.at
                lose(
                    db, (_conversation.last_at + idle >= since) & (_conversation.first_at <= silent.at + idle)
                )
    return float(min((feed.complete_to for feed in feeds), default=0))


def ask_for_flush(db: Connection, replica: str, now: float) -> None:
    _upsert(db, signals, [{"name": _FLUSH, "replica": replica, "at": now}])


def flushed_at(db: Connection) -> float:
    return db.scalar(select(signals.c.at).where(signals.c.name == _FLUSH)) or 0


# Closing.


def close(ledger: Ledger, quiet_since: float) -> list[Closing]:
    """Close the conversations with no turn since then. Also returns those that a crash left closing."""
    quiet = _OPEN & (_conversation.last_at <= quiet_since)
    with ledger.read() as db:
        if not db.scalar(select(exists().where(quiet) | exists().where(_CLOSING))):
            return []
    with ledger.write() as db:
        db.execute(conversations.update().where(quiet).values(state=State.CLOSING))
        return closing(db)


def _obstacle() -> ColumnElement[str]:
    """A conversation's own obstacle, or else that of one of its turns."""
    own = (_turn.subject_id == _conversation.id, _turn.obstacle != "")
    of_turns = select(func.min(_turn.obstacle)).where(*own).scalar_subquery()
    return func.coalesce(func.nullif(_conversation.obstacle, ""), of_turns, "")


def closing(db: Connection, agent: str | None = None) -> list[Closing]:
    query = select(*_conversation["id", "agent", "labels", "depth", "halvings", "turns"], _obstacle())
    query = query.where(_CLOSING, true() if agent is None else _conversation.agent == agent)
    labels = cache(msgspec.json.Decoder(Labels).decode)
    return [
        Closing(id_, key, labels(text), own_depth, times, turns, Hint(why))
        for id_, key, text, own_depth, times, turns, why in map(
            list, db.execute(query.order_by(_conversation.id))
        )
    ]


def members(ledger: Ledger, id_: str) -> Iterator[Member]:
    """A conversation's turns in their order. No transaction stays open."""
    query = _in_order(id_, *_turn["turn_id", "content", "gap"]).where(_turn.content.is_not(None))
    for start in count(0, _SLICE):
        with ledger.read() as db:
            rows = db.execute(query.offset(start).limit(_SLICE)).all()
        yield from (Member(bytes.fromhex(row.turn_id), row.content, row.gap) for row in rows)
        if len(rows) < _SLICE:
            return


def with_bad_turns(db: Connection, agent: str) -> tuple[set[str], set[str]]:
    """The agent's closing conversations in which a turn got a thumbs-down, and those in which one failed."""
    own = select(_turn.subject_id).where(
        _turn.subject_id == _conversation.id, _CLOSING, _conversation.agent == agent
    )
    down = own.where(feedback.c.turn_id == _turn.turn_id, feedback.c.thumbs_down)
    failed = own.where(verdicts.c.turn_id == _turn.turn_id, verdicts.c.verdict == "fail")
    return set(db.scalars(down)), set(db.scalars(failed))


def end(db: Connection, agent: str) -> None:
    """End the agent's closing conversations. A pick's turns keep their rows, which link them to it."""
    own = _CLOSING & (_conversation.agent == agent)
    theirs = _turn.subject_id.in_(select(_conversation.id).where(own))
    is_picked = exists().where(picks.c.turn_id == _turn.subject_id)
    db.execute(conversations.update().where(own).values(obstacle=_obstacle()))
    db.execute(conversation_turns.delete().where(theirs, ~is_picked))
    db.execute(conversation_turns.update().where(theirs).values(content=None, size=0))
    db.execute(conversations.update().where(own).values(state=State.ENDED, labels="[]", size=0))


def prune_conversations(db: Connection, settings: Settings, now: float) -> None:
    """A turn that is past retention is lost, as are those that come while conversations are not sampled."""
    if not settings.conversation_budget:
        db.execute(conversation_feeds.delete())
    kept_since = now - settings.content_days * DAY_SECONDS
    lose(db, _conversation.first_at < kept_since if settings.conversation_budget else true())
    unpicked = select(_conversation.id).where(_ENDED, ~_PICKED)
    surplus = unpicked.order_by(_conversation.last_at.desc()).offset(MOST_ENDED)
    ended_before = now - DAY_SECONDS - settings.conversation_idle_seconds
    old = select(_conversation.id).where(~_PICKED, _conversation.last_at < ended_before - 7 * DAY_SECONDS)
    for ids in (old, unpicked.where(_conversation.last_at < ended_before), surplus):
        db.execute(conversation_turns.delete().where(_turn.subject_id.in_(ids)))
        db.execute(conversations.delete().where(_conversation.id.in_(ids)))


# Erasing.


def conversations_of(db: Connection, owners: Collection[Owner]) -> list[Owner]:
    """The conversations that hold these turns. Erasing a turn erases its conversation too."""
    query = select(_turn.subject_id, _turn.agent).distinct()
    found = {
        bytes.fromhex(id_): agent
        for some in chunks([owner.turn_id.hex() for owner in owners])
        for id_, agent in db.execute(query.where(_turn.turn_id.in_(some)))
    }
    return [Owner(id_, id_, agent, "", "") for id_, agent in found.items()]


def erase_conversations(db: Connection, ids: Sequence[str]) -> None:
    give_up(db, ids)
    theirs = conversation_turns.update().where(_turn.subject_id.in_(ids))
    db.execute(theirs.values(conversation_id="", user_id=""))
