import pytest

from otel_eval_forwarder.ledger import tables
from otel_eval_forwarder.ledger.redaction_key import redaction_for
from otel_eval_forwarder.ledger.retention import prune
from otel_eval_forwarder.ledger.reviews import record_review
from otel_eval_forwarder.ledger.states import Verdict
from otel_eval_forwarder.ledger.tables import erasures, examples, reference_samples
from otel_eval_forwarder.otlp.bundles import Rejections
from otel_eval_forwarder.otlp.signals import Signal
from otel_eval_forwarder.records.v1.sampling_pb2 import ReferenceSample
from tests.results.history import add_score
from tests.support.commands import invoke
from tests.support.replica import DAY
from tests.support.sidecar import Sidecar, rows
from tests.support.traffic import agent_span, child_span, export, trace_id, traces, web_span

SECRET = "QZXJ7WVK9PYM"
SUBJECTS = {"trace": trace_id(1).hex(), "conversation": "c-1", "user": "u-1", "agent": "private"}


def private():
    return traces([1], "private", text=SECRET, attributes={"gen_ai.conversation.id": "c-1", "user.id": "u-1"})


def on_disk(state):
    return any(SECRET.encode() in path.read_bytes() for path in state.iterdir())


def test_a_receipt_says_where_postgresql_may_still_hold_the_text(replica, store_settings):
    notes = " ".join(replica(**store_settings).purge("user", "u-1").notes)
    assert ("dead rows" in notes and "write-ahead log" in notes) == bool(store_settings["database_url"])


@pytest.mark.parametrize("kind", SUBJECTS)
@pytest.mark.parametrize("stage", ["open", "pooled", "picked"])
def test_no_copy_stays_on_disk_and_the_rest_is_untouched(replica, kind, stage):
    sidecar = replica(deliver="off" if stage == "picked" else "all")
    sidecar.send(private() + traces([2]))
    if stage != "open":
        sidecar.wait(10)
    if stage == "picked":
        sidecar.close_window()
    assert on_disk(sidecar.settings.state_dir)
    assert sidecar.purge(kind, SUBJECTS[kind]).erased == 1
    assert not on_disk(sidecar.settings.state_dir)

    sidecar.take(private())
    sidecar.close_window()
    sidecar.chooser.hand_over(lambda: False)
    sidecar.step()
    assert sidecar.counted.total() == 2
    assert [row.turn_id for row in sidecar.rows(tables.contents)] == [trace_id(2).hex()]
    assert not on_disk(sidecar.settings.state_dir)


def test_a_trace_whose_agent_span_is_still_to_come(replica):
    sidecar = replica()
    sidecar.send(export([child_span(1, attributes={"gen_ai.conversation.id": "c-1", "prompt": SECRET})]))
    assert sidecar.purge("conversation", "c-1").erased == 1
    assert not on_disk(sidecar.settings.state_dir)


@pytest.mark.parametrize("stage", ["open", "pooled", "picked"])
def test_late_spans_that_name_nobody_go_too_whether_they_come_before_or_after(replica, stage):
    bring_to(stage, sidecar := replica(deliver="all"), private())
    sidecar.send(export([child_span(1, attributes={"prompt": SECRET})]))
    assert sidecar.purge("user", "u-1").erased == 1
    for _ in range(2):
        assert not on_disk(sidecar.settings.state_dir)
        sidecar.send(export([web_span(1, f"/{SECRET}", span_id=b"web span")]))
        sidecar.send(export([child_span(1, 3, attributes={"prompt": SECRET})]))
        assert not sidecar.intake.open_traces + sidecar.queue.waiting.total()
        sidecar.restart()


def test_a_purge_delivers_nothing_of_the_open_trace_that_it_settles(replica, monkeypatch):
    sidecar, queued = replica(deliver="all"), []
    monkeypatch.setattr(sidecar.queue, "deliver", lambda traces, spare: queued.extend(traces))
    sidecar.send(private())
    assert (sidecar.purge("user", "u-1").erased, queued) == (1, [])


def test_a_refusal_that_quotes_the_trace_goes_too(replica):
    sidecar = replica()
    sidecar.take(private() + traces([2], "private"))
    sidecar.close_window()
    with sidecar.ledger.write() as db:
        db.execute(tables.jobs.update().values(state="failed", note_code="refused", note_detail=SECRET))
    sidecar.purge("conversation", "c-1")
    assert not on_disk(sidecar.settings.state_dir)


def test_a_fleet_s_published_candidate_is_not_picked_once_purged(replica, database_url):
    sidecar = replica(database_url=database_url)
    sidecar.take(private() + traces([2]))
    sidecar.close_window()
    assert sidecar.purge("agent", "private").erased == 1
    sidecar.wait(30)
    assert [pick.agent for pick in sidecar.picks] == ["support"]


def bring_to(stage, sidecar, sent):
    sidecar.send(sent)
    if stage != "open":
        sidecar.wait(10)
    if stage == "picked":
        sidecar.close_window()


@pytest.mark.parametrize("stage", ["open", "pooled", "picked"])
@pytest.mark.parametrize(("kind", "key"), [("conversation", "session.id"), ("user", "enduser.id")])
def test_an_id_that_only_a_child_has_and_that_is_not_the_turn_s_first(replica, stage, kind, key):
    own = {"gen_ai.conversation.id": "c-1", "user.id": "u-1"}
    spans = [child_span(1, attributes={key: "other"}), agent_span(1, text=SECRET, attributes=own)]
    bring_to(stage, sidecar := replica(hold_seconds=DAY), export(spans))
    assert sidecar.purge(kind, "other").trace_ids == [trace_id(1).hex()]
    assert not on_disk(sidecar.settings.state_dir)


def test_any_library_s_name_for_a_user_or_a_conversation_on_any_span(replica):
    names = {
        "user": ["langfuse.user.id", "traceloop.association.properties.user_id", "app.userId", "llm.user"],
        "conversation": ["langsmith.metadata.thread_id", "gcp.vertex.agent.session_id"],
        "neither": ["thread.id", "user.id.kind"],
    }
    keys = [key for some in names.values() for key in some]
    sent = export(agent_span(number, attributes={key: "7"}) for number, key in enumerate(keys))
    bring_to("picked", sidecar := replica(), sent)
    for kind in ("user", "conversation"):
        assert sidecar.purge(kind, "7").erased == len(names[kind])


@pytest.mark.parametrize("stage", ["pooled", "picked"])
def test_an_agent_that_was_counted_as_other(replica, stage):
    sidecar = replica(max_agents=1)
    sidecar.take(traces([2]))
    bring_to(stage, sidecar, private() + traces([3], "third"))
    assert sidecar.counted["(other)", "eligible"] == 2
    assert sidecar.purge("agent", "private").erased == 1
    assert not on_disk(sidecar.settings.state_dir)


def test_plain_spans_and_the_relay_s_queue(replica):
    sidecar, visit = replica(), web_span(3, f"/{SECRET}")
    visit.attributes.add(key="enduser.id").value.string_value = "u-1"
    sidecar.take(private())
    sidecar.close_window()
    sidecar.send(export([visit]))
    sidecar.queue.relay(
        Signal.TRACES, export([child_span(1, attributes={"a": SECRET}), visit, agent_span(2)])
    )
    assert sidecar.purge("user", "u-1").erased == 2
    assert not on_disk(sidecar.settings.state_dir)
    assert sidecar.queue.waiting[Signal.TRACES] == 1


def test_what_was_learned_and_the_user_s_id_go_too(replica):
    sidecar, user = replica(), "customer-7731"
    sidecar.take(traces([1], attributes={"user.id": user}) + traces([2]))
    sidecar.close_window()
    sidecar.take(traces([3], attributes={"user.id": user}) + traces([4]))
    sidecar.purge("user", user)
    sidecar.restart()
    sidecar.close_window()
    samples = [ReferenceSample.FromString(row.record) for row in sidecar.rows(reference_samples)]
    left = {trace_id(2), trace_id(4)}
    assert {turn.turn_id for sample in samples for turn in sample.turns} == left
    assert {bytes.fromhex(row.turn_id) for row in sidecar.rows(examples)} == left
    assert not any(user.encode() in path.read_bytes() for path in sidecar.settings.state_dir.iterdir())


def test_a_replica_that_was_down_erases_a_masked_user_before_it_publishes(
    replica, database_url, tmp_path, time
):
    settings, user = {"database_url": database_url, "redact": "email"}, "ada@example.org"
    first, down = (replica(state_dir=tmp_path / name, **settings) for name in ("first", "down"))
    for number, one in enumerate((first, down)):
        sent = traces([number], text=SECRET, attributes={"user.id": user}) + traces([number + 2])
        one.take(redaction_for(one.settings, one.ledger).export(Signal.TRACES, sent, Rejections()))
    assert [done.erased for done in first.purge("user", user.title()).replicas] == [1]
    assert on_disk(tmp_path / "down")
    assert user not in str(first.rows(erasures)).lower()

    time.advance(DAY)
    down.restart()
    assert not down.chooser.eraser.caught_up.is_set()
    for one in (down, first, down, first):
        one.wait(30)
    assert down.chooser.eraser.caught_up.is_set()
    assert not on_disk(tmp_path / "down")
    assert {pick.turn_id for pick in first.picks} == {trace_id(2).hex(), trace_id(3).hex()}


def test_a_new_replica_owes_nothing_to_earlier_purges(replica, database_url, tmp_path, time):
    replica(database_url=database_url).purge("agent", "private")
    time.advance(DAY)
    replica(database_url=database_url, state_dir=tmp_path / "new").take(private())
    assert on_disk(tmp_path / "new")


def test_content_can_expire_before_scores(replica, time):
    sidecar = replica(content_retention_days=2)
    bring_to("picked", sidecar, private())
    with sidecar.ledger.write() as db:
        add_score(db, trace_id(1).hex(), "e", "fail", reason=SECRET, at=time.now)
    sidecar.intake.tidy(sidecar.time.now)
    for days, kept in ((1, True), (3, False)):
        prune(sidecar.ledger, sidecar.settings, time.now + days * DAY)
        assert on_disk(sidecar.settings.state_dir) is kept
    assert [row.verdict for row in sidecar.rows(tables.scores)] == ["fail"]

    with sidecar.ledger.write() as db:  # A note that is written after the content has gone.
        record_review(db, trace_id(1).hex(), {"e": Verdict.PASS}, SECRET, None, time.now)
    prune(sidecar.ledger, sidecar.settings, time.now + 3 * DAY)
    assert not on_disk(sidecar.settings.state_dir)


@pytest.mark.parametrize("command", ["purge --user u-1", "pause", "resume", "spending"])
def test_a_state_directory_that_no_sidecar_has_used_is_refused(capfd, command):
    for _ in range(2):
        ran = invoke(capfd, *command.split(), "--json")
        assert (ran.status, ran.out) == (1, "")
        assert "STATE_DIR" in ran.err
        invoke(capfd, "results")  # It leaves an empty ledger.


def test_the_command_works_whether_or_not_the_sidecar_runs(tmp_path, capfd):
    with Sidecar(tmp_path) as sidecar:
        sidecar.send(private() + traces([2]))
        sidecar.flush()
        (first,) = rows(sidecar.run("purge", "--conversation", "c-1", "--json"))
        assert (first["erased"], first["trace_ids"]) == (1, [trace_id(1).hex()])
        assert not on_disk(sidecar.state)
    (second,) = invoke(capfd, "purge", "--trace", trace_id(2).hex().upper(), "--json").rows
    assert second["erased"] == 1
    assert invoke(capfd, "purge", "--receipts", "--json").rows == [first, second]
    assert invoke(capfd, "purge").status == 2
