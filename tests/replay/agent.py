"""A real Pydantic AI agent with a tool, as a `replay --command`. Its argument is its model's base URL."""

import json
import sys

from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from pydantic_ai import Agent
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

provider = TracerProvider()
provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
trace.set_tracer_provider(provider)
Agent.instrument_all()
agent = Agent(
    OpenAIChatModel("m", provider=OpenAIProvider(base_url=sys.argv[1], api_key="none")), name="shop"
)


@agent.tool_plain
def find_order(number: int) -> str:
    """Says where an order is."""
    return f"Order {number} is in the Lisbon depot."


print(agent.run_sync(json.load(sys.stdin)["query_text"]).output)
