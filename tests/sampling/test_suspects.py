import random
from itertools import count
from statistics import fmean

import pytest

from otel_eval_forwarder.demo.bookshop import visits
from otel_eval_forwarder.records.v1.sampling_pb2 import Candidate
from otel_eval_forwarder.results.estimate import Observed
from otel_eval_forwarder.sampling.choice import Quota, choose
from otel_eval_forwarder.sampling.learner import Labelled
from otel_eval_forwarder.sampling.reasons import Reason, explanation
from otel_eval_forwarder.selection.offline import OfflineSampler
from otel_eval_forwarder.settings import Settings
from otel_eval_forwarder.turns.agents import split_version
from tests.sampling.driving import Selected, entries, scored
from tests.sampling.texts import answered, requests, topics_in

BROKEN = "noise"


def replay(windows, fails, **settings):
    """Each window's picks. `fails` gives a turn's verdict, or each evaluator's, or None for no verdict."""
    timed = [one | {"ended_at": n, "started_at": n} for n, window in enumerate(windows) for one in window]
    turns = {entry.summary.turn_id: (entry.summary, b"") for entry in entries(timed)}
    replaying, picks = OfflineSampler(turns, Settings(**settings)), []
    for [sampled] in replaying.windows(1):
        picks.append(sampled.picks)
        said = {pick.summary.turn_id: fails(pick.summary) for pick in sampled.picks}
        by_evaluator = {t: v if isinstance(v, dict) else {"a": v} for t, v in said.items() if v is not None}
        replaying.learn(sampled, {turn_id: scored(**failed) for turn_id, failed in by_evaluator.items()})
    return picks


def is_broken(summary):
    return BROKEN in topics_in([summary.user_text])


def broken_in(picks):
    return [pick for pick in picks if is_broken(pick.summary) and pick.decision.reason == Reason.SUSPECT]


@pytest.fixture(scope="module")
def windows():
    rng = random.Random(0)
    return [answered(200, rng) for _ in range(6)]


@pytest.fixture(scope="module")
def blind(windows):
    return replay(windows, lambda _: None)


@pytest.fixture(scope="module")
def taught(windows):
    return replay(windows, is_broken)


def test_a_failure_is_followed_up_and_then_gets_a_trickle(taught):
    followed = [len(broken_in(picks)) for picks in taught]
    assert followed[1] >= 4
    assert all(1 <= later <= 2 for later in followed[3:])


def test_a_suspect_says_why_and_names_the_failure_that_it_is_like(taught):
    decision = broken_in(taught[1])[0].decision
    assert decision.kind == "diverse"
    assert "its answer is worded like answers that failed" in explanation(decision)
    assert decision.suspicion.like in {pick.summary.turn_id for pick in taught[0] if is_broken(pick.summary)}


def test_verdicts_leave_the_baseline_as_it_was_and_most_topics_reached(blind, taught):
    def baseline(run):
        return [[pick.summary.turn_id for pick in picks if pick.chosen == "baseline"] for picks in run]

    def topics(run):
        return sum(len(topics_in(pick.summary.user_text for pick in picks)) for picks in run)

    assert baseline(taught) == baseline(blind)
    assert all(len(drawn) == 5 for drawn in baseline(taught))
    assert topics(taught) >= 0.9 * topics(blind)


def test_a_mended_failure_is_judged_again_though_its_answers_look_sound(windows):
    def wrong(one):
        return one | {"answer": "No such tenancy."} if BROKEN in topics_in([one["user_text"]]) else one

    changed = [[*map(wrong, window)] for window in windows[:3]] + windows[3:5]
    run = replay(changed, lambda summary: summary.answer == "No such tenancy.")
    assert all(broken_in(picks) for picks in run[3:])


def test_a_sound_agent_gets_spot_checks_of_common_requests_once_it_has_verdicts(windows, blind):
    def checks(picks):
        return [pick for pick in picks if "stale" in pick.decision.suspicion.causes]

    first, *later = map(checks, replay(windows, lambda _: False))
    assert not first
    assert not any(map(checks, blind))
    assert all(1 <= len(checked) <= 4 for checked in later)
    assert "judged lately" in explanation(later[0][0].decision)
    assert all(len(topics_in(pick.summary.user_text for pick in checked)) > 1 for checked in later)


def test_an_evaluator_that_fails_everything_hides_no_other(windows):
    run = replay(windows[:2], lambda summary: {"harsh": True, "fair": is_broken(summary)})
    assert len(broken_in(run[1])) >= 4


@pytest.mark.parametrize(("share", "most"), [(0, 0), (0.1, 2), (1, 20)])
def test_suspects_keep_to_their_share_and_the_budget_is_filled(share, most):
    traffic = [one | {"tool_error": n % 4 == 0} for n, one in enumerate(answered(150, random.Random(0)))]
    [picks] = replay([traffic], lambda _: None, suspect_share=share)
    assert (len(picks), sum(pick.decision.reason == Reason.SUSPECT for pick in picks)) == (25, most)


@pytest.mark.parametrize(
    ("odd", "cause"),
    [
        ({"answer": "Your puppy or kitten needs our permission."}, "odd_answer"),
        ({"loops": 3}, "loops"),
        ({"cut_off": True}, "cut_off"),
        ({"repeated": 0.9}, "repeated"),
    ],
)
def test_before_any_verdict_an_odd_answer_or_a_warning_is_suspected(odd, cause):
    traffic = answered(120, random.Random(0))
    traffic.append(
        {"user_text": "is the boiler or the radiator cold", "answer": "Boiler cold, radiator warm."} | odd
    )
    [picks] = replay([traffic], lambda _: None, baseline_share=0)
    causes = {int.from_bytes(pick.summary.turn_id): pick.decision.suspicion.causes for pick in picks}
    assert cause in causes[len(traffic)]


def test_where_every_answer_is_the_same_nothing_is_suspected():
    traffic = [{"user_text": text, "answer": "Noted."} for text in requests(150, random.Random(0))]
    assert Reason.SUSPECT not in {pick.reason for pick in Selected(traffic, 25).picks}


def test_a_mildly_odd_request_is_not_suspected_again_for_each_order_number():
    shown = [v for v in visits(600, 1, random.Random(0)) if v.answer and v.agent == "bookshop"]
    picks = Selected([{"user_text": v.text, "answer": v.answer} for v in shown], 25)
    assert sum(text.startswith("Can you track order") for text in picks.texts) <= 2


def test_a_full_pool_lets_in_a_likely_failure_whose_request_is_ordinary():
    rng, numbers = random.Random(0), count()
    first, flood = answered(20, rng), answered(3000, rng, ["rent"])
    for one in first[:3] + flood[-3:]:
        one |= {"answer": "Upstream timeout.", "user_text": f"{one['user_text']} {next(numbers)}"}
    _, picks = replay([first, flood], lambda summary: "timeout" in summary.answer)
    assert sum("timeout" in pick.summary.answer for pick in picks) >= 2


def test_records_from_before_suspects_can_be_chosen_among_and_learned_from():
    [shortlist] = Selected(answered(40, random.Random(0)), 10, share=0.2).shortlists
    for turn in [*shortlist.candidates, *shortlist.learned.reference]:
        for field in Candidate.DESCRIPTOR.fields[9:]:
            turn.ClearField(field.name)
    labelled = [Labelled(turn, place % 2) for place, turn in enumerate(shortlist.candidates[:6])]
    assert (
        len(choose([shortlist], b"", Quota(2, 8), seed=0, suspect_share=0.4, labelled=labelled).picked) == 10
    )


@pytest.mark.parametrize(
    ("key", "parts"),
    [
        ("bot", ("bot", "")),
        ("bot:2 [env=prod]", ("bot [env=prod]", "2")),
        ("bot [service.version=1.4]", ("bot", "1.4")),
    ],
)
def test_an_agents_versions_are_one_family(key, parts):
    assert split_version(key) == parts


def test_the_pass_rates_interval_holds_the_truth_while_suspects_chase_the_failures():
    held, errors, suspects = [], [], []
    for seed in range(30):
        rng = random.Random(seed)
        windows = [answered(40, rng, ["rent", BROKEN, "keys"]) for _ in range(3)]
        truth = fmean(BROKEN not in topics_in([one["user_text"]]) for window in windows for one in window)
        picks = [
            pick
            for picks in replay(windows, is_broken, budget=12, baseline_share=0.5, seed=seed)
            for pick in picks
        ]
        drawn = [not is_broken(pick.summary) for pick in picks if pick.chosen == "baseline"]
        found = Observed(fmean(drawn), len(drawn)).estimate()
        held.append(found.low <= truth <= found.high)
        errors.append(found.rate - truth)
        suspects += [is_broken(pick.summary) for pick in picks if pick.decision.reason == Reason.SUSPECT]
    assert fmean(suspects) > 0.5
    assert fmean(held) >= 0.95
    assert abs(fmean(errors)) < 0.04
