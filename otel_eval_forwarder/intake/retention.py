"""Keeps this replica's intake level."""

from otel_eval_forwarder.intake.local import Local
from otel_eval_forwarder.intake.windows import DAY_SECONDS

_SLICE = 2_000  # Rows in one transaction, since exports wait meanwhile.
_SWEEP_SECONDS = 3_600


class IntakeRetention:
    def __init__(self, local: Local) -> None:
        self._local = local
        self._swept_at = local.clock.elapsed()

    def step(self) -> None:
        local, settings = self._local, self._local.settings
        before = local.clock.now() - settings.retention_days * DAY_SECONDS
        deleted = _SLICE
        while deleted == _SLICE:
            with local.changing() as intake:
                deleted = intake.decisions.forget(before, settings.max_decisions, _SLICE)
        with local.changing() as intake:
            intake.round.forget_learned(before, settings.max_agents + 1)
            if local.clock.elapsed() - self._swept_at >= _SWEEP_SECONDS:  # This one reads every decision.
                intake.decisions.forget_unused_rulings()
                self._swept_at = local.clock.elapsed()
