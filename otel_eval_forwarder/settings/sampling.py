"""The settings for the sampler."""

from typing import Annotated

from otel_eval_forwarder.settings.group import Group, setting
from otel_eval_forwarder.settings.types import Percent


class Sampling(Group):
    """Sampling"""

    suspect_share: Annotated[float, Percent] = setting(
        0.4, "The most of the budget that goes to the turns likeliest to fail. 0 turns it off.", ge=0, le=1
    )
    min_distance: float = setting(
        0,
        "Above 0, junk and turns nearer than this to a pick are left out even if budget remains.",
        ge=0,
        le=1,
    )
    seed: int = setting(0, "Keys the random draw. Every replica of a fleet needs the same.", ge=0, lt=2**63)
