"""The journal of a batch's model calls, for a judge that has no server to ask afterwards.

A call is stored before it is made, and is made only by whoever stored it. So it is bought at most once.
"""

import uuid
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import msgspec
from sqlalchemy import ColumnElement, and_, exists, select

from otel_eval_forwarder.ledger import pause
from otel_eval_forwarder.ledger.database import Ledger, insert, storable
from otel_eval_forwarder.ledger.judgements import Judgement
from otel_eval_forwarder.ledger.states import PickState
from otel_eval_forwarder.ledger.tables import contents, picks
from otel_eval_forwarder.ledger.tables.judging import calls
from otel_eval_forwarder.redaction import Redaction

LOST = "The sidecar stopped during this call. It may have been billed, so it is not made again."


@dataclass(frozen=True)
class Caller:
    replica: str
    process: str = field(default_factory=lambda: uuid.uuid4().hex)
    """Tells a replica from its earlier self, whose calls will never be answered."""


@dataclass(frozen=True)
class CallJournal:
    """Implements `judging.judge.Journal`."""

    ledger: Ledger
    batch_key: str
    model: str
    caller: Caller
    clock: Callable[[], float]
    redaction: Redaction

    def begin(self, turn_id: str, evaluator: str, seconds: float) -> bool:
        in_open_run = exists().where(
            picks.c.turn_id == turn_id,
            picks.c.batch_key == self.batch_key,
            picks.c.state == PickState.SUBMITTED,
        )
        with self.ledger.write() as db:
            if pause.current(db) or not db.scalar(select(in_open_run)):
                return False
            row = insert(db, calls).values(
                turn_id=turn_id,
                evaluator=evaluator,
                batch_key=self.batch_key,
                replica=self.caller.replica,
                process=self.caller.process,
                lost_at=self.clock() + seconds,
            )
            return db.scalar(row.on_conflict_do_nothing().returning(calls.c.turn_id)) is not None

    def finish(self, turn_id: str, judgement: Judgement) -> None:
        with self.ledger.write() as db:
            # A reason may quote the conversation, so none is kept for a turn that was erased meanwhile.
            quotable = picks.join(contents, contents.c.turn_id == picks.c.turn_id)
            trace_id = db.scalar(
                select(picks.c.trace_id).select_from(quotable).where(picks.c.turn_id == turn_id)
            )
            answer = {
                "judgement": msgspec.to_builtins(replace(judgement, reason="")),
                "reason": storable(judgement.masked(self.redaction, trace_id).reason) if trace_id else "",
            }
            db.execute(calls.update().where(self._own(turn_id, judgement.evaluator)).values(answer))

    def cancel(self, turn_id: str, evaluator: str) -> None:
        with self.ledger.write() as db:
            db.execute(calls.delete().where(self._own(turn_id, evaluator)))

    def read(self) -> dict[tuple[str, str], Judgement | None]:
        with self.ledger.read() as db:
            rows = db.execute(select(calls).where(calls.c.batch_key == self.batch_key)).all()
        found: dict[tuple[str, str], Judgement | None] = {}
        for row in rows:
            restarted = row.replica == self.caller.replica and row.process != self.caller.process
            judgement = None
            if row.judgement:
                judgement = replace(msgspec.convert(row.judgement, Judgement), reason=row.reason)
            elif restarted or row.lost_at <= self.clock():
                judgement = Judgement(row.evaluator, "errored", None, LOST, self.model)
            found[row.turn_id, row.evaluator] = judgement
        return found

    def _own(self, turn_id: str, evaluator: str) -> ColumnElement[bool]:
        return and_(
            calls.c.turn_id == turn_id, calls.c.evaluator == evaluator, calls.c.process == self.caller.process
        )
