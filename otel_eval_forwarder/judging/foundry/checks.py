"""The lines of `check` that test a Foundry project. None of them creates anything."""

from difflib import get_close_matches
from functools import cached_property

from otel_eval_forwarder.errors import UsageError
from otel_eval_forwarder.judging.foundry.client import Foundry, connect, project_endpoint
from otel_eval_forwarder.judging.foundry.definitions import Definitions
from otel_eval_forwarder.judging.judge import Check, JudgeError, Status
from otel_eval_forwarder.settings import Settings


class ProjectChecks:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.lines: list[Check] = [
            ("endpoint", self._endpoint, ()),
            ("credential", self._token, ("endpoint",)),
            ("project", self._project, ("credential",)),
            ("judge", self._deployment, ("evaluators", "project")),
        ]

    @cached_property
    def _foundry(self) -> Foundry:
        from otel_eval_forwarder.judging.foundry.credential import Credential

        return connect(self._settings, Credential())

    def _endpoint(self) -> tuple[Status, str]:
        if not self._settings.foundry_endpoint and self._settings.dry_run:
            return "skipped", "A dry run needs no FOUNDRY_PROJECT_ENDPOINT."
        endpoint = project_endpoint(self._settings)
        if "/api/projects/" not in endpoint or "/" in endpoint.partition("/api/projects/")[2]:
            return "warning", "FOUNDRY_PROJECT_ENDPOINT should end in /api/projects/PROJECT."
        return "ok", endpoint

    def _token(self) -> tuple[Status, str]:
        self._foundry.authenticate()
        return "ok", "DefaultAzureCredential gave a token for Foundry."

    def _project(self) -> tuple[Status, str]:
        self._foundry.probe()
        return "ok", "This identity can list the project's evals."

    def _deployment(self) -> tuple[Status, str]:
        if not (judge := self._settings.foundry_model):
            Definitions(self._settings.model_copy(update={"dry_run": False})).check()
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
