"""Stores users' feedback on turns, and the requests to judge a turn that could not be met."""

from collections.abc import Mapping, Sequence

import msgspec
from sqlalchemy import Connection, exists, select

from otel_eval_forwarder.intake.decisions import SettledTurn
from otel_eval_forwarder.intake.tallies import as_records, has_labels
from otel_eval_forwarder.ledger.counts import take_back
from otel_eval_forwarder.ledger.database import insert
from otel_eval_forwarder.ledger.tables import feedback, selections, unmet_requests
from otel_eval_forwarder.model.criteria import Level
from otel_eval_forwarder.model.labels import EVERY_TURN, Figures, Labels
from otel_eval_forwarder.records.v1.shortlist_pb2 import Shortlist


def record_feedback(db: Connection, given: Sequence[tuple[SettledTurn, bool]]) -> None:
    """Takes turns, each with whether it got a thumbs-down. A turn's latest feedback stands."""
    given = [(turn, down) for turn, down in given if has_labels(turn.disposition)]
    for turn, down in given:
        row = insert(db, feedback).values(
            turn_id=turn.turn_id.hex(),
            agent=turn.disposition.agent,
            at=turn.at,
            labels=msgspec.json.encode(turn.labels).decode(),
            thumbs_down=down,
        )
        changed = {"thumbs_down": down, "pending": True}
        db.execute(row.on_conflict_do_update(index_elements=["turn_id"], set_=changed))
    for agent in {turn.disposition.agent for turn, _ in given}:
        count_feedback(db, agent)


def count_feedback(db: Connection, agent: str) -> None:
    """Add the agent's new feedback to the counts by label, for turns whose selection has been recorded."""
    c = feedback.c
    recorded = exists().where(
        selections.c.agent == agent,
        selections.c.level == Level.TURN,
        selections.c.received > 0,
        selections.c.window_end > c.at,
        selections.c.chosen_at >= c.at,
    )
    for row in db.execute(select(feedback).where(c.agent == agent, c.pending, recorded)).all():
        # A correction is subtracted, so these negative figures add.
        change = Figures(
            rated=-int(row.counted_down is None),
            thumbs_down=int(bool(row.counted_down)) - int(row.thumbs_down),
        )
        labels = (EVERY_TURN, *msgspec.json.decode(row.labels, type=Labels))
        corrections = as_records(dict.fromkeys(labels, change))
        take_back(db, Shortlist(agent=agent, window_start=row.at, label_corrections=corrections))
        counted = feedback.update().values(counted_down=row.thumbs_down, pending=False)
        db.execute(counted.where(c.turn_id == row.turn_id))


def record_unmet(db: Connection, unmet: Mapping[bytes, tuple[str, str]], now: float) -> None:
    """Takes the agent and the cause by turn ID. A turn that is picked later counts as met."""
    for turn_id, (agent, cause) in unmet.items():
        values = {"agent": agent, "cause": cause, "at": now}
        row = insert(db, unmet_requests).values(turn_id=turn_id.hex(), **values)
        db.execute(row.on_conflict_do_update(index_elements=["turn_id"], set_=values))
