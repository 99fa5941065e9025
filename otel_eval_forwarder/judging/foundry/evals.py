"""Has each eval created once, and reused while its evaluators are unchanged.

Foundry refuses a whole eval or run for one evaluator's sake. That one is then left out for a while.
"""

import logging
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from otel_eval_forwarder.judging.foundry.client import Foundry
from otel_eval_forwarder.judging.foundry.definitions import Definitions, Eval, registration
from otel_eval_forwarder.judging.foundry.replies import EvalRun
from otel_eval_forwarder.judging.judge import Cause, JudgeError
from otel_eval_forwarder.judging.rubrics import Rubric
from otel_eval_forwarder.ledger.database import Ledger
from otel_eval_forwarder.ledger.judgements import CriteriaSet
from otel_eval_forwarder.ledger.judges import forget_eval, known_eval, remember_eval

log = logging.getLogger(__name__)

REFUSED = "Foundry refused an evaluator, which the next run leaves out."
_NO_CUSTOMS = "The project does not let this identity register custom evaluators, which are in preview."
_UNKNOWN = "The project has no such evaluator, or no such model deployment."
_LEFT_OUT_SECONDS = 3600  # After that it is offered again, in case the project was mended.


class Evals:
    def __init__(
        self, ledger: Ledger, foundry: Foundry, definitions: Definitions, clock: Callable[[], float]
    ) -> None:
        self._ledger, self._foundry, self._clock = ledger, foundry, clock
        self._definitions, self.catalog = definitions, definitions.catalog
        self._left_out: dict[str, tuple[str, float]] = {}
        """By evaluator: why, and until when."""

    def eval_for(self, names: Sequence[str]) -> tuple[str, dict[str, str]]:
        """The ID of an eval of these evaluators, and why any of them is left out of it."""
        offered = [name for name in names if not self._why_refused(name)] or list(names)
        try:
            eval_id = self._id(offered)
        except JudgeError as error:
            if error.cause is not Cause.REJECTED or not (accepted := self._sift(offered)):
                raise
            offered, eval_id = accepted, self._id(accepted)
        return eval_id, {name: self._why_refused(name) for name in names if name not in offered}

    def create_run(self, criteria: CriteriaSet, request: Mapping[str, Any]) -> EvalRun:
        """Sends at most one request. After NOT_FOUND, `eval_for` gives an eval that may fare better."""
        try:
            return self._foundry.create_run(criteria.eval_id, request)
        except JudgeError as error:
            if error.cause is Cause.NOT_FOUND:
                with self._ledger.write() as db:
                    forget_eval(db, criteria.eval_id)
            elif error.cause is Cause.REJECTED and self.blame(criteria, error.detail):
                raise JudgeError(Cause.NOT_FOUND, REFUSED, detail=error.detail) from None
            raise

    def blame(self, criteria: CriteriaSet, server_text: str) -> bool:
        """Leaves out the evaluators that a run's failure names. False unless that is some, but not all."""
        offered = set(criteria.asked)
        words = set(re.findall(r"[\w-]+", server_text))
        named = {name for name in offered if words & {name, self._definitions.registered_name(name)}}
        if not re.search("evaluator|criteri", server_text, re.IGNORECASE) or named in (set(), offered):
            return False
        for name in named:  # The server's words are not kept, since they may quote a turn.
            self._leave_out(name, "It failed a run. `evaluate` with it alone shows Foundry's own words.")
        return True

    def _sift(self, names: Sequence[str]) -> list[str]:
        """Those that Foundry takes alone, which costs nothing. Empty if no single one is at fault."""
        refusals = {}
        for name in names if len(names) > 1 else ():
            try:
                self._id([name])
            except JudgeError as error:
                if error.cause is not Cause.REJECTED:
                    raise
                refusals[name] = error
        if len(refusals) in (0, len(names)):
            return []
        for name, refusal in refusals.items():
            self._leave_out(name, str(refusal), refusal.detail)
        return [name for name in names if name not in refusals]

    def _leave_out(self, name: str, why: str, detail: str = "") -> None:
        log.error("Foundry refuses the evaluator %s, so the others go on without it. %s", name, why)
        reason = JudgeError(Cause.REJECTED, f"Foundry refused this evaluator. {why}", detail=detail).in_full
        self._left_out[name] = reason, self._clock() + _LEFT_OUT_SECONDS

    def _why_refused(self, name: str) -> str:
        reason, until = self._left_out.get(name, ("", 0))
        return reason if self._clock() < until else ""

    def _id(self, names: Sequence[str]) -> str:
        """The project is asked too, since a release pipeline starts each job with no state."""
        definition = self._definitions.of(names)
        with self._ledger.read() as db:
            if eval_id := known_eval(db, definition.fingerprint):
                return eval_id
        found = self._foundry.find_eval(definition) or self._create(definition, names)
        with self._ledger.write() as db:
            return remember_eval(db, definition.fingerprint, found)

    def _create(self, definition: Eval, names: Sequence[str]) -> str:
        for name in sorted(self.catalog.rubrics.keys() & names):
            with self._as_rejection(_NO_CUSTOMS, Cause.NOT_FOUND, Cause.DENIED):
                self._register(self.catalog.rubrics[name])
        with self._as_rejection(_UNKNOWN, Cause.NOT_FOUND):
            return self._foundry.create_eval(definition)

    def _register(self, rubric: Rubric) -> None:
        """Its name in the project holds its version, so the project itself knows whether this was done."""
        body = registration(rubric)
        if not self._foundry.has_evaluator(body["name"]):
            self._foundry.create_evaluator(body)
            log.info("Registered the rubric %s in the project, as %s.", rubric.name, body["name"])

    @contextmanager
    def _as_rejection(self, message: str, *causes: Cause) -> Iterator[None]:
        """If the project itself answers, these causes are about an evaluator."""
        try:
            yield
        except JudgeError as error:
            if error.cause not in causes:
                raise
            self._foundry.probe()
            raise JudgeError(Cause.REJECTED, message, detail=error.detail) from None
