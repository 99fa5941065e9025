"""The background steps that follow from scores."""

from otel_eval_forwarder.app.runtime import Runtime, Step
from otel_eval_forwarder.results.events import ScoreEvents
from otel_eval_forwarder.results.watching import Watcher
from otel_eval_forwarder.results.webhook import Webhook


def results_steps(runtime: Runtime) -> list[Step]:
    settings, ledger, metrics, clock = runtime.settings, runtime.ledger, runtime.metrics, runtime.clock
    steps = [Step("assess", Watcher(settings, ledger, clock, runtime.stopping).step, seconds=2)]
    if settings.webhook_url:
        steps.append(Step("alert", Webhook(settings, ledger, metrics, clock=clock).step, seconds=1))
    if settings.results_endpoint:
        steps.append(Step("announce", ScoreEvents(settings, ledger, metrics, clock=clock).step))
    return steps
