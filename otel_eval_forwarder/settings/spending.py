"""The settings for the budget and the daily limits."""

from typing import Annotated

from pydantic import (
    Field,
    NonNegativeInt,
)

from otel_eval_forwarder.settings.group import Group, setting
from otel_eval_forwarder.settings.types import Percent, Table


class Spending(Group):
    """Spending"""

    window_seconds: int = setting(3600, "The length of a window. Picks are made at its end.", ge=1, le=86_400)
    budget: int = setting(25, "Traces to judge for each agent and window.", ge=0, le=10_000)
    agent_budgets: Annotated[dict[str, Annotated[int, Field(ge=0, le=10_000)]], Table] = setting(
        {}, "`AGENT=BUDGET` pairs that override the budget. A name without a version covers every version."
    )
    daily_limit: int = setting(1000, "Traces to judge in a UTC day, over all agents. 0 sends nothing.", ge=0)
    daily_token_limit: NonNegativeInt | None = setting(
        None, "No run is created once the judges have reported this many tokens in a UTC day."
    )
    baseline_share: Annotated[float, Percent] = setting(
        0.2, "The share of the budget drawn at random. Only this part gives the pass rate.", ge=0, le=1
    )
    dry_run: bool = setting(False, "Record the runs that would be created, and never send them.")
