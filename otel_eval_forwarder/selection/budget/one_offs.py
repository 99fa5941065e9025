"""Guards against agent keys that never repeat, each of which would otherwise bring a budget of its own."""

from collections.abc import Container, Mapping

from xxhash import xxh3_64_intdigest

from otel_eval_forwarder.settings import PREFIX, Settings, agent_names

ONE_OFF_HINT = (
    "New agent keys with one turn each share one budget. If they are one agent, give it a name that lasts, "
    f"and keep IDs out of {PREFIX}AGENT_KEY_ATTRIBUTES."
)


def held_back(
    valid: Mapping[str, int], known: Container[str], spent: Mapping[str, int], settings: Settings
) -> set[str]:
    """The keys that get no pick. A key is trusted from its second turn, or if a setting names it.

    `valid` and `spent` are each key's turns and picks in this window, and `known` are earlier ones' keys.
    """
    one_offs = [
        agent
        for agent, turns in valid.items()
        if turns == 1 and agent not in known and settings.agent_budgets.keys().isdisjoint(agent_names(agent))
    ]
    one_offs.sort(key=lambda agent: (not spent.get(agent), xxh3_64_intdigest(agent.encode(), settings.seed)))
    return set(one_offs[settings.budget :]) if settings.budget else set()
