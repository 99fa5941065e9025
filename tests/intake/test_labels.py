"""Every turn is counted under its labels, with what is known of it at no cost."""

from otel_eval_forwarder.ledger import tables
from otel_eval_forwarder.model.labels import MAX_VALUES
from tests.support.traffic import ROOT, agent_span, child_span, export, request, span, trace_id


def turn(number, model="big", tool=None, tier="free", **options):
    usage = {"gen_ai.usage.input_tokens": "90", "gen_ai.usage.output_tokens": "10"}
    spans = [
        agent_span(number, attributes={"customer.tier": tier}, **options),
        child_span(number, attributes={"gen_ai.request.model": model, **usage}),
    ]
    if tool:
        failed = {"gen_ai.tool.name": tool, "error.type": "Timeout"}
        spans.append(
            span(number, f"execute_tool {tool}", span_id=b"toolspan", parent=ROOT, attributes=failed)
        )
    return spans


def counts(sidecar, *columns):
    found = {}
    for row in sidecar.rows(tables.label_counts):
        before = found.get((row.name, row.value), [0] * len(columns))
        found[row.name, row.value] = [
            n + round(getattr(row, c)) for n, c in zip(before, columns, strict=True)
        ]
    return found


def test_each_label_has_the_figures_of_all_its_turns_across_a_restart(replica):
    sidecar = replica(budget=2, label_attributes="customer.tier")
    made = request([*turn(1), *turn(2, "small", "search", "gold"), *turn(3, "small", answer="")])
    for key, value in {"service.version": "7", "deployment.environment.name": "prod"}.items():
        made.resource_spans[0].resource.attributes.add(key=key).value.string_value = value
    sidecar.take(made.SerializeToString())
    sidecar.restart()
    sidecar.take(export(turn(4) + turn(5, "small", text="")))
    sidecar.close_window()
    assert counts(sidecar, "turns", "valid", "unanswered", "tool_errors", "seconds", "tokens") == {
        ("", ""): [4, 3, 1, 1, 4, 400],
        ("version", "7"): [3, 2, 1, 1, 3, 300],
        ("environment", "prod"): [3, 2, 1, 1, 3, 300],
        ("model", "big"): [2, 2, 0, 0, 2, 200],
        ("model", "small"): [2, 1, 1, 1, 2, 200],
        ("tool", "search"): [1, 1, 0, 1, 1, 100],
        ("customer.tier", "free"): [3, 2, 1, 0, 3, 300],
        ("customer.tier", "gold"): [1, 1, 0, 1, 1, 100],
    }
    assert counts(sidecar, "unread")["model", "small"] == [1]
    models = {row.turn_id: row.value for row in sidecar.rows(tables.pick_labels) if row.name == "model"}
    expected = {trace_id(n).hex(): model for n, model in {1: "big", 2: "small", 4: "big"}.items()}
    assert models == {pick.turn_id: expected[pick.turn_id] for pick in sidecar.picks}


def test_a_version_in_the_agents_key_is_the_same_label(replica):
    sidecar = replica()
    sidecar.take(export([agent_span(1, attributes={"gen_ai.agent.version": "2"})]))
    sidecar.close_window()
    assert counts(sidecar, "turns") == {("", ""): [1], ("version", "2"): [1]}
    assert [(row.name, row.value) for row in sidecar.rows(tables.pick_labels)] == [("version", "2")]


def test_values_that_never_repeat_share_one_row_and_so_do_their_picks(replica):
    sidecar = replica(budget=100, label_attributes="customer.tier")
    for start in (0, 40):
        sidecar.take(export(one for n in range(start, start + 40) for one in turn(n, tier=f"tier {n}")))
        sidecar.restart()
    sidecar.close_window()
    tiers = {value: n for (name, value), (n,) in counts(sidecar, "turns").items() if name == "customer.tier"}
    assert (len(tiers), tiers["(other)"]) == (MAX_VALUES + 1, 80 - MAX_VALUES)
    assert {row.value for row in sidecar.rows(tables.pick_labels) if row.name == "customer.tier"} == set(
        tiers
    )


def test_a_turn_that_is_read_again_is_counted_once_even_after_its_window_closed(replica):
    sidecar = replica()
    for number, closing in ((1, False), (2, True)):
        inner = turn(number, "small", answer="", parent=b"workflow")
        sidecar.send(export(inner))
        sidecar.wait(sidecar.settings.trace_timeout_seconds)
        if closing:
            sidecar.close_window()
        sidecar.take(export([agent_span(number, span_id=b"workflow")]))
    sidecar.close_window()
    assert counts(sidecar, "turns", "valid", "unanswered", "tokens") == {
        ("", ""): [2, 2, 0, 200],
        ("model", "small"): [2, 2, 0, 200],
    }


def test_a_sampled_turn_counts_for_those_it_stands_for_and_a_replayed_one_for_nothing(replica):
    sidecar = replica()
    spans = [agent_span(number) for number in range(3)]
    spans[1].trace_state, spans[2].trace_state = "ot=th:c", "eval_forwarder=replay"
    sidecar.take(export(spans))
    sidecar.close_window()
    assert counts(sidecar, "turns", "weight", "unread")["", ""] == [2, 5, 0]
    weights = {pick.trace_id: pick.weight for pick in sidecar.rows(tables.picks)}
    assert weights == {trace_id(0).hex(): 1, trace_id(1).hex(): 4}
