"""What a judge is asked, says and uses, as values. They are stored in `scores`, `calls` and `batches`."""

from collections.abc import Mapping
from dataclasses import astuple, dataclass, field, replace
from typing import Literal

from otel_eval_forwarder.model.criteria import Criteria, Level
from otel_eval_forwarder.redaction import Redaction

VerdictName = Literal["pass", "fail", "skipped", "errored"]


@dataclass(frozen=True)
class Usage:
    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    """The part of the input that the server had in its cache."""

    @classmethod
    def reported(cls, prompt: int, completion: int, total: int, cached: int = 0) -> "Usage":
        """Tokens that are only in the total are a model's thoughts, which are billed as output."""
        return cls(prompt, max(completion, total - prompt), min(cached, prompt))

    @property
    def tokens(self) -> int:
        return self.input_tokens + self.output_tokens

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(*(a + b for a, b in zip(astuple(self), astuple(other), strict=True)))

    def beyond(self, known: "Usage") -> "Usage":
        return Usage(*(max(0, a - b) for a, b in zip(astuple(self), astuple(known), strict=True)))


@dataclass(frozen=True)
class Judgement:
    """One evaluator's verdict on one subject."""

    evaluator: str
    verdict: VerdictName
    score: float | None
    reason: str
    usage: Usage | None = None
    """Empty if it was certainly free. None if its tokens are unknown, or known only for the whole run."""
    criteria: Criteria | None = None
    """What it was made by, if that may differ from its run's criteria."""

    def masked(self, redaction: Redaction, trace_id: str = "") -> "Judgement":
        return replace(self, reason=redaction.text(self.reason, bytes.fromhex(trace_id)))


Scored = tuple[Criteria, Judgement]


@dataclass(frozen=True)
class CriteriaSet:
    """What a run's subjects are judged by. It is stored with the run, since the settings may change."""

    judge: str
    eval_id: str
    """The judge's own name for these criteria, under which it lists its runs."""
    by_evaluator: Mapping[str, Criteria] = field(default_factory=dict)
    refused: Mapping[str, str] = field(default_factory=dict)
    """Why the judge would not take some evaluators. It gives each subject an `errored` score for these."""
    skipped: Mapping[str, str] = field(default_factory=dict)
    """Why some evaluators do not apply to this run's subjects. They are not asked, and give `skipped`."""

    @property
    def level(self) -> Level:
        return next((criteria.level for criteria in self.by_evaluator.values()), Level.TURN)

    @property
    def asked(self) -> list[str]:
        return [name for name in self.by_evaluator if name not in self.refused and name not in self.skipped]

    @property
    def unasked(self) -> list[Judgement]:
        """The judgements that every subject gets without the judge."""
        return [
            *(Judgement(name, "errored", None, why) for name, why in self.refused.items()),
            *(
                Judgement(name, "skipped", None, f"Not applicable: {why}")
                for name, why in self.skipped.items()
            ),
        ]

    @property
    def id(self) -> str:
        """The same for runs whose tokens can be compared."""
        return "+".join(sorted(self.by_evaluator[name].id for name in self.asked))

    def scored(self, judgement: Judgement) -> Scored:
        """Pair a judgement with its criteria. Those of an evaluator that nobody asked for are unknown."""
        unknown = Criteria(evaluator=judgement.evaluator, judge=self.judge, complete=False)
        return judgement.criteria or self.by_evaluator.get(judgement.evaluator, unknown), judgement
