"""Tool calls that a model writes as text, as in ReAct, and the results that return under the role `user`."""

import re
from collections.abc import Iterator
from typing import Any

from otel_eval_forwarder.turns.messages import Message, Other, Part, Text, ToolCall, ToolResult, calls_in
from otel_eval_forwarder.turns.values import as_text, first_of, leniently

CODE_TOOL = "code_execution"

_SIGN = re.compile(r"Action|Thought|Final Answer|<tool_call>|\"action_input\"")
_LABEL = re.compile(
    r"^[ \t]*(?:\*\*)?(Thought|Action Input|Action|Code|Observation|Final Answer|Answer)"
    r"(?: \d+)?(?:\*\*)?:(?:\*\*)?",
    re.MULTILINE,
)
_ENDS = ("Final Answer", "Answer")
_FENCE = re.compile(r"(?:```\w*|<code>)\s*(.*?)(?:```|</code>|\Z)", re.DOTALL)
_TAGGED = re.compile(r"<tool_call>(.*?)(?:</tool_call>|\Z)", re.DOTALL)
_INLINE_CALL = re.compile(r"([\w.-]+)(?:\[(.*)\]|\((.*)\)|: +(.+))", re.DOTALL)  # As in `Search[Keswick]`.
_RESULT = re.compile(
    r"(?:(?:Observation|Beobachtung|Observaci[oó]n|Observação|Osservazione|観察|观察)(?: \d+)?"
    r"|(?:Tool|Function|Code|Command|Execution) (?:result|output|response|logs)\b[^\n:]{0,40}) ?[:\uff1a]\s*"
    r"|<(?:tool_response|tool_result|tool_output|function_results?|observation)>\s*"
    r"|(?=exitcode: -?\d|Call id: )",
    re.IGNORECASE,
)
# These words are too common to mark a result, except after a message that ends with code.
_RESULT_OF_CODE = re.compile(
    r"(?:Output|Results?|stdout|Ausgabe|Ergebnis|Sortie|Résultat|Salida|Saída|Resultado|Risultato|Результат"
    r"|(?:実行)?結果|出力|(?:执行)?结果|输出) ?[:\uff1a]",
    re.IGNORECASE,
)
_CLOSING_TAG = re.compile(r"</\w+>\Z")
_LONGEST_NAME = 80


def with_text_calls(messages: list[Message], *, results: bool) -> list[Message]:
    """The messages, with calls and results as parts of their own, and thoughts apart from the answer.

    `results` is false for a model's output, where an observation can only be made up.
    """
    read: list[Message] = []
    is_waiting = False
    for message in messages:
        text, role = message.text, message.role
        if role == "assistant" and _SIGN.search(text) and not calls_in([message]):
            steps = _messages(_parts(text), message.finish_reason, results=results)
            read += steps or [message]
            is_waiting = bool(steps) and bool(calls_in(steps[-1:]))
            continue
        if role == "user" and read and read[-1].role == "assistant":
            label = _RESULT.match(text)
            if is_waiting:
                output = _CLOSING_TAG.sub("", text[label.end() :]).strip() if label else text
                message = Message.of("tool", [ToolResult("", output)])
            elif (label or _follows_code(text, read[-1])) and not text.endswith(("?", "\uff1f")):
                # The call has no form that is known.
                message = Message("passage", message.parts, text)
        read.append(message)
        is_waiting = False
    return read


def _follows_code(text: str, before: Message) -> bool:
    return before.text.endswith(("```", "</code>")) and _RESULT_OF_CODE.match(text) is not None


def _messages(parts: list[Part], finish_reason: str, *, results: bool) -> list[Message]:
    if not results and parts and type(parts[-1]) is Text:
        parts = [part for part in parts if not isinstance(part, ToolCall | ToolResult)]
    messages: list[Message] = []
    step: list[Part] = []
    for part in parts:
        if type(part) is not ToolResult:
            step.append(part)
        elif results and step:
            messages += [Message.of("assistant", step), Message.of("tool", [part])]
            step = []
    reason = finish_reason if finish_reason != "stop" or (step and type(step[-1]) is Text) else "tool_call"
    return [*messages, Message.of("assistant", step, reason)] if step else messages


def _parts(text: str) -> list[Part]:
    """The steps in a text, or none if it only happens to have one of the words."""
    if calls := [call for body in _TAGGED.findall(text) if (call := _json_step(body))]:
        return [*_thought(text.partition("<tool_call>")[0]), *calls]
    opening, *rest = _LABEL.split(text)
    sections = [(label, body.strip()) for label, body in zip(rest[::2], rest[1::2], strict=True)]
    if not sections:
        return (
            [step]
            if '"action_input"' in text and text.startswith(("{", "```")) and (step := _json_step(text))
            else []
        )
    thinks = not opening.strip() and sections[0][0] in ("Thought", "Final Answer")
    parts = [*_thought(opening), *_steps(sections, thinks=thinks)]
    has_call = any(type(part) is ToolCall for part in parts)
    return parts if has_call or (thinks and parts and type(parts[-1]) is Text) else []


def _steps(sections: list[tuple[str, str]], *, thinks: bool) -> Iterator[Part]:
    """Without `thinks`, a text may be a list of actions for the user, so a call needs its `Action Input`."""
    for place, (label, body) in enumerate(sections):
        following = sections[place + 1] if place + 1 < len(sections) else ("", "")
        if label in _ENDS:
            yield Text("\n".join([body, *(f"{later}: {more}" for later, more in sections[place + 1 :])]))
            return
        if label == "Observation":
            yield ToolResult("", body)
        elif label == "Action" and following[0] == "Action Input" and 0 < len(body) <= _LONGEST_NAME:
            yield ToolCall("", body.strip("`*[]\"' "), _value(following[1]))
        elif label == "Action" and (step := _json_step(body) or (thinks and _inline_step(body))):
            yield step
        elif thinks and label != "Action Input" and (code := _FENCE.search(body)):
            yield from _thought(body[: code.start()])
            yield ToolCall("", CODE_TOOL, {"code": code[1].strip()})
        elif label == "Thought":
            yield from _thought(body)


def _thought(text: str) -> list[Part]:
    return [Other({"type": "reasoning", "content": text.strip()})] if text.strip() else []


def _value(text: str) -> Any:
    return leniently(code[1].strip() if (code := _FENCE.match(text)) else text)


def _json_step(text: str) -> Part | None:
    fields = _value(text.strip())
    if not isinstance(fields, dict) or not isinstance(
        name := first_of(fields, "action", "name", "tool"), str
    ):
        return None
    return _step(name, first_of(fields, "action_input", "arguments", "args", "parameters", "tool_input"))


def _inline_step(text: str) -> Part | None:
    call = _INLINE_CALL.fullmatch(text.removesuffix("PAUSE").strip())
    return _step(call[1], call[2] or call[3] or call[4]) if call else None


def _step(name: str, arguments: Any) -> Part:
    is_answer = name.lower().replace("_", " ") in ("final answer", "finish")
    return Text(as_text(arguments)) if is_answer else ToolCall("", name, arguments)
