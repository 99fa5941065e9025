"""The Application Insights settings, checked, and its fixed names. No Azure library is loaded here."""

import re
from dataclasses import dataclass, field

from pydantic import TypeAdapter, ValidationError

from otel_eval_forwarder.errors import UsageError
from otel_eval_forwarder.settings import PREFIX, Settings
from otel_eval_forwarder.settings.types import AzureUrl

CONNECTION_STRING = "APPLICATIONINSIGHTS_CONNECTION_STRING"
RESOURCE_ID = "APPINSIGHTS_RESOURCE_ID"

# Unless these are set before it is built, the exporter reports to Microsoft, asks the cloud's
# metadata address about the machine, and lets a remote service change its settings.
OFF_SWITCHES = (
    "APPLICATIONINSIGHTS_STATSBEAT_DISABLED_ALL",
    "APPLICATIONINSIGHTS_CONTROLPLANE_DISABLED",
    "APPLICATIONINSIGHTS_SDKSTATS_DISABLED",
    "APPLICATIONINSIGHTS_OPENTELEMETRY_RESOURCE_METRIC_DISABLED",
)
# The seven attributes that have the larger limit, and the column of AppGenAIContent that holds each.
CONTENT_COLUMNS = {
    "gen_ai.input.messages": "InputMessages",
    "gen_ai.output.messages": "OutputMessages",
    "gen_ai.system_instructions": "SystemInstructions",
    "gen_ai.tool.definitions": "ToolDefinitions",
    "gen_ai.tool.call.arguments": "ToolCallArguments",
    "gen_ai.tool.call.result": "ToolCallResult",
    "gen_ai.evaluation.explanation": "EvaluationExplanation",
}
DELIVERED = "eval_forwarder.delivered"
"""Marks each agent span that the sidecar sent, to tell it from the application's own copy."""

_KEY = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
# The ID may stand anywhere in the text, so that the resource's address in the portal works too.
_RESOURCE = re.compile(
    r"(?:^|/)(subscriptions/[\w-]+/resourceGroups/[\w.()-]+/providers/microsoft\.insights/components/[^/?#]+)",
    re.IGNORECASE,
)
_PUBLIC_AUDIENCE = "https://monitor.azure.com/"


@dataclass(frozen=True)
class Connection:
    text: str = field(repr=False)
    """The connection string, in the one form that the exporter's parser takes."""
    scope: str


def check_settings(settings: Settings) -> None:
    if settings.deliver != "off":
        connection(settings)
    if settings.deliver == "all" and settings.deliver_only_repairs:
        raise UsageError(f"{PREFIX}DELIVER_ONLY_REPAIRS goes with {PREFIX}DELIVER=chosen, not with all.")
    if settings.appinsights_resource_id:
        resource_id(settings)


def setup_warnings(settings: Settings) -> list[str]:
    """What to say at start-up about a set-up that works, but may buy empty runs."""
    if not settings.judge_kind.reads_insights:
        unused = f"{PREFIX}DELIVER=chosen delivers nothing, since only {PREFIX}JUDGE=traces needs it."
        return [unused] if settings.deliver == "chosen" else []
    if settings.deliver != "off" or settings.appinsights_resource_id:
        return []
    return [
        "Neither delivery nor confirmation is set, so a run may name traces that Application Insights "
        f"never got. Set {PREFIX}DELIVER=chosen with {CONNECTION_STRING}, or set {RESOURCE_ID}."
    ]


def connection(settings: Settings) -> Connection:
    if not settings.appinsights_connection_string:
        raise UsageError(f"Delivery ({PREFIX}DELIVER={settings.deliver}) needs {CONNECTION_STRING}.")
    parts = (
        part.partition("=") for part in settings.appinsights_connection_string.get_secret_value().split(";")
    )
    fields = {name.strip().lower(): value.strip() for name, _, value in parts if value.strip()}
    key = fields.get("instrumentationkey", "").lower()
    if not _KEY.fullmatch(key):
        raise UsageError(
            f"{CONNECTION_STRING} lacks InstrumentationKey=UUID. Copy the whole connection string from "
            "the resource's Overview page."
        )
    endpoint = fields.get("ingestionendpoint", "")
    if not endpoint and (suffix := fields.get("endpointsuffix")):
        endpoint = "https://" + ".".join(filter(None, (fields.get("location"), "dc", suffix)))
    if not endpoint:
        # The exporter would fall back on a global endpoint, which newer regions refuse.
        raise UsageError(
            f"{CONNECTION_STRING} lacks its IngestionEndpoint. A shell ends the value at the first `;` "
            "unless it is quoted."
        )
    try:
        endpoint = TypeAdapter(AzureUrl).validate_python(endpoint)
    except ValidationError:
        raise UsageError(
            f"{CONNECTION_STRING} needs an https:// IngestionEndpoint; http:// is allowed on loopback only."
        ) from None
    scope = f"{fields.get('aadaudience', _PUBLIC_AUDIENCE)}/.default"
    return Connection(f"InstrumentationKey={key};IngestionEndpoint={endpoint}", scope)


def resource_id(settings: Settings) -> str:
    found = _RESOURCE.search(settings.appinsights_resource_id or "")
    if not found:
        raise UsageError(
            f"{RESOURCE_ID} must be set to /subscriptions/ID/resourceGroups/GROUP/providers/"
            "microsoft.insights/components/NAME. It is on the resource's Properties page."
        )
    return f"/{found[1]}"
