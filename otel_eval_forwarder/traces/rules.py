"""The part of the settings that reading a trace needs."""

from otel_eval_forwarder.settings import Settings
from otel_eval_forwarder.traces.summary import Rules


def rules_from(settings: Settings) -> Rules:
    return Rules(
        key_attributes=settings.agent_key_attributes,
        allow_agents=settings.allow_agents,
        deny_agents=settings.deny_agents,
        exclude_attributes=settings.exclude_attributes,
        delivering=settings.deliver != "off",
    )
