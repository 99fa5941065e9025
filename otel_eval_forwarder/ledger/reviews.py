"""Stores people's verdicts."""

from collections.abc import Mapping

from sqlalchemy import Connection, select

from otel_eval_forwarder.ledger.database import insert, storable
from otel_eval_forwarder.ledger.states import Verdict
from otel_eval_forwarder.ledger.tables import reviews
from otel_eval_forwarder.ledger.verdicts import latest_verdicts


def record_review(
    db: Connection,
    turn_id: str,
    given: Mapping[str, Verdict],
    note: str | None,
    answer: str | None,
    now: float,
    *,
    drawn: bool = False,
) -> None:
    """`given` is by evaluator. A note or an answer of None keeps the earlier review's.

    The review is about the wording of each rubric that the turn's page shows: that of its latest score.
    A pick that was once `drawn` at random stays so, whoever corrects its review.
    """
    shown = select(*latest_verdicts.c["evaluator", "rubric_version"])
    versions: dict[str, str] = dict(db.execute(shown.where(latest_verdicts.c.turn_id == turn_id)).all())
    texts = {name: storable(text) for name, text in (("note", note), ("answer", answer)) if text is not None}
    for evaluator, verdict in given.items():
        key = {"turn_id": turn_id, "evaluator": evaluator, "rubric_version": versions.get(evaluator, "")}
        values = {"verdict": verdict, "reviewed_at": now} | texts | ({"drawn": True} if drawn else {})
        add = insert(db, reviews).values(key | {"note": "", "answer": ""} | values)
        db.execute(add.on_conflict_do_update(index_elements=list(key), set_=values))
