"""Criteria: everything that decides a verdict, apart from the subject itself."""

import hashlib
import json
from dataclasses import dataclass
from enum import StrEnum


class Level(StrEnum):
    """What kind of subject is judged."""

    TURN = "turn"
    CONVERSATION = "conversation"


@dataclass(frozen=True, kw_only=True)
class Criteria:
    """An evaluator with its judge, model, rubric and threshold. Only equal criteria can be compared."""

    evaluator: str
    judge: str
    model: str = ""
    level: Level = Level.TURN
    rubric_version: str = ""
    """A hash of a rubric's prompt or of a custom evaluator's declaration. Empty for a built-in evaluator."""
    rubric: str = ""
    """The rubric's words."""
    threshold: float | None = None
    """The score that just passes. None if the evaluator has no scale, or uses its own mark."""
    lower_is_better: bool = False
    complete: bool = True
    """False for scores stored before format 3, whose threshold and rubric's words were not recorded."""

    @property
    def id(self) -> str:
        """The same on every machine. It is stored, so the way it is made can never change."""
        threshold = None if self.threshold is None else float(self.threshold)
        mark = [threshold, self.lower_is_better] if self.complete else None
        parts = [self.evaluator, self.judge, self.model, self.level, self.rubric_version, mark]
        return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:16]

    @property
    def description(self) -> str:
        """What tells these criteria from the evaluator's others, as in `local, gpt-5, threshold 4`."""
        rubric = self.rubric_version and f"rubric {self.rubric_version}"
        threshold = "" if self.threshold is None else f"threshold {self.threshold:g}"
        mark = threshold if self.complete else "threshold not recorded"
        return ", ".join(filter(None, (self.judge, self.model, rubric, mark)))
