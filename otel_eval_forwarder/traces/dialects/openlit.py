"""OpenLIT's spans for LangGraph and LangChain. Its others follow the conventions."""

import re

from msgspec.structs import replace

from otel_eval_forwarder.traces.dialects.span import Span, ToolRun
from otel_eval_forwarder.traces.kinds import AGENT, WORKFLOW, GenAiKind
from otel_eval_forwarder.traces.values import as_text, from_repr

_TOOL_MESSAGE = re.compile(r"content=(.*?) name='[^']*' (id='[^']*' )?tool_call_id=", re.DOTALL)


class OpenLitGraphSpan(Span):
    """Each node has an `invoke_agent` span, but the agent is the graph."""

    SCOPE = "openlit.instrumentation.langgraph"

    def classify(self) -> GenAiKind:
        return AGENT if (kind := super().classify()) is WORKFLOW else kind

    def agent_name(self) -> str:
        name = self.text("gen_ai.workflow.name")
        return self.text("service.name") if name == "LangGraph" else name or super().agent_name()


class OpenLitChainSpan(Span):
    """A tool's result is a whole ToolMessage, as Python prints it."""

    SCOPE = "openlit.instrumentation.langchain"

    def tool_run(self) -> ToolRun:
        run = super().tool_run()
        message = _TOOL_MESSAGE.match(as_text(run.result))
        return replace(run, result=from_repr(message[1])) if message else run
