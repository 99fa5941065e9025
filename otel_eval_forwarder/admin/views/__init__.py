"""The data of each page. A template and the JSON route get the same value."""

from collections.abc import Callable, Mapping

import msgspec

from otel_eval_forwarder.admin.views import agent, budget, findings, overview, trace
from otel_eval_forwarder.admin.views.request import PageRequest

VIEWS: Mapping[str, Callable[[PageRequest], msgspec.Struct]] = {
    "overview": overview.overview_view,
    "findings": findings.findings_view,
    "finding": findings.finding_view,
    "agent": agent.agent_view,
    "compare": agent.comparison_view,
    "window": budget.window_view,
    "budget": budget.budget_view,
    "trace": trace.trace_view,
}
