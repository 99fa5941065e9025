"""The shapes of LangChain and LangGraph, which show through every library that traces them."""

from typing import Any

_TYPES = {"HumanMessage": "human", "AIMessage": "ai", "SystemMessage": "system", "ToolMessage": "tool"}
INTERRUPTS = ("GraphInterrupt", "NodeInterrupt", "(Interrupt(", "[Interrupt(")
"""How the error starts with which a graph stops to wait for a person."""
CONTROL_FLOW = (*INTERRUPTS, "ParentCommand", "Command(")
"""The interrupts, and the errors with which a graph hands over to another. None is a failure."""


def message_fields(fields: dict[str, Any]) -> dict[str, Any]:
    """A message without the envelope of `dumps` or `message_to_dict`. Anything else stays as it is."""
    match fields:
        case {"lc": _, "id": [*_, str(name)], "kwargs": dict(inner)}:
            return inner | {"type": _TYPES.get(name.removesuffix("Chunk"))}
        case {"type": str(), "data": {"content": _} as inner}:
            fields = {"type": fields["type"]} | inner
    return fields | {"type": "ai"} if fields.get("type") == "AIMessageChunk" else fields


def tool_message(output: Any) -> dict[str, Any] | None:
    """The ToolMessage that a tool gave, by itself or in a Command."""
    match output:
        case {"update": {"messages": [*_, last]}}:
            output = last
    fields = message_fields(output) if isinstance(output, dict) else {}
    return fields if "tool_call_id" in fields and "content" in fields else None


def is_command(given: dict[str, Any]) -> bool:
    """Whether a graph was given a person's decision after a pause, and so no new request."""
    return "goto" in given and given.get("resume") is not None
