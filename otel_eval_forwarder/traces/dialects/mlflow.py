"""MLflow's own tracing, in which every attribute is JSON."""

from typing import Any, ClassVar

from otel_eval_forwarder.traces.dialects.function_span import FunctionSpan
from otel_eval_forwarder.traces.dialects.span import Span
from otel_eval_forwarder.traces.kinds import AGENT, MODEL, TOOL, WORKFLOW


class MlflowSpan(FunctionSpan):
    TYPE, GIVEN, RETURNED = "mlflow.spanType", "mlflow.spanInputs", "mlflow.spanOutputs"
    KINDS: ClassVar = {"agent": AGENT, "chat_model": MODEL, "llm": MODEL, "tool": TOOL}
    KINDS |= dict.fromkeys(("chain", "workflow", "unknown"), WORKFLOW)
    MARKS = (TYPE,)
    CONTENT = (
        GIVEN,
        RETURNED,
        "mlflow.chat.messages",
        "mlflow.chat.tools",
        "mlflow.chunk.",
        "invocation_params",
    )
    LIBRARY = "mlflow"
    SESSIONS = (*Span.SESSIONS, "mlflow.trace.session")
    USERS = (*Span.USERS, "mlflow.trace.user")

    def own_tools(self) -> Any:
        return self.payload("mlflow.chat.tools") or super().own_tools()
