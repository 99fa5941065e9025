"""How a setting is declared and named."""

from typing import Any

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
)

PREFIX = "EVAL_FORWARDER_"

# Azure's own names keep their spelling. The first is the one that messages and docs use.
AZURE_NAMES = {
    "foundry_endpoint": ("FOUNDRY_PROJECT_ENDPOINT", "AZURE_AI_PROJECT_ENDPOINT"),
    "foundry_model": ("FOUNDRY_MODEL_NAME", "AZURE_AI_MODEL_DEPLOYMENT_NAME"),
    "appinsights_connection_string": ("APPLICATIONINSIGHTS_CONNECTION_STRING",),
    "appinsights_resource_id": ("APPINSIGHTS_RESOURCE_ID",),
    "agent_id": ("AGENT_ID",),
    "trace_lookback_hours": ("TRACE_LOOKBACK_HOURS",),
}


def variables(field: str) -> tuple[str, ...]:
    return AZURE_NAMES.get(field, (PREFIX + field.upper(),))


def setting(default: Any, description: str, **bounds: Any) -> Any:
    return Field(default, description=description, **bounds)


class Group(BaseModel):
    model_config = ConfigDict(frozen=True, validate_default=True, allow_inf_nan=False, extra="forbid")
