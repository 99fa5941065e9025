"""The choice among the candidates of one or many replicas."""

from collections.abc import Container, Sequence
from dataclasses import dataclass

from otel_eval_forwarder.records.v1.sampling_pb2 import Decision, Shortlist
from otel_eval_forwarder.sampling.reasons import Reason


@dataclass(frozen=True)
class Quota:
    baseline: int
    diverse: int


@dataclass(frozen=True)
class Choice:
    decisions: Sequence[Decision]
    memory: bytes


def split_budget(budget: int, baseline_share: float) -> Quota:
    baseline = min(budget, max(1, int(budget * baseline_share + 0.5))) if baseline_share else 0
    return Quota(baseline, budget - baseline)


def choose(
    shortlists: Sequence[Shortlist],
    memory: bytes,
    quota: Quota,
    *,
    seed: int,
    exclude: Container[bytes] = (),
    min_distance: float = 0.0,
) -> Choice:
    ids = sorted({c.trace_id for s in shortlists for c in s.candidates}, key=lambda i: (i in exclude, i))
    decisions = []
    for index, trace_id in enumerate(ids):
        if trace_id in exclude:
            decisions.append(Decision(trace_id=trace_id, reason=Reason.ALREADY_PICKED))
        elif index < quota.baseline:
            decisions.append(Decision(trace_id=trace_id, kind="baseline", reason=Reason.BASELINE))
        elif index < quota.baseline + quota.diverse:
            decisions.append(Decision(trace_id=trace_id, kind="diverse", reason=Reason.FARTHEST))
        else:
            decisions.append(Decision(trace_id=trace_id, reason=Reason.BUDGET_SPENT))
    return Choice(decisions, memory)
