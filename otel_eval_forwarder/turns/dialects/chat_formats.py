"""Messages and tool definitions, as the conventions, model APIs and frameworks spell them."""

import re
from collections.abc import Iterator
from itertools import groupby
from typing import Any

from otel_eval_forwarder.turns.dialects import langchain
from otel_eval_forwarder.turns.dialects.parts import parts_from, tool_call, tool_result
from otel_eval_forwarder.turns.messages import (
    BACKGROUND_START,
    COMPACTION,
    WITHHELD,
    Message,
    Part,
    Text,
    ToolCall,
    ToolResult,
)
from otel_eval_forwarder.turns.values import (
    UnreadableError,
    as_text,
    decoded,
    first_of,
    is_placeholder,
    leniently,
)

# What frameworks write to the model under the role `user`, around the user's words or in their place.
_CREW_TASK = "\nCurrent Task: "
_CREW_END = re.compile(
    r"\n\n(This is the expected criteria for your final answer|This is the context you're working with"
    r"|Begin! This is VERY important|Provide your complete response|Thought:\s*$)"
)
_CREW_CONTEXT = re.compile(r"\n\nThis is the context you're working with:(.*)", re.DOTALL)
_ADK_QUOTE = "For context:"
_FOLLOW_UPS = (
    "Analyze the tool result. If requirements are met",  # CrewAI.
    "The tool call above generated the attached media",  # Agno.
)
_RETRY = "\n\nFix the errors and try again."  # Pydantic AI.
_OPENINGS = (_CREW_TASK.lstrip(), _ADK_QUOTE, BACKGROUND_START, *_FOLLOW_UPS)


def users_own(message: Message) -> list[Message]:
    """The message without a framework's wrapping. One that is all the framework's gets the role `context`."""
    text = message.text
    if not text.startswith(_OPENINGS) and not text.endswith(_RETRY):
        return [message]
    match message.parts:
        case (Text(content), *others) if content.startswith(_CREW_TASK):
            task: Part = Text(_CREW_END.split(content.removeprefix(_CREW_TASK), maxsplit=1)[0])
            context = [
                Text(_CREW_END.split(found, maxsplit=1)[0]) for found in _CREW_CONTEXT.findall(content)
            ]
            return [*(Message.of("passage", [one]) for one in context), Message.of("user", [task, *others])]
    if text.startswith(BACKGROUND_START):
        return [Message("passage", message.parts, text)]
    quotes_agent = text.startswith(_ADK_QUOTE) and len(message.parts) > 1 and "\n[" in text
    if quotes_agent or text.startswith(_FOLLOW_UPS) or text.endswith(_RETRY):
        return [Message("context", message.parts, text)]
    return [message]


_USUAL_ROLES = frozenset({"system", "user", "assistant", "tool"})
_ROLES = {"human": "user", "developer": "system", "function": "tool"}
_ROLES |= dict.fromkeys(("ai", "model", "agent", "bot", "chatbot"), "assistant")
_ITEM_ENDS = (
    "_call",
    "_call_output",
    "_request",
    "_response",
    "reasoning",
    "_list_tools",
    "_reference",
    COMPACTION,
)
# Where a model API's request or response has its messages.
_HOLDERS = ("messages", "choices", "contents", "candidates", "input", "output")
_FINAL_RESULT = "Final result processed."  # The result with which Pydantic AI closes the turn before.


def messages_in(value: Any, role: str) -> tuple[list[Message], bool]:
    """The messages in an attribute's value, and whether it is an array of them, as the conventions ask.

    What has no role of its own gets this one.
    """
    content = decoded(value)
    if type(content) is not list:
        return _unlisted(decoded(content), role), False
    messages: list[Message] = []
    is_array = type(value) is not str or not value.startswith("[{'")
    for element in content:
        fields = element if type(element) is dict else decoded(element)
        if type(fields) is dict and (type(fields.get("role")) is str or is_message(fields)):
            messages += messages_from(fields)
        else:
            messages += said(role, fields) if type(fields) is str else _listed(fields, role)
            is_array = False
    if not messages and not is_array and any(content):
        raise UnreadableError
    return messages, is_array


def _unlisted(content: Any, role: str) -> list[Message]:
    match content:
        case None | "null":
            return []
        case str():
            return said(role, content)
        case dict() if not is_message(content) and (inner := first_of(content, *_HOLDERS)) is not None:
            return _unlisted(inner, role) if type(inner) in (list, str) else _listed(content, role)
        case list(elements):
            return [message for element in elements for message in _listed(element, role)]
    return _listed(content, role)


def _listed(element: Any, role: str) -> list[Message]:
    match element:
        case {"message": dict(fields)} | {"delta": dict(fields)} | {"content": {"parts": _} as fields}:
            # A choice, or one of Gemini's candidates.
            return messages_from(fields | {"role": fields.get("role") or role} | _reason(element))
        case {"type": "text"}:
            return messages_from({"role": role, "parts": [element]})
        case {"content": _} | {"parts": _} | {"text": str()} | {"tool_calls": list()} if not is_message(
            element
        ):
            return messages_from(element | {"role": role})
    return messages_from(element)


def _reason(choice: dict[str, Any]) -> dict[str, Any]:
    return {"finish_reason": choice["finish_reason"]} if "finish_reason" in choice else {}


def said(role: str, text: str) -> list[Message]:
    if is_placeholder(text):
        return [Message.of(role, [WITHHELD])]
    return messages_from({"role": role, "content": text}) if text.strip() else []


def is_message(value: Any) -> bool:
    return isinstance(value, dict) and _with_role(value) is not None


def messages_from(fields: Any) -> list[Message]:
    """One recorded message. It becomes several where it mixes tool results with other parts."""
    if type(fields) is not dict:
        raise UnreadableError
    if type(fields.get("role")) is not str and (fields := _with_role(fields)) is None:
        raise UnreadableError
    role = fields["role"]
    if role not in _USUAL_ROLES:
        role = role.lower().rpartition(".")[2]  # An enum may have been written as `AuthorRole.USER`.
        role = _ROLES.get(role, role)
    parts = _parts(fields, role)
    reason = as_text(fields["finish_reason"]) if "finish_reason" in fields else ""
    if len(parts) != 1:
        return _split(role, parts, reason)
    if type(only := parts[0]) is not Text:
        return [Message("tool" if type(only) is ToolResult else role, (only,), "", reason)]
    message = Message(role, (only,), only.content.strip(), reason)
    return users_own(message) if role == "user" else [message]


def _with_role(fields: dict[str, Any]) -> dict[str, Any] | None:
    """The type gives the role of a LangChain message, and of an item of OpenAI's Responses API."""
    fields = langchain.message_fields(fields)
    if type(fields.get("role")) is str:
        return fields
    kind = as_text(fields.get("type"))
    if kind in _USUAL_ROLES or kind in ("human", "ai"):
        return fields | {"role": kind}
    return {"role": "assistant", "parts": [fields]} if kind.endswith(_ITEM_ENDS) else None


def _parts(fields: dict[str, Any], role: str) -> list[Part]:
    blocks = fields.get("parts")
    if blocks is None:
        content = first_of(fields, "content", "refusal", "blocks", "contents", "text")
        content = content.get("parts", content) if type(content) is dict and role != "tool" else content
        blocks = content if type(content) is list else [] if content in (None, "") else [content]
    elif type(blocks) is not list:
        raise UnreadableError
    if role == "tool":
        return _results(fields, blocks)
    parts: list[Part] = []
    for block in blocks:
        parts += parts_from(block, role)
    if calls := fields.get("tool_calls") or fields.get("toolCalls"):
        if type(calls) is not list:
            raise UnreadableError
        known = {part.id for part in parts if type(part) is ToolCall and part.id}  # LangChain has both.
        parts += [call for call in map(tool_call, calls) if call.id not in known]
    return parts


def _results(fields: dict[str, Any], blocks: list[Any]) -> list[Part]:
    """A tool's message has results among its parts, or is itself one result."""
    parts = [part for block in blocks if type(block) is dict for part in parts_from(block, "tool")]
    if ToolResult in map(type, parts):
        return parts
    if "parts" not in fields:
        return [tool_result(fields)]
    texts = [part.content for part in parts if type(part) is Text]
    return [tool_result(fields | {"content": "\n".join(texts)})] if texts else parts


def _split(role: str, parts: list[Part], reason: str) -> list[Message]:
    """What follows a tool's result in a user's message is the tool's too, as a picture's caption is."""
    groups = [(is_result, list(some)) for is_result, some in groupby(parts, lambda p: type(p) is ToolResult)]
    messages = []
    for is_result, some in groups:
        message = Message.of("tool" if is_result else role, some, reason if some is groups[-1][1] else "")
        messages += users_own(message) if message.role == "user" else [message]
        if role == "user" and type(last := some[-1]) is ToolResult and last.response != _FINAL_RESULT:
            role = "tool"
    return messages


_SCHEMAS = ("parameters", "parameters_json_schema", "inputSchema", "input_schema")


def definitions_from(declared: Any) -> Iterator[dict[str, Any]]:
    """Tool definitions in the conventions' flat form."""
    match declared:
        case (
            list(entries) | {"function_declarations": list(entries)} | {"functionDeclarations": list(entries)}
        ):
            for entry in entries:
                # An entry may be JSON in a string, or a bare name.
                yield from definitions_from({"name": e} if isinstance(e := leniently(entry), str) else e)
        case {"function": dict(function)} | {"toolSpec": dict(function)}:
            yield from definitions_from(function)
        case {"name": str(name)}:
            flat = {
                "type": declared.get("type") or "function",
                "name": name,
                "description": declared.get("description"),
                "parameters": _schema(leniently(first_of(declared, *_SCHEMAS))),
            }
            yield {key: value for key, value in flat.items() if value is not None}
        case {"type": str(kind)}:  # A hosted tool, such as web search, is known by its type.
            yield declared | {"name": kind}


def _schema(schema: Any) -> Any:
    is_wrapped = isinstance(schema, dict) and schema.keys() == {"json"}  # Bedrock wraps a schema so.
    return schema["json"] if is_wrapped else schema
