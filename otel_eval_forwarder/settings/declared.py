"""Every setting, declared once. `docs/settings.md` is generated from this file."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from platformdirs import user_state_path
from pydantic import (
    AfterValidator,
    BaseModel,
    ByteSize,
    ConfigDict,
    Field,
    FilePath,
    Json,
    NonNegativeInt,
    SecretStr,
    field_validator,
    model_validator,
)

from otel_eval_forwarder.settings.types import AnyCase, AzureUrl, Items, ListenAddress, Pairs, Percent, Table

PREFIX = "EVAL_FORWARDER_"

# Azure's own names keep their spelling. The first is the one that messages and docs use.
AZURE_NAMES = {
    "foundry_endpoint": ("FOUNDRY_PROJECT_ENDPOINT", "AZURE_AI_PROJECT_ENDPOINT"),
    "judge_model": ("FOUNDRY_MODEL_NAME", "AZURE_AI_MODEL_DEPLOYMENT_NAME"),
    "appinsights_connection_string": ("APPLICATIONINSIGHTS_CONNECTION_STRING",),
    "appinsights_resource_id": ("APPINSIGHTS_RESOURCE_ID",),
    "agent_id": ("AGENT_ID",),
    "trace_lookback_hours": ("TRACE_LOOKBACK_HOURS",),
}


def variables(field: str) -> tuple[str, ...]:
    return AZURE_NAMES.get(field, (PREFIX + field.upper(),))


def _setting(default: Any, description: str, **bounds: Any) -> Any:
    return Field(default, description=description, **bounds)


class _Group(BaseModel):
    model_config = ConfigDict(frozen=True, validate_default=True, allow_inf_nan=False, extra="forbid")


class Listening(_Group):
    """Ports and access"""

    grpc_address: ListenAddress = _setting("127.0.0.1:4317", "Where OTLP over gRPC is received.")
    http_address: ListenAddress = _setting("127.0.0.1:4318", "Where OTLP over HTTP is received.")
    admin_address: ListenAddress = _setting("127.0.0.1:4319", "Where probes, metrics and pages are served.")
    tls_cert_file: FilePath | None = _setting(
        None, "A PEM certificate chain. Turns TLS on for both OTLP ports."
    )
    tls_key_file: FilePath | None = _setting(None, "That certificate's PEM key.")
    tls_client_ca_file: FilePath | None = _setting(
        None, "PEM authorities. Exporters must then show a certificate that one of them signed."
    )
    otlp_token: SecretStr | None = _setting(None, "A bearer token that both OTLP ports require.")
    admin_token: SecretStr | None = _setting(
        None, "A token that the admin port requires, probes aside. Without it, pages stay on loopback."
    )
    admin_hosts: Items = _setting(
        (), "Host names by which the pages may be reached, besides `localhost` and IP addresses."
    )
    page_banner: str | None = _setting(None, "A line shown at the top of every page, such as `Staging`.")

    @model_validator(mode="after")
    def _tls_is_whole(self) -> Self:
        files = (self.tls_cert_file, self.tls_key_file)
        if (any(files) or self.tls_client_ca_file) and not all(files):
            raise ValueError(f"TLS needs both {PREFIX}TLS_CERT_FILE and {PREFIX}TLS_KEY_FILE")
        return self


class Assembling(_Group):
    """Reading traces"""

    settle_seconds: float = _setting(
        10, "How long a whole trace must be quiet. Twice the 5 s at which SDKs export.", ge=0
    )
    trace_timeout_seconds: float = _setting(
        300,
        "How long a trace that lacks its agent span or root may be quiet before it is read as it is.",
        gt=0,
    )
    agent_key_attributes: Items = _setting(
        (), "Span or resource attributes to add to the agent's key, such as `deployment.environment.name`."
    )
    allow_agents: Items = _setting((), "If set, only these agents are sampled. `*` and `?` are wildcards.")
    deny_agents: Items = _setting((), "Agents that are never sampled. `*` and `?` are wildcards.")
    exclude_attributes: Pairs = _setting(
        (),
        "`NAME=PATTERN` pairs, such as `url.path=/health*`. A match anywhere in a trace excludes it.",
    )


class Spending(_Group):
    """Spending"""

    window_seconds: int = _setting(
        3600, "The length of a window. Picks are made at its end.", ge=1, le=86_400
    )
    budget: int = _setting(25, "Traces to judge for each agent and window.", ge=0, le=10_000)
    agent_budgets: Annotated[dict[str, Annotated[int, Field(ge=0, le=10_000)]], Table] = _setting(
        {}, "`AGENT=BUDGET` pairs that override the budget. A name without a version covers every version."
    )
    daily_limit: int = _setting(1000, "Traces to judge in a UTC day, over all agents. 0 sends nothing.", ge=0)
    daily_token_limit: NonNegativeInt | None = _setting(
        None, "No run is created once the judges have reported this many tokens in a UTC day."
    )
    baseline_share: Annotated[float, Percent] = _setting(
        0.2, "The share of the budget drawn at random. Only this part gives the pass rate.", ge=0, le=1
    )
    min_distance: float = _setting(
        0,
        "Above 0, junk and traces nearer than this to a pick are left out even if budget remains.",
        ge=0,
        le=1,
    )
    seed: int = _setting(0, "Keys the random draw. Every replica of a fleet needs the same.", ge=0, lt=2**63)
    dry_run: bool = _setting(False, "Record the runs that would be created, and never send them.")


class Evaluating(_Group):
    """Foundry"""

    foundry_endpoint: AzureUrl | None = _setting(
        None, "`https://ACCOUNT.services.ai.azure.com/api/projects/PROJECT`. Unset means a dry run."
    )
    judge_model: str | None = _setting(None, "The name of the model deployment that judges.")
    evaluators: Items = _setting(
        "intent_resolution,tool_call_accuracy,violence",
        "The evaluators for traces and responses.",
        min_length=1,
    )
    conversation_evaluators: Items = _setting(
        "coherence,task_completion", "The evaluators for `evaluate conversations`.", min_length=1
    )
    agent_evaluators: Annotated[dict[str, str], Table] = _setting(
        {}, "An agent's own list: `AGENT=coherence+fluency` pairs."
    )
    evaluator_thresholds: Annotated[dict[str, float], Table] = _setting(
        {}, "`EVALUATOR=THRESHOLD` pairs that override the pass mark."
    )
    custom_evaluators: Json[dict[str, dict[str, Any]]] = _setting(
        "{}", "A JSON object that gives each custom evaluator's name its mapping."
    )
    judge_parameter: Annotated[Literal["deployment_name", "model"], AnyCase] = _setting(
        "deployment_name", "How the judge is named to an evaluator. Microsoft's documents show both."
    )
    preview_data_sources: bool = _setting(False, "Use the `_preview` spelling of the trace data sources.")
    ingestion_delay_seconds: float = _setting(
        300, "How long Application Insights gets to ingest a pick before its run is created.", ge=0
    )
    poll_seconds: float = _setting(30, "How often an unfinished run is asked for its results.", gt=0)
    reconcile_seconds: float = _setting(
        600, "After an unclear failure, how long Foundry gets to list the run before it is sent again.", ge=0
    )
    run_timeout_seconds: float = _setting(21_600, "A run that has not ended by then expires.", gt=0)
    max_lookback_hours: int = _setting(
        168, "The furthest back that a run looks, which is Foundry's default. Older picks expire.", ge=2
    )
    foundry_timeout_seconds: float = _setting(
        15, "How long Foundry gets to answer a request. Above 20, a stop may take over 30 s.", gt=0
    )
    missing_retries: int = _setting(2, "Further runs for a trace that Foundry did not find.", ge=0, le=10)
    agent_id: str | None = _setting(None, "The default agent for `evaluate agent` and `backfill`.")
    trace_lookback_hours: int | None = _setting(None, "The default lookback of those commands.", ge=1)
    results_endpoint: str | None = _setting(
        None, "An OTLP/HTTP base URL that gets each score as a `gen_ai.evaluation.result` event."
    )
    results_headers: SecretStr | None = _setting(None, "`NAME=VALUE` headers for that endpoint.")


class Delivering(_Group):
    """Application Insights"""

    deliver: Annotated[Literal["off", "chosen", "all"], AnyCase] = _setting(
        "off", "Which traces the sidecar itself sends to Application Insights, repaired."
    )
    appinsights_connection_string: SecretStr | None = _setting(None, "Where they are delivered.")
    deliver_with_entra: bool = _setting(False, "Authenticate delivery with `DefaultAzureCredential`.")
    deliver_only_repairs: bool = _setting(
        False, "With `chosen`, if the application exports there too: skip picks that are scorable as sent."
    )
    deliver_queue_bytes: ByteSize = _setting(
        "512MiB", "With `all`: traces waiting for delivery. Past it, new ones are dropped and counted.", gt=0
    )
    appinsights_resource_id: str | None = _setting(
        None,
        "The resource's `/subscriptions/...` ID. Arrival is then confirmed, in place of the fixed delay.",
    )
    confirm_timeout_seconds: float = _setting(1800, "A pick that has not arrived by then is missing.", gt=0)
    logs_endpoint: AzureUrl = _setting(
        "https://api.loganalytics.io", "The query endpoint. It differs in sovereign clouds."
    )


class Relaying(_Group):
    """Relay"""

    relay_endpoint: str | None = _setting(
        None, "An `http://` or `https://` OTLP back end that gets every export unchanged."
    )
    relay_protocol: Annotated[Literal["grpc", "http/protobuf"], AnyCase] = _setting(
        "http/protobuf", "How it is reached."
    )
    relay_headers: SecretStr | None = _setting(
        None, "`NAME=VALUE` pairs, as in `OTEL_EXPORTER_OTLP_HEADERS`."
    )
    relay_ca_file: FilePath | None = _setting(None, "PEM authorities to trust for it.")
    relay_cert_file: FilePath | None = _setting(None, "A PEM client certificate to show it.")
    relay_key_file: FilePath | None = _setting(None, "That certificate's PEM key.")
    relay_queue_bytes: ByteSize = _setting(
        "512MiB", "Exports waiting for the back end. Past it, the oldest are dropped and counted.", gt=0
    )


class Storing(_Group):
    """Storage and limits"""

    state_dir: Annotated[Path, AfterValidator(Path.expanduser)] = Field(
        default_factory=lambda: user_state_path("otel-eval-forwarder"),
        description="Where state is kept. The default is the user's state directory.",
    )
    database_url: SecretStr | None = _setting(None, "`postgresql://...`: replicas then share one budget.")
    merge_grace_seconds: float = _setting(30, "How long a fleet waits for its replicas' candidates.", ge=0)
    retention_days: float = _setting(
        30,
        "How long picks, scores and decisions are kept, and a resent trace is recognised.",
        gt=0,
        le=36_500,
    )
    max_decisions: int = _setting(
        1_000_000, "The most decisions kept, at about 100 bytes each. The oldest go first.", ge=1
    )
    max_request_bytes: ByteSize = _setting(
        "64MiB", "One export, after decompression. OTLP recommends this size.", gt=0, lt=2**31
    )
    max_trace_spans: int = _setting(10_000, "Spans and log records in one trace.", ge=1)
    max_trace_bytes: ByteSize = _setting("16MiB", "The size of one trace.", gt=0)
    max_open_traces: int = _setting(200_000, "Traces not yet settled. Past it, exporters must retry.", ge=1)
    max_intake_bytes: ByteSize = _setting(
        "2GiB", "Stored spans of open traces and of candidates. Past it, exporters must retry.", gt=0
    )
    max_content_bytes: ByteSize = _setting(
        "2GiB", "Stored spans of finished picks. Past it, the oldest picks keep only their scores.", gt=0
    )
    max_agents: int = _setting(
        500,
        "Agents in a window, and so metric labels. "
        "Further ones share the key `(other)`, unless they have a budget of their own.",
        ge=1,
    )
    log_level: Annotated[Literal["debug", "info", "warning", "error"], AnyCase] = _setting(
        "info", "The least severity that is logged."
    )

    @field_validator("database_url")
    @classmethod
    def _is_postgres(cls, url: SecretStr | None) -> SecretStr | None:
        if url and not url.get_secret_value().startswith(
            ("postgresql://", "postgres://", "postgresql+psycopg://")
        ):
            raise ValueError("it takes postgresql://USER:PASSWORD@HOST/DATABASE; leave it unset for SQLite")
        return url


GROUPS = (Listening, Assembling, Spending, Evaluating, Delivering, Relaying, Storing)


class Settings(Listening, Assembling, Spending, Evaluating, Delivering, Relaying, Storing):
    @property
    def sending(self) -> bool:
        """Whether runs are really created."""
        return self.foundry_endpoint is not None and not self.dry_run

    def budget_for(self, agent: str) -> int:
        return next(
            (self.agent_budgets[n] for n in agent_names(agent) if n in self.agent_budgets), self.budget
        )


def agent_names(key: str) -> tuple[str, str, str]:
    """What a setting may call the agent `name:version [attribute=value]`, most exact first."""
    versioned = key.partition(" [")[0]
    return key, versioned, versioned.rpartition(":")[0] or versioned
