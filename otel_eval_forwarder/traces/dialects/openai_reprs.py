"""The v2 instrumentation of OpenAI's Agents SDK writes Python reprs of response items into text parts."""

import ast
import re

_CALL, _REASONING, _TEXT = "ResponseFunctionToolCall(", "ResponseReasoningItem(", "{'annotations': "
OPENINGS = (_CALL, _REASONING, _TEXT)

_ESCAPE = r"""\\(?:[\\'nrt]|x[0-9a-f]{2}|u[0-9a-f]{4}|U00(?:0[0-9a-f]|10)[0-9a-f]{4})"""
_STRING = rf"""'(?:[^'\\\0\r\n]|{_ESCAPE})*+'|"(?:[^"\\\0\r\n]|{_ESCAPE})*+\""""
_FIELD = re.compile(rf"""\b(arguments|call_id|name|text)(?:=|': )({_STRING})""")


def block(text: str) -> dict[str, str] | None:
    """The item that a repr stands for, as the Responses API spells it."""
    if text.startswith(_REASONING):
        return {"type": "reasoning"}
    fields = {
        name: ast.literal_eval(literal).encode(errors="replace").decode()
        for name, literal in _FIELD.findall(text)
    }
    if text.startswith(_CALL):
        return {"type": "function_call", **fields}
    return {"type": "output_text", **fields} if "text" in fields else None
