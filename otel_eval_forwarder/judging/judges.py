"""Opens each judge by its name. A judge's libraries are loaded only when it is first used."""

from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING

from otel_eval_forwarder.judging.foundry.client import connect, project_endpoint
from otel_eval_forwarder.judging.foundry.definitions import Definitions
from otel_eval_forwarder.judging.foundry.runs import InlineJudge, TraceJudge
from otel_eval_forwarder.judging.judge import Judge
from otel_eval_forwarder.ledger.database import Ledger
from otel_eval_forwarder.ledger.redaction_key import redaction_for
from otel_eval_forwarder.settings import Settings

if TYPE_CHECKING:
    from otel_eval_forwarder.judging.foundry.client import Foundry
    from otel_eval_forwarder.judging.foundry.credential import Credential


def check_settings(settings: Settings) -> None:
    """Raises UsageError."""
    if settings.judge == "local":
        from otel_eval_forwarder.judging.local import judge as local

        local.check_settings(settings)
    else:
        Definitions(settings).check()


class Judges:
    def __init__(self, settings: Settings, ledger: Ledger, clock: Callable[[], float]) -> None:
        self._settings, self._ledger, self._clock = settings, ledger, clock
        self._opened: dict[str, Judge] = {}
        self.redaction = redaction_for(settings, ledger)
        """For all that a judge says."""

    @property
    def current(self) -> Judge:
        return self.named(self._settings.judge)

    def named(self, name: str) -> Judge:
        """Makes no request. Raises UsageError if the judge lacks a setting."""
        if name not in self._opened:
            self._opened[name] = self._open(name)
        return self._opened[name]

    def _open(self, name: str) -> Judge:
        if name == "local":
            from otel_eval_forwarder.judging.local.judge import LocalJudge

            return LocalJudge(self._settings, self._clock)
        kind = InlineJudge if name == "inline" else TraceJudge
        return kind(self._settings, self._ledger, self.foundry, self._clock)

    def authenticate(self) -> None:
        """Raises if the judge in use lacks a setting or a token."""
        if self.current.name != "local":
            self.foundry.authenticate()

    @cached_property
    def credential(self) -> "Credential":
        from otel_eval_forwarder.judging.foundry.credential import Credential

        return Credential()

    @cached_property
    def foundry(self) -> "Foundry":
        project_endpoint(self._settings)
        return connect(self._settings, self.credential)

    def close(self) -> None:
        for judge in self._opened.values():
            judge.close()
