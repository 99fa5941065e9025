"""A pick is checked again before it leaves, since a restart may have denied its agent."""

from otel_eval_forwarder.model.outcomes import Outcome
from otel_eval_forwarder.settings import PREFIX
from otel_eval_forwarder.turns.stored import read_stored
from otel_eval_forwarder.turns.summary import Rules

EXCLUDED = f"Not sent, because {PREFIX}DENY_AGENTS, ALLOW_AGENTS or EXCLUDE_ATTRIBUTES has excluded it since."


def is_excluded(turn_id: bytes, packed: bytes, rules: Rules) -> bool:
    can_exclude = bool(rules.allow_agents or rules.deny_agents or rules.exclude_attributes)
    return can_exclude and read_stored(turn_id, packed, rules).outcome == Outcome.FILTERED
