"""The settings for turns that must be judged."""

from pydantic import ByteSize

from otel_eval_forwarder.settings.group import Group, setting
from otel_eval_forwarder.settings.types import Pairs


class Requesting(Group):
    """Requests"""

    always_judge: Pairs = setting(
        (),
        "`NAME=PATTERN` pairs. A turn is judged at once if one matches on its spans, or on later feedback.",
    )
    request_budget: int = setting(25, "Requested turns to judge for each agent and window.", ge=0, le=10_000)
    hold_seconds: float = setting(0, "How long an unchosen turn can still be requested.", ge=0)
    max_hold_bytes: ByteSize = setting(
        "256MiB",
        "Stored spans of those turns, and of a day's crashed ones. Past it, the oldest go early.",
        gt=0,
    )
