import pytest
from sqlalchemy import select

from otel_eval_forwarder.ledger.findings import erase_labels, prune_findings
from otel_eval_forwarder.ledger.tables import contents, finding_turns, findings
from otel_eval_forwarder.records.v1.shortlist_pb2 import Tally
from otel_eval_forwarder.results.findings import course
from otel_eval_forwarder.results.titles import common_reason
from tests.results.history import HOUR, NOON, Chosen, add_round, new_id
from tests.results.shop import TOPICS

sqlite_only = pytest.mark.parametrize("store_settings", ["sqlite"], indirect=True)


def test_a_broken_topic_is_named_sized_and_dated(ledger, shop, command):
    single = shop.turn("topic 3", "fail")
    shop.windows(2, agent="shop:1")
    shop.window(agent="shop:1", extra=[single])
    failing = shop.windows(3, ["rates"], "shop:2")
    (row,) = command("findings", "--json").rows
    assert (row["agent"], row["evaluator"], row["version"]) == ("shop", "coherence", "2")
    assert (row["failed"], row["judged"], row["state"]) == (12, 12, "open")
    assert set(row["trace_ids"]) == {one.trace_id for one in failing}
    assert row["label"] in {one.text for one in failing}
    assert (row["reason"], row["reason_share"], row["labels"]) == ("Wrong about rates.", 1, {})
    assert [tuple(one.values()) for one in row["versions"]] == [("1", 3, 0), ("2", 0, 12)]
    assert row["examples"][0]["answer"] in {one.answer for one in failing}
    assert row["traffic_share"] == pytest.approx(0.05, abs=0.01)
    assert row["hurt_per_day"] == pytest.approx(row["traffic_share"] * 6 * 100)  # Of the six hours seen.
    assert row["first_seen"] == "2026-02-28T15:59:59Z"
    assert row["examples"][0]["reason"] == "Wrong about rates."
    out = command("findings").out
    assert "12 of 12 like it failed coherence" in out
    assert single.trace_id in out.partition("Single failures")[2]
    assert "1 of 1 turn" in out
    exported = command("export", "--finding", row["id"]).rows
    assert {one["trace_id"] for one in exported} == set(row["trace_ids"])
    with ledger.read() as db:
        assert [(s.passed, s.failed) for s in course(db, row["id"], HOUR)] == [(1, 0)] * 3 + [(0, 4)] * 3


def test_it_keeps_its_id_and_title_closes_when_mended_and_opens_again(shop, command):
    def states():
        rows = command("findings", "--all", "--json").rows
        return [((row["id"], row["label"]), row["state"], row["failed"]) for row in rows]

    shop.windows(2, ["rates"])
    ((known, _, _),) = states()
    shop.window(["rates"], suspects=0)
    assert states() == [(known, "open", 9)]
    shop.windows(2)
    assert states() == [(known, "open", 9)]
    shop.windows(2)
    assert states() == [(known, "closed", 9)]
    assert command("findings", "--json").rows == []
    shop.window(["rates"])
    assert states() == [(known, "open", 4)]


@sqlite_only
def test_several_topics_stay_apart_and_rank_by_the_traffic_that_they_hurt(shop, command):
    shop.windows(3, ["rates", "parcels", "為替"], valid=100)
    shop.windows(3, ["parcels"], "bank", valid=1000)
    first, *others = command("findings", "--json").rows
    assert (first["agent"], [row["failed"] for row in others]) == ("bank", [12, 12, 12])
    for word in ("exchange", "parcel", "為替レート"):
        assert sum(word in row["label"] for row in others) == 1
    assert len(command("findings", "--json", "--agent", "bank").rows) == 1


@sqlite_only
def test_suspects_that_fail_whatever_they_ask_make_no_finding(shop, command):
    for _ in range(8):
        topics = shop.rng.choices(list(TOPICS), k=10)
        shop.window(
            extra=[shop.turn(topic, "fail", "diverse", decision={"reason": "suspect"}) for topic in topics]
        )
    ran = command("findings", "--json")
    assert (ran.status, ran.rows) == (0, [])
    assert "No kind of request" in ran.err


@sqlite_only
def test_one_answer_to_many_requests_is_labelled_by_the_answer(shop, command):
    for _ in range(4):
        topics = shop.rng.sample(list(TOPICS), 4)
        shop.window(extra=[shop.turn(topic, "fail", answer="Sorry, can't help.") for topic in topics])
    (row,) = command("findings", "--json").rows
    assert row["label"].startswith("The answer is: Sorry, can't help. (as in: ")


@sqlite_only
def test_a_common_word_is_no_kind_and_an_example_is_not_repeated(shop, command):
    def asking(topic, word, *arguments, **more):
        turn = shop.turn(topic, *arguments, **more)
        turn.text = f"{word} {turn.text}"
        return turn

    for _ in range(3):
        sound = [asking(topic, "not") for topic in list(TOPICS) * 2]
        failing = [asking(t, "not", "fail", answer="Sorry, no.") for t in shop.rng.sample(list(TOPICS), 4)]
        shop.window(extra=[*sound, *failing, shop.turn("rates", "fail", text="why", answer="Sorry, no.")])
    (row,) = command("findings", "--json").rows
    assert row["cause"] == "the same answer is given"
    assert len({example["user_text"] for example in row["examples"]}) == 3


@sqlite_only
def test_a_version_that_passes_beside_a_canary_does_not_close_it_until_the_rollback(shop, command):
    for _ in range(3):
        sound = [shop.turn("rates", version="1") for _ in range(5)]
        shop.window(["rates"], version="2", extra=sound)
    (row,) = command("findings", "--json").rows
    assert (row["version"], row["failed"], row["judged"]) == ("2", 12, 12)
    shop.windows(4, version="1")
    assert command("findings", "--json").rows == []


def test_a_dismissal_lasts_until_it_is_taken_back(shop, command):
    shop.windows(2, ["rates"])
    (row,) = command("findings", "--json").rows
    assert "(dismissed)" in command("findings", "--dismiss", row["id"].upper()).out
    shop.window(["rates"])
    assert command("findings", "--json").rows == []
    command("findings", "--restore", row["id"])
    assert [again["id"] for again in command("findings", "--json").rows] == [row["id"]]
    assert command("findings", "--dismiss", "nothing").status == 1


@sqlite_only
def test_people_s_verdicts_can_overturn_it(shop, command):
    failing = shop.windows(2, ["rates"])
    assert command("findings", "--json").rows
    for one in failing[1:]:
        command("review", one.trace_id, "--verdict", "pass")
    assert command("findings", "--json").rows == []


def test_a_label_goes_with_its_examples_and_is_made_again_from_the_rest(ledger, shop, command):
    failing = shop.windows(2, ["rates"])
    label = command("findings", "--json").rows[0]["label"]

    def erase(some):
        with ledger.write() as db:
            db.execute(contents.delete().where(contents.c.turn_id.in_([one.trace_id for one in some])))
            erase_labels(db)
            return db.scalar(select(findings.c.label))

    (quoted,) = (one for one in failing if one.text == label)
    assert erase([one for one in failing if one is not quoted][:1]) == label
    assert erase([quoted]) == ""
    assert "exchange" in command("findings", "--json").rows[0]["label"]
    assert erase(failing) == ""
    assert "no longer stored" in command("findings", "--json").rows[0]["label"]
    with ledger.write() as db:
        prune_findings(db, NOON)
        assert not db.execute(select(findings)).all() + db.execute(select(finding_turns)).all()


def test_unanswered_turns_are_grouped_by_their_error_and_a_pause_is_none(ledger, command):
    hints = {"TimeoutError": 8, "KeyError": 2, "OSError": 1, "": 50}
    tallies = [
        Tally(
            outcome="no_response",
            hint_code="crashed" if hint else "paused",
            hint_detail=hint,
            traces=n,
            example=bytes.fromhex(new_id()),
        )
        for hint, n in hints.items()
    ]
    add_round(ledger, valid=89, tallies=tallies)
    rows = command("findings", "--json").rows
    assert [(row["evaluator"], row["label"], row["failed"], row["traffic_share"]) for row in rows] == [
        (None, "TimeoutError", 8, 0.08),
        (None, "KeyError", 2, 0.02),
    ]
    assert rows[0]["trace_ids"] == [tallies[0].example.hex()]
    add_round(ledger, start=NOON + 25 * HOUR)
    assert command("findings", "--json").rows == []


def everything(command):
    return command("findings", "--all", "--json").rows


SORRY = "Sorry, that service is unavailable."


@sqlite_only
def test_a_fix_with_other_words_closes_it_and_compare_says_so(shop, command):
    shop.windows(3, ["rates"], "shop:1", answer=SORRY)
    (broken,) = everything(command)
    shop.windows(9, agent="shop:2")
    (row,) = everything(command)
    assert (row["id"], row["state"], row["why_closed"]) == (broken["id"], "closed", "fixed")
    assert row["traffic_share"] == pytest.approx(0.05, abs=0.015)
    assert f"It fixed the kind “{row['label']}”: 0 of 9 fail" in command("compare", "shop").out


@sqlite_only
@pytest.mark.parametrize("dismissed", [False, True])
def test_a_second_kind_that_gets_the_same_answer_is_a_finding_of_its_own(shop, command, dismissed):
    shop.windows(4, ["rates"], "shop:1", answer=SORRY)
    (old,) = everything(command)
    if dismissed:
        command("findings", "--dismiss", old["id"])
    shop.windows(2, ["rates", "parcels"], "shop:2", answer=SORRY)
    (new,) = (row for row in everything(command) if row["id"] != old["id"])
    assert ("parcel" in new["label"], new["version"], new["state"]) == (True, "2", "open")
    compared = command("compare", "shop", "--json")
    assert compared.status == 3
    assert [(one["failed"], one["judged"]) for one in compared.rows[0]["only_new"]] == [(8, 8)]
    assert "8 of 8" in compared.rows[0]["sentence"]
    assert "against 0 of 4" in compared.rows[0]["sentence"]


def routed(shop, failing):
    """Six turns on any topics go to a small model, and the others to a large one."""
    small = [
        shop.turn(topic, "fail" if place < failing else "pass", labels={"model": "small"})
        for place, topic in enumerate(shop.rng.sample(list(TOPICS), 6))
    ]
    large = [shop.turn(topic, labels={"model": "large"}) for topic in TOPICS]
    add_round(shop.ledger, small + large, start=shop.start, traffic=small + large)
    shop.start += HOUR


def test_a_weak_model_is_the_finding_and_closes_once_it_is_retired(shop, command):
    for _ in range(4):
        routed(shop, 4)
    (row,) = everything(command)
    assert (row["labels"], row["failed"], row["judged"]) == ({"model": "small"}, 16, 24)
    assert row["label"].startswith("The model is small (as in: ")
    assert row["traffic_share"] == pytest.approx(6 / 26)
    shop.window()
    assert [(one["id"], one["why_closed"]) for one in everything(command)] == [(row["id"], "gone")]


@sqlite_only
def test_many_label_values_that_fail_by_chance_make_no_finding(shop, command):
    for _ in range(8):
        verdicts = shop.rng.choices(["pass", "fail"], [3, 1], k=60)
        tenants = [{"tenant": str(shop.rng.randrange(30))} for _ in verdicts]
        topics = shop.rng.choices(list(TOPICS), k=60)
        shop.window(
            extra=[shop.turn(*one, labels=own) for *one, own in zip(topics, verdicts, tenants, strict=True)]
        )
    assert everything(command) == []


@sqlite_only
def test_overturning_or_purging_some_examples_does_not_close_it(shop, command):
    failing = shop.windows(3, ["rates"])
    (row,) = everything(command)
    for one in failing[-4:]:
        command("review", one.trace_id, "--verdict", "pass")
    assert [(one["state"], one["failed"]) for one in everything(command)] == [("open", 8)]
    for one in failing:
        command("purge", "--trace", one.trace_id)
    assert [(one["id"], one["state"], one["reason"]) for one in everything(command)] == [
        (row["id"], "open", None)
    ]
    assert "Left out 8 whose content was purged" in command("export", "--finding", row["id"]).err
    shop.windows(6)
    assert [one["why_closed"] for one in everything(command)] == ["fixed"]


def test_purging_the_agent_leaves_none_of_its_words(ledger, shop, command):
    shop.windows(2, ["rates"], "shop:1")
    command("findings")
    command("purge", "--agent", "shop")
    assert [one["state"] for one in everything(command)] == ["open"]
    with ledger.read() as db:
        assert db.execute(select(*findings.c["label", "reason", "record"])).all() == [("", "", b"")]


@sqlite_only
def test_a_dismissed_kind_stays_one_finding_when_a_second_evaluator_fails_it(shop, command):
    shop.windows(2, ["rates"])
    (row,) = everything(command)
    command("findings", "--dismiss", row["id"])
    for _ in range(3):
        both = [shop.turn("rates", {"coherence": "fail", "relevance": "fail"}) for _ in range(3)]
        sound = [shop.turn(topic, {"coherence": "pass", "relevance": "pass"}) for topic in list(TOPICS)[:17]]
        shop.window(["rates"], extra=both + sound)
    found = [(one["id"], one["state"], one["also_fails"]) for one in everything(command)]
    assert found == [(row["id"], "dismissed", ["relevance"])]


@sqlite_only
def test_new_criteria_close_it_as_such_and_it_opens_again_under_them(shop, command):
    def window(verdict, count):
        turns = [shop.turn(topic, model="new") for topic in list(TOPICS)[:17]]
        turns += [shop.turn("rates", verdict, model="new") for _ in range(count)]
        add_round(shop.ledger, turns, start=shop.start, traffic=turns)
        shop.start += HOUR

    shop.windows(2, ["rates"])
    (row,) = everything(command)
    window("pass", 0)
    assert [one["why_closed"] for one in everything(command)] == ["new_criteria"]
    window("fail", 5)
    assert [(one["id"], one["state"], one["failed"]) for one in everything(command)] == [
        (row["id"], "open", 5)
    ]


@sqlite_only
@pytest.mark.parametrize("text", ["Where is order {}?", "Where is my order?"])
def test_ten_near_copies_that_fail_beside_sixty_passes_are_a_finding(ledger, shop, command, text):
    turns = [shop.turn(topic) for topic in list(TOPICS) * 3] + [
        Chosen("fail", text=text.format(n)) for n in range(10)
    ]
    add_round(ledger, turns, traffic=turns)
    assert [(row["failed"], row["judged"]) for row in everything(command)] == [(10, 10)]


@sqlite_only
def test_a_title_and_the_examples_pass_over_a_template(ledger, shop, command):
    turns = [shop.turn(topic) for topic in list(TOPICS)[:17] * 3] + [
        shop.turn("rates", "fail") for _ in range(8)
    ]
    for number, one in enumerate(turns):
        one.text = f"{'Follow the handbook at all times. ' * 20}\nVisit: {number}\n{one.text}\nBe brief."
    add_round(ledger, turns, traffic=turns)
    out = command("findings").out
    assert (out.count("exchange") >= 4, "handbook" in out) == (True, False)


def test_the_common_reason_is_what_failures_share_and_other_reasons_lack():
    opening = "Let us think step by step about the response."
    reasons = {
        "a": f"{opening} It names no exchange rate for the yen.",
        "b": f"{opening} The tone is fine. No exchange rate is given.",
        "c": f"{opening} An exchange rate is missing.",
        "d": f"{opening} It is rude.",
    }
    found = common_reason(reasons, [f"{opening} It is fine."] * 9)
    assert ("exchange rate" in found.sentence, found.share) == (True, 0.75)


@sqlite_only
def test_with_nothing_scored_it_does_not_say_that_nothing_fails(ledger, command):
    add_round(ledger, [Chosen()])
    assert "no pick has one yet" in command("findings").err


@sqlite_only
def test_a_dismissal_is_taken_back_though_nobody_reads_the_output(shop, command, monkeypatch):
    def broken_pipe(*_, **__):
        raise BrokenPipeError

    shop.windows(2, ["rates"])
    (row,) = everything(command)
    command("findings", "--dismiss", row["id"])
    with monkeypatch.context() as patch:
        patch.setattr("typer.secho", broken_pipe)
        with pytest.raises(BrokenPipeError):
            command("findings", "--restore", row["id"])
    assert [one["state"] for one in everything(command)] == ["open"]


@sqlite_only
def test_a_title_is_erased_with_its_turn_though_that_no_longer_counts(ledger, shop, command):
    failing = shop.windows(3, ["rates"])
    (row,) = everything(command)
    (quoted,) = (one for one in failing if one.text == row["label"])
    command("review", quoted.trace_id, "--verdict", "pass")
    for _ in range(2):
        shop.window(["rates"])
        assert everything(command)[0]["label"] == quoted.text
    command("purge", "--trace", quoted.trace_id)
    with ledger.read() as db:
        assert db.scalar(select(findings.c.label)) == ""


@sqlite_only
def test_a_label_that_a_few_failures_share_by_chance_is_not_called_their_cause(ledger, shop, command):
    topics = list(TOPICS)[:16] * 4
    turns = [shop.turn(topic, labels={"tier": "free" if n % 3 else "gold"}) for n, topic in enumerate(topics)]
    turns += [shop.turn("rates", "fail", labels={"tier": "gold"}) for _ in range(5)]
    add_round(ledger, turns, traffic=turns)
    assert [(row["cause"], "gold" in row["label"]) for row in everything(command)] == [(None, False)]
