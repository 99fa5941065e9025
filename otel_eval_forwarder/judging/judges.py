"""Opens each judge by its name. A judge's libraries are loaded only when it is first used."""

from collections.abc import Callable
from functools import cached_property
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from otel_eval_forwarder.judging.foundry.client import Foundry, connect, project_endpoint
from otel_eval_forwarder.judging.judge import Check, Judge
from otel_eval_forwarder.ledger.database import Ledger
from otel_eval_forwarder.ledger.judgements import Usage
from otel_eval_forwarder.ledger.redaction_key import redaction_for
from otel_eval_forwarder.model.criteria import Level
from otel_eval_forwarder.settings import Settings

if TYPE_CHECKING:
    from otel_eval_forwarder.judging.foundry.credential import Credential

_CLASSES = {
    "traces": "foundry.runs:TraceJudge",
    "inline": "foundry.runs:InlineJudge",
    "local": "local.judge:LocalJudge",
    "conversations": "foundry.runs:ConversationJudge",
}


def check_settings(settings: Settings) -> list[str]:
    """Returns the evaluators that the judge in use would run. Raises UsageError."""
    return list(_class(settings.judge).check_settings(settings))


def checks(settings: Settings) -> list[Check]:
    return list(_class(settings.judge).checks(settings))


def _class(name: str) -> Any:
    return resolve_name(f"{__package__}.{_CLASSES[name]}")


class Judges:
    """What the judges share. Each is made from this object, and makes no request then."""

    def __init__(self, settings: Settings, ledger: Ledger, clock: Callable[[], float]) -> None:
        self.settings, self.ledger, self.clock = settings, ledger, clock
        self.redaction = redaction_for(settings, ledger)
        """For all that a judge says."""
        self.tested = Usage()
        """What test calls have used. They belong to no run."""
        self._opened: dict[str, Judge] = {}
        self._current: str = settings.judge

    @property
    def current(self) -> Judge:
        return self.named(self._current)

    def for_level(self, level: Level) -> Judge:
        """The judge that takes new jobs of this level."""
        return self.named(self._current, level)

    def use(self, judge: Judge) -> None:
        """Have this judge take new jobs, whatever the settings name."""
        self._opened[judge.name], self._current = judge, judge.name

    def named(self, name: str, level: Level = Level.TURN) -> Judge:
        """Raises UsageError if the judge lacks a setting."""
        if level is Level.CONVERSATION and name in ("traces", "inline"):
            name = "conversations"
        if name not in self._opened:
            self._opened[name] = _class(name)(self)
        return self._opened[name]

    @cached_property
    def credential(self) -> "Credential":
        from otel_eval_forwarder.judging.foundry.credential import Credential

        return Credential()

    @cached_property
    def foundry(self) -> Foundry:
        project_endpoint(self.settings)
        return connect(self.settings, self.credential)

    def close(self) -> None:
        for judge in list(self._opened.values()):
            judge.close()
