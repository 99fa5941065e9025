"""The background steps that follow from scores."""

from otel_eval_forwarder.app.runtime import Runtime, Step
from otel_eval_forwarder.results.events import ScoreEvents


def results_steps(runtime: Runtime) -> list[Step]:
    if not runtime.settings.results_endpoint:
        return []
    events = ScoreEvents(runtime.settings, runtime.ledger, runtime.metrics, clock=runtime.clock)
    return [Step("announce", events.step)]
