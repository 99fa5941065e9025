"""What findings are made from."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from otel_eval_forwarder.records.v1.sampling_pb2 import Candidate
from otel_eval_forwarder.sampling.families import split_version
from otel_eval_forwarder.turns.messages import Turn
from otel_eval_forwarder.turns.summary import Summary

NO_ERROR = "no error recorded"  # The label of unanswered turns that have none.

Conversation = Turn | Summary
"""Either has a pick's request, answer and tools."""


@dataclass(frozen=True, kw_only=True)
class Judged:
    turn_id: str
    trace_id: str
    agent: str
    service_version: str
    at: float
    candidate: Candidate
    suspected: bool
    """Whether it was picked because it was likely to fail."""
    failed: Mapping[str, bool]
    """By evaluator, of those that passed or failed it."""
    reasons: Mapping[str, str] = field(default_factory=dict)

    @property
    def version(self) -> str:
        return split_version(self.agent)[1] or self.service_version


@dataclass(frozen=True, kw_only=True)
class TrafficSample:
    """A uniform draw from the `valid` turns that an agent had in a window."""

    agent: str
    end: float
    valid: int
    turns: Sequence[Candidate]


@dataclass(frozen=True, kw_only=True)
class Unanswered:
    """Turns that ended with one type of error, or with none."""

    version: str
    error: str
    at: float
    turns: int
    example: str
    """A trace ID."""


@dataclass(frozen=True, kw_only=True)
class Evidence:
    """Of one agent, over its versions."""

    agent: str
    judged: Sequence[Judged]
    traffic: Sequence[TrafficSample]
    unanswered: Sequence[Unanswered]
    turns: int
    """All those of its latest 24 hours, which is also the time that `unanswered` covers."""


@dataclass(frozen=True)
class Known:
    """A group that was found before."""

    id: str
    evaluator: str
    failing: frozenset[str]
    """Turn IDs."""
