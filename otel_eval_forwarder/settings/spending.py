"""The settings for the budget and the daily limits."""

from typing import Annotated, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    model_validator,
)

from otel_eval_forwarder.settings.group import PREFIX, Group, setting
from otel_eval_forwarder.settings.types import Percent, Table


class Spending(Group):
    """Spending"""

    window_seconds: int = setting(3600, "The length of a window. Picks are made at its end.", ge=1, le=86_400)
    budget: int = setting(25, "Turns to judge for each agent and window.", ge=0, le=10_000)
    agent_budgets: Annotated[dict[str, Annotated[int, Field(ge=0, le=10_000)]], Table] = setting(
        {}, "`AGENT=BUDGET` pairs that override the budget. A name without a version covers every version."
    )
    daily_limit: int = setting(1000, "Turns to judge in a UTC day, over all agents. 0 sends nothing.", ge=0)
    daily_token_limit: NonNegativeInt | None = setting(
        None, "No run is created once the judges have reported this many tokens in a UTC day."
    )
    input_price: NonNegativeFloat | None = setting(
        None,
        "What a million of the judge's input tokens cost, as a number. With both prices, costs are shown.",
    )
    output_price: NonNegativeFloat | None = setting(None, "What a million of its output tokens cost.")
    currency: str = setting("USD", "The name of the prices' currency. It is only shown.", max_length=12)
    daily_cost_limit: NonNegativeFloat | None = setting(
        None, "The most to spend in a UTC day, counting an estimate for open runs. It needs both prices."
    )
    baseline_share: Annotated[float, Percent] = setting(
        0.2, "The share of the budget drawn at random. Only this part gives the pass rate.", ge=0, le=1
    )
    dry_run: bool = setting(False, "Record the runs that would be created, and never send them.")

    @model_validator(mode="after")
    def _prices_are_whole(self) -> Self:
        given = (self.input_price, self.output_price, self.daily_cost_limit)
        if not self.priced and given != (None, None, None):
            raise ValueError(f"Costs need both {PREFIX}INPUT_PRICE and {PREFIX}OUTPUT_PRICE")
        return self

    @property
    def priced(self) -> bool:
        return self.input_price is not None and self.output_price is not None

    def cost(self, tokens: int, output_tokens: int) -> float | None:
        """None without prices. Tokens that are not known to be output are priced as input."""
        if self.input_price is None or self.output_price is None:
            return None
        return ((tokens - output_tokens) * self.input_price + output_tokens * self.output_price) / 1e6

    def money(self, amount: float) -> str:
        return f"{amount:,.{4 if 0 < amount < 0.1 else 2}f} {self.currency}"
