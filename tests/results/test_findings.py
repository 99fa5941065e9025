import pytest
from sqlalchemy import select

from otel_eval_forwarder.ledger.findings import erase_labels, prune_findings
from otel_eval_forwarder.ledger.tables import contents, finding_turns, findings
from otel_eval_forwarder.records.v1.shortlist_pb2 import Tally
from otel_eval_forwarder.results.findings import by_version, course
from tests.results.history import HOUR, NOON, add_round, new_id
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
    assert row["label"].startswith("exchange") or " exchange" in row["label"].split(",")[0]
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
        assert [(v.version, v.passed, v.failed) for v in by_version(db, row["id"])] == [
            ("1", 3, 0),
            ("2", 0, 12),
        ]


def test_it_keeps_its_identity_closes_when_mended_and_opens_again(shop, command):
    def states():
        return [
            (row["id"], row["state"], row["failed"]) for row in command("findings", "--all", "--json").rows
        ]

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
    assert row["label"].startswith("answers with: ")
    assert "can't help" in row["label"]


@sqlite_only
def test_a_common_word_is_no_label_and_an_example_is_not_repeated(shop, command):
    def asking(topic, word, *arguments, **more):
        turn = shop.turn(topic, *arguments, **more)
        turn.text = f"{word} {turn.text}"
        return turn

    for _ in range(4):
        sound = [asking(topic, "not") for topic in list(TOPICS) * 2]
        failing = [asking(t, "not", "fail", answer="Sorry, no.") for t in shop.rng.sample(list(TOPICS), 4)]
        shop.window(extra=[*sound, *failing, shop.turn("rates", "fail", text="why", answer="Sorry, no.")])
    (row,) = command("findings", "--json").rows
    assert row["label"].startswith("answers with: ")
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
    command("findings")

    def erase(some):
        with ledger.write() as db:
            db.execute(contents.delete().where(contents.c.turn_id.in_([one.trace_id for one in some])))
            erase_labels(db)
            return db.scalar(select(findings.c.label))

    assert erase(failing[:1]) == ""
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
