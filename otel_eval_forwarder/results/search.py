"""Finds picks by their words, and gives each pick in a list a title."""

from collections.abc import Collection, Iterator, Sequence

import msgspec
from sqlalchemy import Connection, select

from otel_eval_forwarder.ledger.tables import contents, picks
from otel_eval_forwarder.results.excerpts import (
    TITLE_CHARACTERS,
    SearchTerms,
    both_ends,
    distinguishing_parts,
)
from otel_eval_forwarder.results.scores import Score, scores_of
from otel_eval_forwarder.turns.messages import Turn
from otel_eval_forwarder.turns.stored import stored_turn

MAX_SEARCHED = 5000  # A search reads each pick's content, on the thread that serves all pages.
# A list is also compared with this many of its agents' other picks. They tell a template from a shared topic.
_OTHER_PICKS = 8


class Excerpt(msgspec.Struct, frozen=True):
    source: str
    """`request`, `answer`, or the name of the evaluator whose reason it is."""
    pieces: list[str]
    """Every second piece is a match."""


def matching(db: Connection, turn_ids: Sequence[str], terms: SearchTerms) -> list[str]:
    """The picks whose request, answer and reasons hold all the terms between them."""
    scores = scores_of(db, turn_ids)
    return [
        turn_id
        for turn_id in turn_ids
        if terms.all_in([text for _, text in _searched_texts(db, turn_id, scores[turn_id])])
    ]


def excerpts_of(db: Connection, turn_id: str, scores: Sequence[Score], terms: SearchTerms) -> list[Excerpt]:
    found = (Excerpt(source, terms.excerpt(text)) for source, text in _searched_texts(db, turn_id, scores))
    return [excerpt for excerpt in found if excerpt.pieces]


def titles_of(db: Connection, turn_ids: Collection[str]) -> dict[str, str]:
    """The part of each pick's request that sets it apart. A pick whose content is gone has no title."""
    requests = _requests(db, turn_ids)
    compared = list(requests.values())
    if any(len(text) > TITLE_CHARACTERS for text in compared):
        agents = select(picks.c.agent).where(picks.c.turn_id.in_(requests))
        others = select(picks.c.turn_id).where(picks.c.agent.in_(agents), picks.c.turn_id.not_in(requests))
        latest = db.scalars(others.order_by(picks.c.chosen_at.desc(), picks.c.turn_id).limit(_OTHER_PICKS))
        compared += _requests(db, latest.all()).values()
    return dict(zip(requests, distinguishing_parts(compared), strict=False))


def _requests(db: Connection, turn_ids: Collection[str]) -> dict[str, str]:
    """The ledger has each request's start at hand. Only a long one is read from the turn's content."""
    query = select(contents.c.turn_id, contents.c.user_text).where(contents.c.turn_id.in_(turn_ids))
    found = {}
    for turn_id, start in db.execute(query).all():
        turn = _stored(db, turn_id) if len(start) > TITLE_CHARACTERS else None
        found[turn_id] = both_ends(turn.asked if turn else start)
    return found


def _searched_texts(db: Connection, turn_id: str, scores: Sequence[Score]) -> Iterator[tuple[str, str]]:
    if turn := _stored(db, turn_id):
        yield "request", turn.asked
        yield "answer", turn.answered
    yield from ((score.evaluator, score.reason) for score in scores)


def _stored(db: Connection, turn_id: str) -> Turn | None:
    content = db.scalar(select(contents.c.content).where(contents.c.turn_id == turn_id))
    return stored_turn(bytes.fromhex(turn_id), content) if content else None
