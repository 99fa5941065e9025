"""Counts of turns by outcome."""

from collections import defaultdict
from collections.abc import Container, Iterable, Mapping, Sequence

from otel_eval_forwarder.intake.pooling import Disposition
from otel_eval_forwarder.records.v1.shortlist_pb2 import Tally


def tally(ruled: Mapping[Disposition, Sequence[bytes]]) -> dict[str, list[Tally]]:
    """The tallies of each agent."""
    by_agent: defaultdict[str, list[Tally]] = defaultdict(list)
    for ruling, trace_ids in ruled.items():
        by_agent[ruling.agent].append(
            Tally(outcome=ruling.outcome, traces=len(trace_ids), example=trace_ids[-1], hint=ruling.hint)
        )
    return {agent: combine(tallies) for agent, tallies in by_agent.items()}


def combine(tallies: Iterable[Tally]) -> list[Tally]:
    """One tally for each outcome, hint and version."""
    combined: dict[tuple[str, str, str], Tally] = {}
    for one in tallies:
        total = combined.setdefault(
            (one.outcome, one.hint, one.version),
            Tally(outcome=one.outcome, hint=one.hint, version=one.version),
        )
        total.traces += one.traces
        total.example = one.example or total.example
    return list(combined.values())


def count(tallies: Iterable[Tally], outcomes: Container[str]) -> int:
    return sum(one.traces for one in tallies if one.outcome in outcomes)
