"""Has each eval created once, and reused while its evaluators are unchanged."""

from otel_eval_forwarder.judging.foundry.client import Foundry
from otel_eval_forwarder.judging.foundry.definitions import Definitions, Eval
from otel_eval_forwarder.ledger import evals
from otel_eval_forwarder.ledger.database import Ledger
from otel_eval_forwarder.ledger.judgements import Criteria
from otel_eval_forwarder.settings import Settings


class Evals:
    def __init__(
        self, settings: Settings, ledger: Ledger, foundry: Foundry, definitions: Definitions
    ) -> None:
        self._settings, self._ledger, self._foundry = settings, ledger, foundry
        self.definitions = definitions

    def criteria(self, agent: str = "", chosen: str | None = None) -> Criteria:
        wanted = self.definitions.for_agent(agent, chosen)
        model = self._settings.foundry_model or ""
        return Criteria(self._id(wanted), model, dict.fromkeys(wanted.evaluators, ""))

    def forget(self, eval_id: str) -> None:
        with self._ledger.write() as db:
            evals.forget(db, eval_id)

    def _id(self, definition: Eval) -> str:
        """The project is asked too, since a release pipeline starts each job with no state."""
        with self._ledger.read() as db:
            if eval_id := evals.known(db, definition.fingerprint):
                return eval_id
        found = self._foundry.find_eval(definition) or self._foundry.create_eval(definition)
        with self._ledger.write() as db:
            return evals.remember(db, definition.fingerprint, found)
