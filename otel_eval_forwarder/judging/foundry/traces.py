"""JUDGE=traces: a run names the turns by trace ID, and Foundry reads them from Application Insights."""

from collections.abc import Sequence

from otel_eval_forwarder.judging.foundry import failures, sources
from otel_eval_forwarder.judging.foundry.definitions import Material
from otel_eval_forwarder.judging.foundry.replies import OutputItem
from otel_eval_forwarder.judging.foundry.runs import FoundryJudge
from otel_eval_forwarder.judging.judge import Capacity, Case


class TraceJudge(FoundryJudge):
    name = "traces"
    reads_insights = True
    material = Material.TRACES
    not_judged_note = failures.NO_TRACE_DATA

    @property
    def capacity(self) -> Capacity:
        return Capacity(sources.MAX_IDS, request_seconds=self._foundry.request_seconds)

    def weigh(self, case: Case) -> int:
        return 0

    def _source(self, cases: Sequence[Case]) -> sources.Source:
        ages = [self._clock() - case.started_at for case in cases]
        hours = min(self._settings.max_lookback_hours, sources.lookback_hours(max(ages)))
        return sources.traces(self._settings, list(map(self._id, cases)), hours, min(ages))

    def _subject(self, item: OutputItem) -> str:
        return item.trace_id

    def _id(self, case: Case) -> str:
        return case.delivered_id
