import random
import time
from collections import Counter
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import pytest

from otel_eval_forwarder.appinsights.queries import Logs
from otel_eval_forwarder.judging.arrival import Arrivals, PickDelivery
from otel_eval_forwarder.ledger import spending
from otel_eval_forwarder.ledger.arrivals import never_delivered
from otel_eval_forwarder.ledger.database import Ledger
from otel_eval_forwarder.ledger.selections import Pick, Selection, record_selection
from otel_eval_forwarder.ledger.tables import contents
from otel_eval_forwarder.model.outcomes import Outcome
from otel_eval_forwarder.model.windows import Window
from otel_eval_forwarder.otlp.bundles import pack
from otel_eval_forwarder.records.v1.sampling_pb2 import Decision
from otel_eval_forwarder.settings import Settings
from otel_eval_forwarder.turns.summary import Summary, own_trace_id
from tests.appinsights.spans import AGENT_SPAN, INPUT, Credential, spans_of, trace, trace_id
from tests.relay.rig import delivering
from tests.support.replica import picks_in

DELAY = 300


@dataclass
class Outbox:
    ledger: Ledger
    azure: dict
    deliverer: object
    now: float
    path: Path
    stack: ExitStack

    def choose(self, *numbers, source="serve", delivered=False, dry_run=False, many_turns=False, **how):
        chosen = [
            Pick(
                Decision(turn_id=trace_id(n), kind="diverse"),
                Summary(
                    turn_id=trace_id(n),
                    trace_id=trace_id(n),
                    agent="a",
                    outcome=Outcome.ELIGIBLE,
                    started_at=self.now - 600,
                    agent_span_id=AGENT_SPAN,
                    many_turns=many_turns,
                ),
                pack(trace(n, **how).SerializeToString()),
                delivered,
            )
            for n in numbers
        ]
        with self.ledger.write() as db:
            selection = Selection("a", source, Window(0, 1), [], [], chosen)
            return record_selection(db, selection, now=self.now, dry_run=dry_run, replica="r")

    def arrivals(self, *, deliver="chosen", confirm=False, disk="a", **more):
        """One replica. Its step is a pass of each of its loops."""
        settings = Settings(deliver=deliver, state_dir=self.path / disk, **self.azure, **more)
        rig = self.stack.enter_context(delivering(settings, self.deliverer, clock=self))
        self.metrics = rig.metrics
        delivery = PickDelivery(settings, self.ledger, rig.queue, lambda: self.now)
        arrivals = Arrivals(
            settings,
            self.ledger,
            self.metrics,
            None if deliver == "off" else delivery,
            Logs(settings, Credential()) if confirm else None,
            clock=lambda: self.now,
            rng=random.Random(0),
        )

        def follow():
            rig.run()
            delivery.report()

        def step(*selections):
            arrivals.step(*selections)
            follow()
            arrivals.step(*selections)

        return SimpleNamespace(step=step, lead=arrivals.step, follow=follow, queue=rig.queue)

    def run(self, arrivals, seconds, every=5):
        for _ in range(seconds // every):
            self.now += every
            arrivals.step()

    def picks(self):
        return sorted(picks_in(self.ledger), key=lambda pick: pick.turn_id)

    def states(self):
        return [pick.state for pick in self.picks()]


@pytest.fixture
def outbox(azure, deliverer, tmp_path):
    with closing(Ledger(Settings(state_dir=tmp_path))) as ledger, ExitStack() as stack:
        yield Outbox(ledger, azure, deliverer, time.time(), tmp_path, stack)


def copies(insights):
    return Counter(int(row.trace_id, 16) for row in insights.rows() if row.is_agent)


def test_a_selection_is_delivered_repaired_and_comes_due_together(ledger, outbox, insights):
    outbox.ledger = ledger
    outbox.choose(*range(1, 61), on_child=True)
    arrivals = outbox.arrivals(confirm=True)
    arrivals.step()
    arrivals.step()
    assert {(pick.state, pick.due_at) for pick in outbox.picks()} == {("waiting", outbox.now)}
    assert copies(insights) == dict.fromkeys(range(1, 61), 1)
    assert all("Where is my order?" in row.properties[INPUT] for row in insights.rows())
    assert len(insights.queries) == 1


def test_with_delivery_off_a_pick_waits_out_the_delay(outbox, insights):
    outbox.choose(1)
    outbox.arrivals(deliver="off").step()
    assert [(pick.state, pick.due_at) for pick in outbox.picks()] == [("waiting", outbox.now + DELAY)]
    assert not insights.authorizations


def test_the_delay_counts_from_the_success_of_a_delivery_that_was_retried(outbox, insights):
    outbox.choose(1, 2, 3)
    insights.faults.ingestion, insights.faults.retry_after = [503], 100
    arrivals = outbox.arrivals()
    arrivals.step()
    outbox.run(arrivals, 95)
    assert {(pick.state, "503" in pick.note) for pick in outbox.picks()} == {("chosen", True)}
    assert len(insights.authorizations) == 1
    outbox.run(arrivals, 5)
    assert {(p.state, p.due_at, p.note) for p in outbox.picks()} == {("waiting", outbox.now + DELAY, "")}
    count = outbox.metrics.registry.get_sample_value
    assert [count("eval_forwarder_deliveries_total", {"result": r}) for r in ("retry", "delivered")] == [3, 3]


def test_an_outage_is_backed_off_from(outbox, insights):
    outbox.choose(*range(1, 11))
    insights.faults.ingestion = [503] * 1000
    outbox.run(outbox.arrivals(), 300, every=1)
    assert 5 < len(insights.authorizations) < 15


def test_bad_traces_do_not_block_the_others(outbox, insights):
    outbox.choose(1, 2, 3, 4, 5)
    refusals = {trace_id(1).hex(): (500, "always"), trace_id(2).hex(): (400, "no")}
    insights.faults.item = lambda row: refusals.get(row.trace_id)
    with outbox.ledger.write() as db:
        db.execute(contents.update().where(contents.c.turn_id == trace_id(3).hex()).values(content=b"?"))
        db.execute(contents.delete().where(contents.c.turn_id == trace_id(4).hex()))
    arrivals = outbox.arrivals()
    arrivals.step()
    assert outbox.states() == ["chosen", "failed", "failed", "expired", "waiting"]
    outbox.run(arrivals, 300)
    outbox.choose(6)
    outbox.run(arrivals, 65)
    assert outbox.states()[5] == "waiting"
    outbox.now += 2 * 86_400
    arrivals.step()
    assert outbox.states()[0] == "expired"


@pytest.mark.parametrize(("disk", "at_once"), [("a", {1: 1}), ("another", {})])
def test_a_queued_pick_is_delivered_after_a_crash_even_if_the_disk_is_gone(outbox, insights, disk, at_once):
    outbox.choose(1)
    outbox.arrivals().lead()
    restarted = outbox.arrivals(disk=disk)
    restarted.step()
    assert copies(insights) == at_once  # For all that a new disk knows, another replica is sending it.
    outbox.run(restarted, 65)
    assert (outbox.states(), copies(insights)) == (["waiting"], {1: 1})


def test_in_a_fleet_a_pick_is_left_to_the_replica_that_holds_its_trace(outbox, insights):
    outbox.ledger = SimpleNamespace(read=outbox.ledger.read, write=outbox.ledger.write, shared=True)
    leader, holder, gone = (outbox.arrivals(deliver="all", disk=name) for name in "abc")
    for number, replica in ((1, holder), (2, gone)):
        replica.queue.deliver([(trace_id(number), pack(trace(number).SerializeToString()))])
    insights.faults.item = lambda row: (503, "busy") if row.trace_id == trace_id(1).hex() else None
    outbox.choose(1, 2)
    for _ in range(40):
        outbox.run(leader, 5)
        holder.follow()
    assert (outbox.states(), copies(insights)) == (["chosen", "waiting"], {2: 1})
    insights.faults.item = lambda row: None
    for _ in range(15):
        outbox.run(leader, 5)
        holder.follow()
    assert (outbox.states(), copies(insights)) == (["waiting", "waiting"], {1: 1, 2: 1})


def test_a_pick_that_a_full_queue_dropped_is_delivered_all_the_same(outbox, insights):
    arrivals = outbox.arrivals(deliver="all", deliver_queue_bytes=1)
    arrivals.queue.deliver([(trace_id(n), pack(trace(n).SerializeToString())) for n in (1, 2)])
    outbox.choose(1)
    arrivals.step()
    assert (outbox.states(), copies(insights)) == (["waiting"], {1: 1})


def test_a_turn_among_many_is_delivered_and_confirmed_under_its_own_id(outbox, insights):
    arrivals = outbox.arrivals(deliver="all", confirm=True)
    arrivals.queue.deliver([(trace_id(1), pack(trace(1).SerializeToString()))])
    outbox.choose(1, many_turns=True)
    arrivals.step()
    own = own_trace_id(trace_id(1), AGENT_SPAN)
    assert (outbox.states(), copies(insights)) == (["waiting"], {1: 1, int.from_bytes(own): 1})
    assert own.hex() in insights.queries[-1]


@pytest.mark.parametrize("picked_first", [False, True])
def test_a_first_turn_gets_its_own_id_once_its_trace_has_gained_another(outbox, insights, picked_first):
    arrivals, second = outbox.arrivals(deliver="all"), trace(1, "And the invoice?")
    del spans_of(second)[1]
    spans_of(second)[0].span_id = b"\xbb" * 8
    arrivals.queue.deliver([(trace_id(1), pack(trace(1).SerializeToString()))])
    if picked_first:
        outbox.choose(1)
        arrivals.step()
        assert outbox.states() == ["waiting"]
    arrivals.queue.deliver([(trace_id(1), pack(second.SerializeToString()))])
    arrivals.follow()
    if not picked_first:
        outbox.choose(1, delivered=trace_id(1) in arrivals.queue.delivered([trace_id(1)]))
    outbox.run(arrivals, 10)
    assert [(pick.state, pick.many_turns) for pick in outbox.picks()] == [("waiting", True)]
    assert copies(insights) == {1: 2, int.from_bytes(own_trace_id(trace_id(1), AGENT_SPAN)): 1}


@pytest.mark.parametrize("queued_before", [False, True])
def test_a_pick_whose_agent_is_denied_at_a_restart_is_not_delivered(outbox, insights, queued_before):
    outbox.choose(1, agent="denied")
    outbox.choose(2)
    if queued_before:
        outbox.arrivals().lead()
    outbox.arrivals(deny_agents="denied").step()
    assert (outbox.states(), copies(insights)) == (["failed", "waiting"], {2: 1})
    assert "DENY_AGENTS" in outbox.picks()[0].note


def test_a_pause_holds_back_delivery_however_long_it_lasts(outbox, insights):
    outbox.choose(1)
    arrivals = outbox.arrivals()
    with outbox.ledger.write() as db:
        spending.pause(db, "The bill", outbox.now)
    outbox.run(arrivals, 3 * 86_400, every=86_400)
    assert (outbox.states(), copies(insights)) == (["chosen"], {})
    assert "The bill" in outbox.picks()[0].note
    with outbox.ledger.write() as db:
        spending.resume(db, outbox.now, discard=False)
    arrivals.step()
    assert (outbox.states(), copies(insights)) == (["waiting"], {1: 1})


def test_without_delivery_a_turn_among_many_buys_no_run(outbox):
    outbox.choose(1, many_turns=True)
    outbox.arrivals(deliver="off").step()
    assert [(pick.state, "DELIVER=chosen" in pick.note) for pick in outbox.picks()] == [("failed", True)]


def test_the_ledger_tells_which_traces_were_never_delivered(outbox):
    outbox.choose(1)
    outbox.choose(2, many_turns=True)
    outbox.arrivals().step()
    outbox.choose(3)
    ids = [trace_id(n).hex() for n in (1, 2, 3, 4)]
    with outbox.ledger.read() as db:
        assert never_delivered(db, [*ids, own_trace_id(trace_id(2), AGENT_SPAN).hex()]) == set(ids[1:])


def test_what_is_there_already_or_a_dry_run_is_never_sent(outbox, insights):
    outbox.choose(1, dry_run=True)
    outbox.choose(2, delivered=True)
    outbox.choose(3, source="backfill")
    outbox.arrivals().step()
    found = [(pick.state, round(pick.due_at - outbox.now)) for pick in outbox.picks()]
    assert found == [("dry_run", 0), ("waiting", DELAY), ("waiting", 0)]
    assert not insights.authorizations


def test_a_step_keeps_to_its_selections(outbox):
    mine, _ = outbox.choose(1), outbox.choose(2)
    arrivals = outbox.arrivals()
    arrivals.step([mine])
    assert outbox.states() == ["waiting", "chosen"]


def test_confirmation_replaces_the_delay_and_names_upstream_sampling(outbox, deliverer):
    outbox.choose(1, 2, 3)
    deliverer.deliver(trace(1))
    arrivals = outbox.arrivals(deliver="off", confirm=True, confirm_timeout_seconds=100)
    arrivals.step()
    assert outbox.states() == ["waiting", "chosen", "chosen"]
    assert outbox.picks()[0].due_at == outbox.now
    deliverer.deliver(trace(2))
    outbox.run(arrivals, 90)
    assert outbox.states() == ["waiting", "waiting", "chosen"]
    outbox.run(arrivals, 20)
    assert outbox.states() == ["waiting", "waiting", "missing"]
    assert "OTEL_TRACES_SAMPLER=always_on" in outbox.picks()[2].note


def test_the_applications_own_copy_does_not_confirm_the_repaired_one(outbox, insights, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("otel_eval_forwarder.appinsights.spans.DELIVERED", "sent.by.the.application")
        outbox.deliverer.deliver(trace(1, on_child=True))
    outbox.choose(1, on_child=True)
    insights.faults.hidden = lambda row: "eval_forwarder.repaired" in row.properties
    arrivals = outbox.arrivals(confirm=True)
    outbox.run(arrivals, 30)
    assert outbox.states() == ["delivered"]
    insights.faults.hidden = lambda row: False
    outbox.run(arrivals, 10)
    assert outbox.states() == ["waiting"]


def test_only_repairs_leaves_scorable_traces_to_the_application(outbox, insights):
    outbox.choose(1)
    outbox.choose(2, on_child=True)
    outbox.arrivals(deliver_only_repairs=True).step()
    assert (outbox.states(), copies(insights)) == (["waiting", "waiting"], {2: 1})


def test_a_query_that_fails_never_makes_a_pick_missing(outbox, insights):
    outbox.choose(1)
    insights.faults.queries = [403] * 100
    arrivals = outbox.arrivals(deliver="off", confirm=True, confirm_timeout_seconds=400)
    outbox.run(arrivals, 395)
    assert "Log Analytics Reader" in outbox.picks()[0].note
    outbox.run(arrivals, 70)
    assert outbox.states() == ["waiting"]


def test_a_partial_result_never_makes_a_pick_missing(outbox, insights):
    outbox.choose(1, 2)
    insights.faults.max_rows = 0
    outbox.run(outbox.arrivals(confirm=True, confirm_timeout_seconds=20), 50)
    assert outbox.states() == ["waiting", "waiting"]
