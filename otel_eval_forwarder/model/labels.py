"""Labels: the short values that a turn is counted under."""

from collections.abc import Iterable
from typing import Any, NamedTuple

Label = tuple[str, str]
Labels = tuple[Label, ...]
"""Pairs of a name and a value, sorted and without repeats. Only `tool` may have several values."""

VERSION, MODEL, ENVIRONMENT, TOOL = "version", "model", "environment", "tool"

EVERY_TURN: Label = ("", "")
"""The label under which all of a selection's turns are counted."""
OTHER_VALUES = "(other)"
MAX_VALUES = 50
"""The values of one label that are counted apart in a selection. Further ones share `OTHER_VALUES`."""


class Figures(NamedTuple):
    """What is known of some turns without a judge. Every field is a sum, so that figures can be added."""

    turns: int = 0
    """The turns that are known to have been answered or not. The fields below are about these."""
    valid: int = 0
    unanswered: int = 0
    weight: float = 0
    """How many turns they stand for, where the application sampled its traces."""
    valid_weight: float = 0
    with_figures: int = 0
    """The turns that the next four fields cover. A turn that was counted in format 2 has none of them."""
    tool_errors: int = 0
    cut_off: int = 0
    seconds: float = 0
    seconds_squared: float = 0
    with_tokens: int = 0
    """The turns whose spans say how many tokens they used."""
    tokens: float = 0
    tokens_squared: float = 0
    rated: int = 0
    """The turns that their user gave feedback on."""
    thumbs_down: int = 0
    unread: int = 0
    """Further turns, which are in no other field: their content is missing or broken."""

    @classmethod
    def total(cls, parts: Iterable[Iterable[float]]) -> "Figures":
        sums: list[Any] = [sum(column) for column in zip(*parts, strict=True)]
        return cls(*sums)
