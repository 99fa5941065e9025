"""The sidecar as the owner of jobs: its subjects are picks, and their scores go into the ledger."""

import logging
from collections.abc import Sequence
from functools import partial

from sqlalchemy import Connection

from otel_eval_forwarder.judging.judge import Cause, Ending, JudgeError, Subject
from otel_eval_forwarder.judging.judges import Judges
from otel_eval_forwarder.ledger import batches, picks
from otel_eval_forwarder.ledger.batches import Batch
from otel_eval_forwarder.ledger.criteria import use_criteria
from otel_eval_forwarder.ledger.judges import Fault, Stage, record_failure, record_success
from otel_eval_forwarder.ledger.scores import score_picks
from otel_eval_forwarder.relay.delivery import EXCLUDED, is_excluded
from otel_eval_forwarder.turns.summary import rules_from

log = logging.getLogger(__name__)


class Picks:
    """Implements `driver.JobOwner`."""

    command = ""

    def __init__(self, judges: Judges) -> None:
        self._judges, self._ledger, self._rules = judges, judges.ledger, rules_from(judges.settings)

    def subjects(self, ids: Sequence[str]) -> list[Subject]:
        with self._ledger.read() as db:
            found = picks.picked_turns(db, ids)
        return [
            Subject(
                pick.turn_id,
                pick.agent,
                partial(self._content, pick.turn_id),
                pick.trace_id,
                pick.level,
                delivered_id=pick.delivered_id,
                started_at=pick.started_at,
            )
            for pick in found
        ]

    def unfit(self, subject_id: str) -> str:
        return EXCLUDED if self._is_excluded(subject_id, self._stored(subject_id)) else ""

    def poll_after(self, age: float, seconds: float) -> float:
        return seconds

    def say(self, level: int, message: str) -> None:
        log.log(level, "%s", message)

    def worked(self, db: Connection, judge: str, *stages: Stage) -> None:
        record_success(db, judge, *stages)

    def failed(self, db: Connection, judge: str, stage: Stage, error: JudgeError, times: int) -> None:
        log.warning("%s", error)
        said = "" if error.held_subjects else self._judges.redaction.text(error.detail)
        fault = Fault(stage, self._judges.clock(), str(error), said)
        record_failure(db, judge, fault, failures=times, throttled=error.cause is Cause.THROTTLED)

    def finished(self, db: Connection, batch: Batch, ending: Ending, now: float) -> None:
        members = batches.members(db, batch)
        scored = {
            id_: list(map(batch.criteria.scored, ending.judged[id_]))
            for id_ in members
            if id_ in ending.judged
        }
        used = {criteria.evaluator: criteria for some in scored.values() for criteria, _ in some}
        if used and batches.is_newest_scored(db, batch):
            current = {**batch.criteria.by_evaluator, **used}.values()
            use_criteria(db, batch.agent, current, now, next(iter(current)).level)
        score_picks(db, scored, self._judges.redaction, now)
        advice = sorted(set(filter(None, ending.advice.values())))
        problem = " ".join([ending.note, *advice] if len(scored) < len(members) else advice)
        outcome = (
            f"run {batch.run_id or batch.key!r} scored {len(scored)} of {batch.size} {batch.criteria.level}s"
        )
        if members:
            self.say(
                logging.WARNING if problem else logging.INFO, f"Agent {batch.agent!r}: {outcome}. {problem}"
            )

    def _content(self, turn_id: str) -> bytes | None:
        packed = self._stored(turn_id)
        return None if self._is_excluded(turn_id, packed) else packed

    def _is_excluded(self, turn_id: str, packed: bytes | None) -> bool:
        return packed is not None and is_excluded(bytes.fromhex(turn_id), packed, self._rules)

    def _stored(self, turn_id: str) -> bytes | None:
        with self._ledger.read() as db:
            return picks.content(db, turn_id)
