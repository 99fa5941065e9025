"""The part of the settings that reading a trace needs."""

from otel_eval_forwarder.settings import Settings
from otel_eval_forwarder.traces.summary import Rules


def rules_from(settings: Settings) -> Rules:
    return Rules(
        key_attributes=settings.agent_key_attributes,
        allow_agents=settings.allow_agents,
        deny_agents=settings.deny_agents,
        exclude_attributes=settings.exclude_attributes,
        model_calls_as_turns=settings.model_calls_as_turns,
        max_content=settings.max_content_characters,
        delivering=not _is_judged_as_sent(settings),
    )


def _is_judged_as_sent(settings: Settings) -> bool:
    """A first try with no judge named shows every readable turn: any of the three judges may follow."""
    named = settings.foundry_endpoint is not None or {"judge", "deliver"} & settings.model_fields_set
    return bool(named) and settings.judge == "traces" and settings.deliver == "off"
