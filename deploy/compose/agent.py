"""A scripted support agent. It calls no model, and exports each turn as an instrumented agent would."""

import argparse
import itertools
import json
import random
import signal
import threading

from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import Tracer

# Weight, request, answer. As in real traffic, a few requests make up most of it.
SCRIPT = (
    (50, "Where is my order {order}?", "It ships tomorrow."),
    (25, "Please cancel order {order}.", "It is cancelled, and you will not be charged."),
    (10, "I want to return the shoes from order {order}.", "A return label is on its way."),
    (5, "Can {order} go to my office instead of my home?", "Yes. What is the office's address?"),
    (3, "My card was charged twice for {order}.", "One of the two is a hold, which ends in three days."),
    (2, "The kettle in parcel {order} sparks when I plug it in.", "Unplug it. We will replace it."),
    (2, "I need a VAT invoice in my company's name for {order}.", "It ships tomorrow."),
    (1, "Mi pedido {order} llegó sin el cargador.", "Lo sentimos. Hoy le enviamos uno."),
    (1, "The courier left {order} in the rain and the books are ruined.", "I cannot help with that."),
    (1, "Does the chocolate in {order} contain traces of peanuts?", "It may. Please check its label."),
)
TOOL = {
    "type": "function",
    "name": "find_order",
    "description": "Looks up an order by its number.",
    "parameters": {"type": "object", "properties": {"order": {"type": "integer"}}},
}


def message(role: str, **part: object) -> dict[str, object]:
    return {"role": role, "parts": [part]}


def take_turn(tracer: Tracer, rng: random.Random) -> None:
    _, request, answer = rng.choices(SCRIPT, [weight for weight, *_ in SCRIPT])[0]
    order = rng.randrange(10_000, 100_000)
    asked = [message("user", type="text", content=request.format(order=order))]
    answered = [
        message("assistant", type="tool_call", id="1", name="find_order", arguments={"order": order}),
        message("tool", type="tool_call_response", id="1", response={"found": True}),
        message("assistant", type="text", content=answer) | {"finish_reason": "stop"},
    ]
    # Foundry reads these attributes of the `invoke_agent` span, and nothing else in the trace.
    agent = {
        "gen_ai.operation.name": "invoke_agent",
        "gen_ai.agent.name": "support",
        "gen_ai.agent.id": "support:1",
        "gen_ai.input.messages": json.dumps(asked),
        "gen_ai.output.messages": json.dumps(answered),
        "gen_ai.tool.definitions": json.dumps([TOOL]),
    }
    tool = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": "find_order"}
    with tracer.start_as_current_span("invoke_agent support", attributes=agent):
        tracer.start_span("execute_tool find_order", attributes=tool).end()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="It sends to OTEL_EXPORTER_OTLP_ENDPOINT.")
    parser.add_argument("--turns", type=int, help="stop after this many (default: never)")
    parser.add_argument("--pause", type=float, default=0.5, help="seconds between turns (default: 0.5)")
    options = parser.parse_args()

    stopping = threading.Event()
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, lambda *_: stopping.set())
    provider = TracerProvider()
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
    tracer, rng = provider.get_tracer("sample-agent"), random.Random()
    for _ in itertools.count() if options.turns is None else range(options.turns):
        take_turn(tracer, rng)
        if stopping.wait(options.pause):
            break
    provider.shutdown()


if __name__ == "__main__":
    main()
