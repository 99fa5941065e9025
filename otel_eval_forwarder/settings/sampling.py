"""The settings for the sampler."""

from otel_eval_forwarder.settings.group import Group, setting


class Sampling(Group):
    """Sampling"""

    min_distance: float = setting(
        0,
        "Above 0, junk and traces nearer than this to a pick are left out even if budget remains.",
        ge=0,
        le=1,
    )
    seed: int = setting(0, "Keys the random draw. Every replica of a fleet needs the same.", ge=0, lt=2**63)
