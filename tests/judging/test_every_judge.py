"""What all three judges promise about results, limits and crashes."""

from collections import Counter

import pytest

from otel_eval_forwarder.errors import StoreUnavailableError
from otel_eval_forwarder.judging.rubrics import Rubric
from otel_eval_forwarder.ledger import batches, scores, spending, tables
from otel_eval_forwarder.ledger.tables import calls
from tests.judging.forwarder import POLL, RECONCILE
from tests.standins.model import MODEL, ModelStandIn
from tests.support.replica import DAY, HOUR
from tests.support.traffic import sentence, trace_id

JUDGES = ["traces", "inline", "local"]
NUMBERS = range(20)


class Services:
    """Foundry and a model, both of which every sidecar here could use."""

    def __init__(self, foundry, model):
        self.foundry, self.model = foundry, model

    def fail(self, number):
        self.foundry.verdicts[trace_id(number).hex()] = False
        self.model.passes = lambda prompt: sentence(number) not in prompt

    def outage(self, status):
        self.foundry.outage = self.model.outage = status

    @property
    def billed(self):
        """Each turn, as often as one evaluator was paid to judge it."""
        prompts = [request.prompt for request in self.model.billed]
        asked = Counter(trace_id(n).hex() for n in NUMBERS for prompt in prompts if sentence(n) in prompt)
        return sorted((self.foundry.billed() + asked).elements())


@pytest.fixture
def services(foundry):
    with ModelStandIn() as model:
        yield Services(foundry, model)


@pytest.fixture(params=JUDGES)
def sidecar(request, services, start):
    return start(judge=request.param, judge_url=services.model.url, judge_model=MODEL)


def test_each_score_is_stored_with_what_judged_it_and_what_it_used(
    sidecar, services, tmp_path, store_settings
):
    (tmp_path / "rubrics.yaml").write_text("polite: The answer is polite.")
    sidecar.restart(
        **store_settings | {"state_dir": tmp_path / "own"}, rubrics_file=tmp_path / "rubrics.yaml"
    )
    sent = sidecar.choose()
    services.fail(1)
    sidecar.forward_for(4 * POLL)
    assert sidecar.verdicts == {
        (turn_id, evaluator): "fail" if turn_id == trace_id(1).hex() else "pass"
        for turn_id in sent
        for evaluator in ("coherence", "polite")
    }
    judge = sidecar.settings.judge
    model = MODEL if judge == "local" else sidecar.settings.foundry_model
    stamps = {(s.evaluator, s.judge, s.model, bool(s.rubric_version)) for s in sidecar.scores}
    assert stamps == {("coherence", judge, model, False), ("polite", judge, model, True)}
    (run,) = sidecar.rows(tables.batches)
    assert (run.judge, run.state) == (judge, "scored")
    assert run.input_tokens + run.output_tokens == sidecar.spent.tokens
    assert run.input_tokens > run.output_tokens == sidecar.spent.output_tokens > 0
    assert not sidecar.rows(calls)


@pytest.mark.parametrize(
    "step",
    [(batches, "claim"), (batches, "adopt"), (batches, "book"), (scores, "store_scores")],
    ids=lambda s: s[1],
)
def test_a_crash_at_any_step_buys_nothing_twice_and_loses_no_score(sidecar, services, step):
    def crash(*_):
        raise StoreUnavailableError

    sent = sidecar.choose()
    with pytest.MonkeyPatch.context() as patch, pytest.raises(StoreUnavailableError):  # noqa: PT012
        patch.setattr(*step, crash)
        sidecar.forward_for(4 * POLL)
    sidecar.restart()
    sidecar.forward_for(5 * POLL)
    assert (services.billed, sidecar.states, sidecar.spent.traces) == (sent, {"scored": 3}, 3)
    assert set(sidecar.verdicts.values()) == {"pass"}
    assert sidecar.spent.tokens == sum(
        run.input_tokens + run.output_tokens for run in sidecar.rows(tables.batches)
    )


def test_a_request_whose_reply_is_lost_is_not_repeated(sidecar, services):
    sent = sidecar.choose()
    services.foundry.inject("create_run", applied=True)
    services.model.inject(applied=True)
    sidecar.forward_for(4 * RECONCILE, every=RECONCILE // 2)
    assert (services.billed, sidecar.states) == (sent, {"scored": 3})


@pytest.mark.parametrize("status", [401, 429])
def test_an_outage_only_delays_and_what_waits_is_not_counted_as_sent(sidecar, services, status):
    services.outage(status)
    sent = sidecar.choose()
    sidecar.forward_for(3 * POLL)
    assert sidecar.today.sent == 0
    services.outage(None)
    sidecar.forward_for(HOUR, every=RECONCILE)
    assert (services.billed, sidecar.states, sidecar.today.sent) == (sent, {"scored": 3}, 3)


def test_the_daily_limit_holds_across_restarts(sidecar, services):
    sidecar.choose(7)
    for _ in range(2):
        sidecar.restart(daily_limit=4)
        sidecar.forward_for(4 * POLL)
    assert (len(services.billed), sidecar.states) == (4, {"scored": 4, "waiting": 3})
    sidecar.forward(DAY)
    sidecar.forward_for(3 * POLL)
    assert len(services.billed) == len(set(services.billed)) == 7


def test_a_turn_that_would_pass_the_whole_token_limit_waits_for_a_higher_one(sidecar, services):
    sent = sidecar.choose(2)
    sidecar.restart(daily_token_limit=100)
    sidecar.forward_for(2 * POLL)
    assert (services.billed, sidecar.states) == ([], {"waiting": 2})
    assert "more than a whole day's EVAL_FORWARDER_DAILY_TOKEN_LIMIT" in sidecar.notes
    sidecar.restart(daily_token_limit=100_000)
    sidecar.forward_for(8 * POLL)
    assert services.billed == sent


def test_a_pause_stops_spending_until_it_is_lifted(sidecar, services):
    sent = sidecar.choose()
    with sidecar.ledger.write() as db:
        spending.pause(db, "The bill", sidecar.time.now)
    sidecar.forward_for(3 * POLL)
    assert (services.billed, sidecar.states) == ([], {"waiting": 3})
    assert "The bill" in sidecar.notes
    with sidecar.ledger.write() as db:
        spending.resume(db, sidecar.time.now, discard=False)
    sidecar.forward_for(4 * POLL)
    assert (services.billed, sidecar.states) == (sent, {"scored": 3})


def test_an_agent_that_is_denied_at_a_restart_has_nothing_billed(sidecar, services):
    kept = sidecar.choose(2, agents=("kept",))
    sidecar.choose(2, agents=("denied",))
    sidecar.restart(deny_agents="denied")
    sidecar.forward_for(4 * POLL)
    assert (services.billed, sidecar.spent.traces) == (kept, 2)
    assert sidecar.states == {"scored": 2, "expired": 2}
    assert "DENY_AGENTS" in sidecar.notes


def other_than(judge):
    return JUDGES[JUDGES.index(judge) - 1]


def test_an_open_run_is_followed_by_the_judge_that_began_it(sidecar, services):
    first, before = sidecar.settings.judge, sidecar.choose(2)
    sidecar.forward()
    if first == "local":
        sidecar.forward(1)  # Its calls start with the first poll.
    sidecar.restart(judge=other_than(first))
    after = sidecar.choose(2)
    sidecar.forward_for(4 * POLL)
    assert services.billed == sorted(before + after)
    judged_by = {score.turn_id: score.judge for score in sidecar.scores}
    assert judged_by == dict.fromkeys(before, first) | dict.fromkeys(after, other_than(first))


@pytest.mark.parametrize("sidecar", ["traces", "inline"], indirect=True)
def test_a_run_whose_judge_has_lost_its_settings_ends_with_a_note_and_is_not_repeated(sidecar, services):
    sidecar.choose()
    sidecar.forward()
    billed = services.billed
    sidecar.restart(judge="local", foundry_endpoint=None)
    sidecar.forward_for(4 * POLL)
    assert (services.billed, sidecar.states) == (billed, {"failed": 3})
    assert "can no longer follow it" in sidecar.notes


@pytest.fixture
def local(services, start, store_settings):
    return start(**store_settings, judge="local", judge_url=services.model.url, judge_model=MODEL)


def test_turns_that_a_dead_model_never_took_use_the_limit_only_once(local, services):
    local.restart(run_timeout_seconds=HOUR)
    services.outage(401)
    sent = local.choose()
    local.forward_for(2 * POLL)
    services.outage(None)
    local.forward(HOUR)
    local.forward_for(HOUR // 2, every=5 * POLL)
    assert (services.billed, local.spent.traces) == (sent, 3)


@pytest.mark.parametrize("url", [{}, {"judge_url": None}], ids=["kept", "removed"])
def test_the_next_judge_takes_the_turns_that_a_dead_model_never_took(local, services, url):
    services.model.outage = 401
    sent = local.choose()
    local.forward_for(2 * POLL)
    local.restart(judge="inline", **url)
    local.forward_for(4 * POLL)
    assert (services.billed, local.states, local.spent.traces) == (sent, {"scored": 3}, 3)


def test_turns_that_take_far_more_thought_than_earlier_ones_do_not_pass_the_limit(local, services):
    local.choose(3)
    local.forward_for(2 * POLL)
    local.choose(17)
    local.restart(input_price=1, output_price=100, daily_cost_limit=2)
    services.model.usage = lambda true: true | {"total_tokens": true["total_tokens"] + 2000}  # 0.2 a turn.
    local.forward_for(20 * POLL)
    assert 1.5 < local.today.cost < 2.2
    assert (set(local.states), local.spent.traces) == ({"scored", "waiting"}, len(set(services.billed)))


def test_discarding_covers_the_turns_of_an_open_run_that_the_model_has_not_seen(local, services):
    local.choose()
    local.forward()
    with local.ledger.write() as db:
        spending.pause(db, "", local.time.now)
        assert spending.resume(db, local.time.now, discard=True)["discarded"] == 3
    local.forward_for(3 * POLL)
    assert (services.billed, local.states, local.spent.traces) == ([], {"expired": 3}, 0)


def test_a_judge_that_reports_no_tokens_still_meets_the_limit_in_money(
    local,
    services,
):
    services.model.usage = lambda true: None
    local.choose(3)
    local.restart(input_price=100, output_price=100, daily_cost_limit=0.5)  # About 0.2 a turn, by its size.
    local.forward_for(9 * POLL)
    assert (len(services.billed), local.today.unreported, local.today.stopped_by) == (2, 2, "cost_limit")


def test_picks_that_waited_for_another_judge_are_delivered_before_a_trace_run(local, services):
    local.choose()
    local.restart(daily_limit=0)
    local.forward()
    local.restart(judge="traces", daily_limit=10)
    local.driver.step()
    assert (local.states, services.foundry.runs) == ({"chosen": 3}, [])
    local.forward_for(3 * POLL)
    assert local.states == {"scored": 3}


def test_a_backfill_with_another_judge_leaves_the_sidecar_s_picks_to_be_delivered(local):
    local.choose()
    local.driver.step(["the backfill's selection"])
    assert local.states == {"chosen": 3}


@pytest.fixture
def rubrics(tmp_path):
    (path := tmp_path / "rubrics.yaml").write_text(
        "refunds: {criterion: It keeps to the policy., agents: support}"
    )
    return path


def test_a_rubric_that_does_not_apply_to_a_turn_is_no_pass(sidecar, services, rubrics):
    sidecar.restart(rubrics_file=rubrics, evaluators="refunds")
    services.foundry.beside_the_point.add(trace_id(0).hex())
    services.model.reply = lambda prompt: f'{{"result": {0 if sentence(0) in prompt else 5}}}'
    sidecar.choose(2)
    sidecar.forward_for(4 * POLL)
    assert [sidecar.verdicts[trace_id(n).hex(), "refunds"] for n in (0, 1)] == ["skipped", "pass"]


def test_a_rubric_keeps_to_its_agents_when_the_list_of_evaluators_names_it(sidecar, services, rubrics):
    sidecar.restart(rubrics_file=rubrics, evaluators="refunds")
    sidecar.choose(1, agents=("support", "sales"))
    sidecar.forward_for(4 * POLL)
    assert (sidecar.verdicts, sidecar.spent.traces) == ({(trace_id(0).hex(), "refunds"): "pass"}, 1)
    assert "No evaluator applies" in sidecar.notes


def test_an_edited_rubric_is_taken_up_and_a_broken_file_is_reported(sidecar, rubrics, caplog):
    sidecar.restart(rubrics_file=rubrics, evaluators="refunds")
    versions = []
    for text in (
        "refunds: It is polite.",
        "refunds: It is kind.",
        "refunds: It: breaks",
        "other: It is brief.",
    ):
        rubrics.write_text(text)
        (turn_id,) = sidecar.choose(1)
        sidecar.forward_for(4 * POLL)
        versions += [score.rubric_version for score in sidecar.scores if score.turn_id == turn_id]
    assert versions == [Rubric("refunds", f"It is {word}.").version for word in ("polite", *["kind"] * 3)]
    assert caplog.text.count("The last good rubrics stay") == 2
    assert "rubrics.yaml: line 1" in caplog.text
