"""Promise 3 for tokens and money, under `kill -9`: a day ends within 10% of its limit."""

import random
import time

import pytest

from otel_eval_forwarder.demo.standins import TOKENS_PER_JUDGEMENT
from otel_eval_forwarder.ledger import tables
from tests.standins.foundry import FoundryStandIn
from tests.standins.model import ModelStandIn
from tests.support.sidecar import Sidecar, until
from tests.support.traffic import agent_span, export, sentence

TOKENS, PRICE = 40_000, 10
LIMITS = {
    "tokens": {"daily_token_limit": TOKENS},
    "money": {"daily_cost_limit": TOKENS * PRICE / 1e6, "input_price": PRICE, "output_price": PRICE},
}


@pytest.mark.parametrize("limit", LIMITS)
@pytest.mark.parametrize("judge", ["inline", "local"])
def test_a_day_ends_within_a_tenth_of_its_limit(judge, limit, tmp_path, long):
    if not long:
        pytest.skip("Only in `make soak`")
    rng = random.Random(judge + limit)
    answers = (" ".join(map(sentence, range(n, n + rng.choice([1, 5, 60])))) for n in range(200))
    turns = export(agent_span(n, f"agent-{n % 4}", answer=answer) for n, answer in enumerate(answers))
    settings = {"judge": judge, "evaluators": "coherence", "reconcile_seconds": 1, "budget": 50}
    with FoundryStandIn() as foundry, ModelStandIn() as model:
        sidecar = Sidecar(tmp_path, foundry.environment() | model.environment(), **settings, **LIMITS[limit])
        foundry.on_run_created = model.on_request = lambda _: sidecar.process.kill()
        with sidecar:
            sidecar.run("pause")
            sidecar.send(turns)
            sidecar.settled(200)
            sidecar.flush()
            sidecar.run("resume")
            sidecar.process.wait(60)
        foundry.on_run_created = model.on_request = lambda _: None
        for _ in range(6):
            with sidecar:
                time.sleep(rng.uniform(0, 4))
        with sidecar:
            until(
                lambda: sidecar.metric("spending_stopped") and not sidecar.metric("picks", state="submitted")
            )
        billed = TOKENS_PER_JUDGEMENT * foundry.billed().total()
        billed += sum(len(request.prompt) // 4 for request in model.billed)
    charged = sum(day.tokens for day in sidecar.rows(tables.spending))
    assert billed <= 1.1 * TOKENS
    assert 0.9 * TOKENS <= charged <= 1.1 * TOKENS
    print(f"\n{judge}, a limit of {TOKENS} tokens in {limit}: {billed} billed, {charged} charged")
