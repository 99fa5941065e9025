"""The places that agents' keys take."""

import msgspec
import pytest

from otel_eval_forwarder.intake.pools import OTHER_AGENTS, Pools
from otel_eval_forwarder.model.outcomes import Outcome
from otel_eval_forwarder.sampling.pool import Entry
from otel_eval_forwarder.settings import Settings
from tests.sampling.driving import entries


def keys_of(pools, agents, outcome=Outcome.ELIGIBLE):
    made = zip(agents, entries(f"request {agent}" for agent in agents), strict=True)
    offered = [Entry(msgspec.structs.replace(e.summary, agent=a, outcome=outcome), 1) for a, e in made]
    return {disposition.agent for disposition in pools.take(offered).dispositions}


@pytest.mark.parametrize("outcome", [Outcome.NO_AGENT_SPAN, Outcome.FILTERED])
def test_services_without_an_agent_are_bounded_and_take_no_agents_place(outcome):
    pools = Pools(Settings(max_agents=2))
    assert keys_of(pools, ["cart", "search", "login"], outcome) == {"cart", "search", OTHER_AGENTS}
    assert keys_of(pools, ["support", "sales"]) == {"support", "sales"}


def test_keys_that_never_repeat_cannot_take_a_steady_agents_place():
    pools = Pools(Settings(max_agents=2))
    keys_of(pools, ["support", "support"])
    pools.end_selection()
    assert keys_of(pools, ["a", "b", "c", "support"]) == {"a", OTHER_AGENTS, "support"}


@pytest.mark.parametrize(("agents", "said"), [("aaab", False), ("abcd", True)])
def test_it_is_said_when_most_turns_share_one_key(agents, said, caplog):
    pools = Pools(Settings(max_agents=1))
    keys_of(pools, agents)
    pools.end_selection()
    assert ("3 of 4 valid turns share the key (other)" in caplog.text) == said
