"""Tool definitions, as each model API spells them."""

from collections.abc import Iterator
from typing import Any

_SCHEMAS = ("parameters", "parameters_json_schema", "inputSchema", "input_schema")


def definitions_from(declared: Any) -> Iterator[dict[str, Any]]:
    """In the conventions' flat form."""
    match declared:
        case list(entries) | {"function_declarations": list(entries)}:
            for entry in entries:
                yield from definitions_from(entry)
        case {"function": dict(function)}:
            yield from definitions_from(function)
        case {"name": str(name)}:
            schema = next((declared[key] for key in _SCHEMAS if declared.get(key) is not None), None)
            if isinstance(schema, dict) and schema.keys() == {"json"}:  # Bedrock's wrapping.
                schema = schema["json"]
            flat = {
                "type": declared.get("type") or "function",
                "name": name,
                "description": declared.get("description"),
                "parameters": schema,
            }
            yield {key: value for key, value in flat.items() if value is not None}
        case {"type": str(kind)}:  # A hosted tool, such as web search, is known by its type.
            yield declared | {"name": kind}
