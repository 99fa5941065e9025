"""A ledger for the browser: version 2 of `bank` fails one kind of request, and some turns are awkward."""

import json

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.trace.v1.trace_pb2 import Status

from otel_eval_forwarder.ledger.findings import (
    FindingRecord,
    Member,
    save_assessment,
    save_finding,
    save_standing,
)
from otel_eval_forwarder.model.criteria import Level
from otel_eval_forwarder.records.v1.sampling_pb2 import Suspicion
from tests.results.history import HOUR, NOON, NOW, SPAN_ID, Chosen, add_round, export_request

PRICES = {"input_price": 2.5, "output_price": 10, "daily_cost_limit": 5}
ARABIC = "مرحبا، الطقس مشمس في Cairo اليوم!"
PATH = r"C:\Users\u123456"
JAPANESE = "吾輩はcatである、名前は12まだ無い。" * 15_000
LABEL = "exchange rate"
EVALUATOR = "intent_resolution"
SUSPECT = {"reason": "suspect", "stands_for": 2, "suspicion": Suspicion(score=0.9, causes=["answer_words"])}


def text(role, content):
    return {"role": role, "parts": [{"type": "text", "content": content}]}


def recorded(pick, inputs, outputs, *, error="", failed_tool=""):
    """Gives the pick a bundle with these messages."""
    request = ExportTraceServiceRequest.FromString(export_request(pick.trace_id, "bank", "", ""))
    spans = request.resource_spans[0].scope_spans[0].spans
    agent = spans[0]
    for side, messages in (("input", inputs), ("output", outputs)):
        agent.attributes.add(key=f"gen_ai.{side}.messages").value.string_value = json.dumps(messages)
    if error:
        agent.status.CopyFrom(Status(code=Status.STATUS_CODE_ERROR, message=error))
    if failed_tool:
        tool = spans.add(
            name="execute_tool", trace_id=agent.trace_id, span_id=b"toolspan", parent_span_id=SPAN_ID
        )
        tool.start_time_unix_nano = tool.end_time_unix_nano = agent.end_time_unix_nano - 1
        tool.status.CopyFrom(Status(code=Status.STATUS_CODE_ERROR, message="No seats are left"))
        for key, value in (("operation", "execute_tool"), ("tool", failed_tool)):
            tool.attributes.add(key=f"gen_ai.{key}.name").value.string_value = value
    pick.bundle = request.SerializeToString()
    return pick


def _long():
    pick = Chosen({EVALUATOR: "fail"}, text="Here is my statement. " * 400 + "Why was I charged twice?")
    history = [text(*one) for n in range(29) for one in (("user", f"Question {n}."), ("assistant", "Yes."))]
    return recorded(pick, [*history, text("user", pick.text)], [text("assistant", pick.answer)])


def _tools():
    pick = Chosen(
        {EVALUATOR: "pass", "tool_call_accuracy": "fail"},
        "diverse",
        text="Compare Tokyo with Cairo, and book a flight",
        reason="1. It looked up both cities.\n2. It hid that the booking failed.",
    )
    found = {"Cairo": f"Today:\n{ARABIC}", "Tokyo": "吾輩は猫である"}
    calls = [
        {"type": "tool_call", "id": c, "name": "look_up", "arguments": {"city": c}} for c in reversed(found)
    ]
    results = [
        {"type": "tool_call_response", "id": c, "response": json.dumps({"note": found[c]})} for c in found
    ]
    outputs = [{"role": "assistant", "parts": calls}, {"role": "tool", "parts": results}]
    outputs.append(text("assistant", f"The flight is booked. They say:\n{ARABIC}"))
    return recorded(pick, [text("user", pick.text)], outputs, failed_tool="book_flight")


def _awkward():
    pick = Chosen({EVALUATOR: "pass"}, "diverse", text="Open this")
    picture = {"type": "blob", "modality": "image", "mime_type": "image/png", "content": "AAAA"}
    returned = {"open": {"isError": True, "path": PATH}, "read": JAPANESE}
    calls = [{"type": "tool_call", "id": name, "name": name} for name in returned]
    results = [
        {"type": "tool_call_response", "id": name, "response": each} for name, each in returned.items()
    ]
    request = {"role": "user", "parts": [*text("user", pick.text)["parts"], picture]}
    outputs = [{"role": "assistant", "parts": calls}, {"role": "tool", "parts": results}]
    return recorded(pick, [request], [*outputs, text("assistant", "Done.")])


def _crashed():
    pick = Chosen(text="Close my account", state="expired", note="It waited too long.")
    return recorded(pick, [text("user", pick.text)], [], error="The model is overloaded")


def _exchanges(verdict, **more):
    asked = [f"What is the exchange rate for {money}?" for money in ("yen", "euros", "pounds", "francs")]
    return [Chosen({EVALUATOR: verdict}, "diverse", text=one, **more) for one in asked * 3]


LONG, TOOLS, AWKWARD, CRASHED = _long(), _tools(), _awkward(), _crashed()
SOUND = _exchanges("pass", answer="Here is today's rate.")
BROKEN = _exchanges("fail", answer="I can't help with that.", reason="It gives no rate.", decision=SUSPECT)
PAGES = (
    "/",
    "/findings",
    "/finding?id=f1",
    "/agent?agent=bank",
    "/compare?agent=bank",
    "/window?agent=bank:2&start=2026-03-01T11:00&end=2026-03-01T12:00",
    "/budget",
    "/queue",
    "/queue?agent=bank",
    f"/trace?id={TOOLS.trace_id}",
)


def add_finding(ledger, agent, failed, members=None, **changes):
    members = members or [_member(pick, "", NOON, quoted=0) for pick in failed]
    facts = {"id": "f1", "evaluator": "coherence", "label": LABEL, "level": Level.TURN} | changes
    sizes = {"failed": len(failed), "judged": len(failed), "traffic_share": 0.03, "hurt_per_day": 72}
    times = {"first_seen": NOON - 3 * HOUR, "last_seen": NOON}
    found = FindingRecord(agent=agent, members=members, others_failure_rate=0.02, **facts, **sizes, **times)
    with ledger.write() as db:
        save_finding(db, found, NOW)


def _member(pick, version, at, **more):
    return Member(turn_id=pick.trace_id, trace_id=pick.trace_id, version=version, at=at, **more)


def tell(ledger):
    members = []
    for hour in range(6):
        start, broken = NOON - (6 - hour) * HOUR, hour >= 3
        version, theme = ("2", BROKEN) if broken else ("1", SOUND)
        theme = theme[hour % 3 * 4 :][:4]
        baseline = [Chosen({EVALUATOR: "pass", "tool_call_accuracy": "pass"}) for _ in range(4)]
        chosen = [*theme, *baseline, *([LONG, TOOLS, AWKWARD, CRASHED] if hour == 5 else [])]
        add_round(ledger, chosen, agent=f"bank:{version}", start=start, refused={"truncated": 4})
        quoted = 0 if broken else None
        members += [_member(p, version, start, failed=broken, counted=broken, quoted=quoted) for p in theme]
    add_finding(ledger, "bank", BROKEN, members, evaluator=EVALUATOR, version="2")
    with ledger.write() as db:
        save_assessment(db, "bank", "basis", NOW)
        save_standing(db, "bank", "2", undecided=False)
