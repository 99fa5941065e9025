"""A diagnosis of the set-up. Each check says what it found, or raises the error that names the fix."""

from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from time import time
from typing import TYPE_CHECKING

from otel_eval_forwarder import state
from otel_eval_forwarder.appinsights import connection
from otel_eval_forwarder.appinsights.queries import Logs
from otel_eval_forwarder.errors import ForwarderError
from otel_eval_forwarder.judging import judges
from otel_eval_forwarder.judging.judge import Check, Status
from otel_eval_forwarder.ledger.database import Ledger
from otel_eval_forwarder.ledger.judges import current_fault
from otel_eval_forwarder.relay import targets
from otel_eval_forwarder.settings import PREFIX, Settings

if TYPE_CHECKING:
    from otel_eval_forwarder.judging.foundry.credential import Credential

_Said = tuple[Status, str]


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
        plan: list[Check] = [
            ("settings", self._other_settings, ()),
            ("store", self._store, ()),
            ("evaluators", self._evaluators, ()),
            *judges.checks(self._settings),
            ("delivery", self._delivery, ()),
            ("queries", self._queries, ()),
        ]
        if end_to_end:
            plan.append(("end-to-end", self._end_to_end, ("store", "judge")))
        plan.append(("scoring", self._recent_work, ("store",)))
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

    @cached_property
    def _credential(self) -> "Credential":
        from otel_eval_forwarder.judging.foundry.credential import Credential  # Not for the local judge.

        return Credential()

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
        return "ok", ", ".join(judges.check_settings(self._settings))

    def _recent_work(self) -> _Said:
        with closing(Ledger(self._settings)) as ledger, ledger.read() as db:
            if fault := current_fault(db, time()):
                raise ForwarderError(
                    f"{fault.text} A score in `serve`, or `check --end-to-end`, clears this."
                )
        return "ok", "The sidecar has recorded no lasting failure of the judge."

    def _delivery(self) -> _Said:
        if warnings := connection.setup_warnings(self._settings):
            return "warning", " ".join(warnings)
        if self._settings.deliver == "off" and not self._settings.judge_kind.reads_insights:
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
        from otel_eval_forwarder.app.end_to_end import prove  # It loads the driver.

        return "ok", prove(self._settings, self._tell)
