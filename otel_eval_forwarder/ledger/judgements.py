"""What a judge says and uses, as values. They are stored by `scores`, `calls` and `batches`."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from otel_eval_forwarder.redaction import Redaction

Word = Literal["pass", "fail", "skipped", "errored"]


@dataclass(frozen=True)
class Usage:
    input_tokens: int = 0
    output_tokens: int = 0
    tokens: int = 0
    """All of them. A judge may report this alone, so it can be more than the other two."""

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(
            self.input_tokens + other.input_tokens,
            self.output_tokens + other.output_tokens,
            self.tokens + other.tokens,
        )

    def beyond(self, known: "Usage") -> "Usage":
        return Usage(
            max(0, self.input_tokens - known.input_tokens),
            max(0, self.output_tokens - known.output_tokens),
            max(0, self.tokens - known.tokens),
        )


@dataclass(frozen=True)
class Judgement:
    """One evaluator's word on one turn."""

    evaluator: str
    verdict: Word
    score: float | None
    reason: str
    model: str = ""
    rubric_version: str = ""
    usage: Usage | None = None
    """None if the judge reports only a whole run's."""

    def masked(self, redaction: Redaction, trace_id: str = "") -> "Judgement":
        return replace(self, reason=redaction.text(self.reason, bytes.fromhex(trace_id)))


@dataclass(frozen=True)
class Criteria:
    """What a run's turns are judged by. It is stored with the run, since the settings may change."""

    eval_id: str
    """The judge's own name for these criteria, under which it lists its runs."""
    model: str = ""
    evaluators: Mapping[str, str] = field(default_factory=dict)
    """Each one's rubric version, which is empty unless it is a rubric."""
    refused: Mapping[str, str] = field(default_factory=dict)
    """Why the judge would not take some of them. It gives each turn an `errored` score for these."""
