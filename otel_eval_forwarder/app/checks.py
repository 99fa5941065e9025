"""A diagnosis of the set-up. Each check says what it found, or raises the error that names the fix."""

from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cached_property
from time import time
from typing import TYPE_CHECKING, Literal
from urllib.parse import urlsplit

from otel_eval_forwarder import state
from otel_eval_forwarder.app.end_to_end import prove_directly, prove_trace_run
from otel_eval_forwarder.appinsights import connection
from otel_eval_forwarder.appinsights.queries import Logs
from otel_eval_forwarder.errors import ForwarderError, UsageError
from otel_eval_forwarder.judging import judges
from otel_eval_forwarder.judging.evaluators import EvaluatorCatalog
from otel_eval_forwarder.judging.foundry.client import Foundry, connect, project_endpoint
from otel_eval_forwarder.judging.judge import JudgeError
from otel_eval_forwarder.judging.local.judge import LocalJudge
from otel_eval_forwarder.judging.local.scoring import can_judge
from otel_eval_forwarder.ledger.database import Ledger
from otel_eval_forwarder.relay import targets
from otel_eval_forwarder.settings import PREFIX, Settings

if TYPE_CHECKING:
    from otel_eval_forwarder.judging.foundry.credential import Credential

Status = Literal["ok", "warning", "skipped", "failed"]
_Said = tuple[Status, str]
_Check = tuple[str, Callable[[], _Said], tuple[str, ...]]
"""A name, a check, and the checks that it needs."""


@dataclass(frozen=True)
class CheckResult:
    check: str
    status: Status
    message: str
    exit_status: int = 0


class Checks:
    def __init__(self, settings: Settings, tell: Callable[[str], None]) -> None:
        self._settings, self._tell = settings, tell

    def run(self, *, end_to_end: bool) -> Iterator[CheckResult]:
        """A check is skipped if one that it needs has not passed."""
        plan: list[_Check] = [
            ("settings", self._other_settings, ()),
            ("store", self._store, ()),
            ("evaluators", self._evaluators, ()),
            *self._judge_checks(),
            ("delivery", self._delivery, ()),
            ("queries", self._queries, ()),
        ]
        if end_to_end:
            plan.append(("end-to-end", self._end_to_end, ("store", "judge")))
        passed = set()
        for name, check, needs in plan:
            unmet = [need for need in needs if need not in passed]
            try:
                said: _Said = ("skipped", f"It needs `{unmet[0]}` to pass.") if unmet else check()
                result = CheckResult(name, *said)
            except ForwarderError as error:
                result = CheckResult(name, "failed", str(error), error.exit_status)
            if result.status in ("ok", "warning"):
                passed.add(name)
            yield result

    def _judge_checks(self) -> list[_Check]:
        if self._settings.judge == "local":
            return [("endpoint", self._model_url, ()), ("judge", self._model, ("evaluators", "endpoint"))]
        return [
            ("endpoint", self._endpoint, ()),
            ("credential", self._token, ("endpoint",)),
            ("project", self._project, ("credential",)),
            ("judge", self._deployment, ("evaluators", "project")),
        ]

    @cached_property
    def _credential(self) -> "Credential":
        from otel_eval_forwarder.judging.foundry.credential import Credential  # Not for the local judge.

        return Credential()

    @cached_property
    def _foundry(self) -> Foundry:
        return connect(self._settings, self._credential)

    def _other_settings(self) -> _Said:
        for check_settings in (connection.check_settings, targets.check_settings):
            check_settings(self._settings)
        if self._settings.dry_run:
            return "warning", f"{PREFIX}DRY_RUN is set, so no run is created."
        if not self._settings.daily_limit:
            return "warning", f"{PREFIX}DAILY_LIMIT is 0, so `serve` sends nothing."
        return "ok", f"`serve` sends at most {self._settings.daily_limit:,} turns a day."

    def _store(self) -> _Said:
        state_dir = self._settings.state_dir
        state.private_file(state_dir, "serve.lock")
        for path in sorted(state_dir.glob("*.db")):
            state.check_integrity(path)
        with closing(Ledger(self._settings)) as ledger, ledger.write():
            return "ok", f"{state_dir}{' and PostgreSQL' if ledger.shared else ''} can be used."

    def _evaluators(self) -> _Said:
        judges.check_settings(self._settings)
        catalog = EvaluatorCatalog(self._settings)
        names = list(dict.fromkeys([*catalog.names(), *catalog.rubrics]))
        if self._settings.judge == "local":
            names = [name for name in names if can_judge(catalog, name)]
        return "ok", ", ".join(names)

    def _model_url(self) -> _Said:
        if url := self._settings.judge_url:
            return "ok", f"The local judge calls {urlsplit(url).hostname}."
        if self._settings.dry_run:
            return "skipped", f"A dry run needs no {PREFIX}JUDGE_URL."
        raise UsageError(
            f"Set {PREFIX}JUDGE_URL to an OpenAI-compatible base URL, such as http://localhost:11434/v1."
        )

    def _model(self) -> _Said:
        with closing(LocalJudge(self._settings, time)) as judge:
            confirmed, shown = judge.probe()
        return "ok" if confirmed else "warning", shown

    def _endpoint(self) -> _Said:
        if not self._settings.foundry_endpoint and self._settings.dry_run:
            return "skipped", "A dry run needs no FOUNDRY_PROJECT_ENDPOINT."
        endpoint = project_endpoint(self._settings)
        if "/api/projects/" not in endpoint or "/" in endpoint.partition("/api/projects/")[2]:
            return "warning", "FOUNDRY_PROJECT_ENDPOINT should end in /api/projects/PROJECT."
        return "ok", endpoint

    def _token(self) -> _Said:
        self._foundry.authenticate()
        return "ok", "DefaultAzureCredential gave a token for Foundry."

    def _project(self) -> _Said:
        self._foundry.probe()
        return "ok", "This identity can list the project's evals."

    def _deployment(self) -> _Said:
        if not (judge := self._settings.foundry_model):
            judges.check_settings(self._settings.model_copy(update={"dry_run": False}))
            return "ok", "These evaluators need no judge."
        try:
            deployed = self._foundry.deployments()
        except JudgeError:
            deployed = None
        if deployed is None or "/" in judge:  # With a slash, it is in a connected resource.
            return "warning", f"{judge} is set, but the project did not confirm that it is deployed."
        if judge.lower() not in (name.lower() for name in deployed):
            nearest = get_close_matches(judge, deployed, n=1)
            fix = f"It has {', '.join(deployed)}." if deployed else "Deploy a chat model there."
            fix = f"Did you mean {nearest[0]}?" if nearest else fix
            raise UsageError(f"FOUNDRY_MODEL_NAME: the project has no deployment called {judge!r}. {fix}")
        return "ok", f"{judge} is deployed."

    def _delivery(self) -> _Said:
        if warnings := connection.setup_warnings(self._settings):
            return "warning", " ".join(warnings)
        if self._settings.deliver == "off" and self._settings.judge != "traces":
            return "skipped", f"The {self._settings.judge} judge needs no Application Insights."
        if self._settings.deliver == "off":
            return "skipped", "The application exports to Application Insights itself."
        scope = connection.connection(self._settings).scope
        if self._settings.deliver_with_entra:
            self._credential.get_token(scope)
        return "ok", "The connection string is well formed. Only --end-to-end sends anything."

    def _queries(self) -> _Said:
        if not self._settings.appinsights_resource_id:
            return (
                "skipped",
                f"{connection.RESOURCE_ID} is not set. Confirming arrival and `backfill` need it.",
            )
        with closing(Logs(self._settings, self._credential)) as logs:
            logs.arrived([f"{1:032x}"], time())
        return "ok", "This identity can query Application Insights."

    def _end_to_end(self) -> _Said:
        if self._settings.judge != "traces":
            return "ok", prove_directly(self._settings, self._tell)
        with closing(Ledger(self._settings)) as ledger:
            return "ok", prove_trace_run(self._settings, ledger, self._foundry, self._credential, self._tell)
