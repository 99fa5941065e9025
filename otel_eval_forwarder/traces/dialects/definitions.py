"""Tool definitions, as each model API spells them."""

from collections.abc import Iterator
from typing import Any

from otel_eval_forwarder.traces.values import first_of, leniently

_SCHEMAS = ("parameters", "parameters_json_schema", "inputSchema", "input_schema")


def definitions_from(declared: Any) -> Iterator[dict[str, Any]]:
    """In the conventions' flat form."""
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
    is_wrapped = isinstance(schema, dict) and schema.keys() == {"json"}  # By Bedrock.
    return schema["json"] if is_wrapped else schema
