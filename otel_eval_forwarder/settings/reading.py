"""The settings for reading traces."""

from otel_eval_forwarder.settings.group import Group, setting
from otel_eval_forwarder.settings.types import Items, Pairs


class Assembling(Group):
    """Reading traces"""

    settle_seconds: float = setting(
        10, "How long a whole trace must be quiet. Twice the 5 s at which SDKs export.", ge=0
    )
    trace_timeout_seconds: float = setting(
        300,
        "How long a trace that lacks its agent span or root may be quiet before it is read as it is.",
        gt=0,
    )
    model_calls_as_turns: bool = setting(
        False,
        "Also sample model calls that have no agent or workflow span above them. They may be a judge's own "
        "or a background job's.",
    )
    max_content_characters: int = setting(
        262_144,
        "The longest message attribute that Application Insights keeps whole, and that a delivered copy is "
        "shortened to. The default is its exporter's limit. Try 60000 if values arrive cut.",
        ge=4096,
        le=262_144,
    )
    agent_key_attributes: Items = setting(
        (), "Span or resource attributes to add to the agent's key, such as `deployment.environment.name`."
    )
    allow_agents: Items = setting((), "If set, only these agents are sampled. `*` and `?` are wildcards.")
    deny_agents: Items = setting((), "Agents that are never sampled. `*` and `?` are wildcards.")
    exclude_attributes: Pairs = setting(
        (),
        "`NAME=PATTERN` pairs, such as `url.path=/health*`. A match in a turn, or above it, excludes it.",
    )
