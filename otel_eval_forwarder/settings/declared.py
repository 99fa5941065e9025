"""Every setting, in groups. `docs/settings.md` is generated from them."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from platformdirs import user_state_path
from pydantic import (
    AfterValidator,
    ByteSize,
    Field,
    FilePath,
    Json,
    NonNegativeFloat,
    NonNegativeInt,
    SecretStr,
    field_validator,
    model_validator,
)

from otel_eval_forwarder.settings.types import (
    PREFIX,
    AnyCase,
    AzureUrl,
    Group,
    Items,
    ListenAddress,
    Pairs,
    Percent,
    Table,
    setting,
)


class PortSettings(Group):
    """Ports and access"""

    grpc_address: ListenAddress = setting("127.0.0.1:4317", "Where OTLP over gRPC is received.")
    http_address: ListenAddress = setting("127.0.0.1:4318", "Where OTLP over HTTP is received.")
    admin_address: ListenAddress = setting("127.0.0.1:4319", "Where probes, metrics and pages are served.")
    tls_cert_file: FilePath | None = setting(
        None, "A PEM certificate chain. Turns TLS on for both OTLP ports."
    )
    tls_key_file: FilePath | None = setting(None, "That certificate's PEM key.")
    tls_client_ca_file: FilePath | None = setting(
        None, "PEM authorities. Exporters must then show a certificate that one of them signed."
    )
    otlp_token: SecretStr | None = setting(None, "A bearer token that both OTLP ports require.")
    admin_token: SecretStr | None = setting(
        None, "A token that the admin port requires, probes aside. Without it, pages stay on loopback."
    )
    admin_hosts: Items = setting(
        (), "Host names by which the pages may be reached, besides `localhost` and IP addresses."
    )
    page_banner: str | None = setting(None, "A line shown at the top of every page, such as `Staging`.")

    @model_validator(mode="after")
    def _tls_is_whole(self) -> Self:
        files = (self.tls_cert_file, self.tls_key_file)
        if (any(files) or self.tls_client_ca_file) and not all(files):
            raise ValueError(f"TLS needs both {PREFIX}TLS_CERT_FILE and {PREFIX}TLS_KEY_FILE")
        return self


class ReadingSettings(Group):
    """Reading traces"""

    settle_seconds: float = setting(
        10, "How long a whole trace must be quiet. Twice the 5 s at which SDKs export.", ge=0
    )
    trace_timeout_seconds: float = setting(
        300,
        "How long a trace that lacks its agent span or root may be quiet before it is read as it is.",
        gt=0,
    )
    conversation_idle_seconds: float = setting(
        1800, "How long a conversation must be quiet to have ended.", gt=0, le=7 * 86_400
    )
    model_calls_as_turns: bool = setting(
        False,
        "Also sample model calls that have no agent or workflow span above them. They may be a judge's own "
        "or a background job's.",
    )
    max_content_characters: int = setting(
        262_144,
        "The longest message attribute that Application Insights keeps whole, and that a delivered copy is "
        "shortened to. The default is its exporter's limit. Try 60000 if values arrive cut.",
        ge=4096,
        le=262_144,
    )
    agent_key_attributes: Items = setting(
        (), "Span or resource attributes to add to the agent's key, such as `deployment.environment.name`."
    )
    label_attributes: Items = setting(
        (),
        "Span or resource attributes to count turns by, such as `customer.tier`, beside version, model, "
        "environment and tool. They change no key and no budget.",
    )
    allow_agents: Items = setting((), "If set, only these agents are sampled. `*` and `?` are wildcards.")
    deny_agents: Items = setting((), "Agents that are never sampled. `*` and `?` are wildcards.")
    exclude_attributes: Pairs = setting(
        (),
        "`NAME=PATTERN` pairs, such as `url.path=/health*`. A match in a turn, or above it, excludes it.",
    )


class SpendingSettings(Group):
    """Spending"""

    window_seconds: int = setting(3600, "The length of a window. Picks are made at its end.", ge=1, le=86_400)
    budget: int = setting(25, "Turns to judge for each agent and window.", ge=0, le=10_000)
    conversation_budget: int = setting(
        0, "Whole conversations to judge for each agent and window, beside the turns.", ge=0, le=10_000
    )
    agent_budgets: Annotated[dict[str, Annotated[int, Field(ge=0, le=10_000)]], Table] = setting(
        {}, "`AGENT=BUDGET` pairs that override the budget. A name without a version covers every version."
    )
    daily_limit: int = setting(1000, "Turns to judge in a UTC day, over all agents. 0 sends nothing.", ge=0)
    daily_token_limit: NonNegativeInt | None = setting(
        None, "The most tokens for the judge to use in a UTC day."
    )
    input_price: NonNegativeFloat | None = setting(
        None,
        "What a million of the judge's input tokens cost, as a number. With both prices, costs are shown.",
    )
    output_price: NonNegativeFloat | None = setting(None, "What a million of its output tokens cost.")
    currency: str = setting("USD", "The name of the prices' currency. It is only shown.", max_length=12)
    daily_cost_limit: NonNegativeFloat | None = setting(
        None, "The most to spend in a UTC day. It needs both prices."
    )
    baseline_share: Annotated[float, Percent] = setting(
        0.2, "The share of the budget drawn at random. Only this part gives the pass rate.", ge=0, le=1
    )
    dry_run: bool = setting(False, "Record the runs that would be created, and never send them.")

    @model_validator(mode="after")
    def _prices_are_whole(self) -> Self:
        given = (self.input_price, self.output_price, self.daily_cost_limit)
        if not self.priced and given != (None, None, None):
            raise ValueError(f"Costs need both {PREFIX}INPUT_PRICE and {PREFIX}OUTPUT_PRICE")
        return self

    @property
    def priced(self) -> bool:
        return self.input_price is not None and self.output_price is not None

    def cost(self, tokens: int, output_tokens: int) -> float | None:
        """None without prices."""
        if self.input_price is None or self.output_price is None:
            return None
        return ((tokens - output_tokens) * self.input_price + output_tokens * self.output_price) / 1e6

    def money(self, amount: float) -> str:
        return f"{amount:,.{4 if 0 < amount < 0.1 else 2}f} {self.currency}"


class SamplingSettings(Group):
    """Sampling"""

    suspect_share: Annotated[float, Percent] = setting(
        0.4, "The most of the budget that goes to the turns likeliest to fail. 0 turns it off.", ge=0, le=1
    )
    min_distance: float = setting(
        0,
        "Above 0, junk and turns nearer than this to a pick are left out even if budget remains.",
        ge=0,
        le=1,
    )
    seed: int = setting(0, "Keys the random draw. Every replica of a fleet needs the same.", ge=0, lt=2**63)


class RequestSettings(Group):
    """Requests"""

    always_judge: Pairs = setting(
        (),
        "`NAME=PATTERN` pairs. A turn is judged at once if one matches on its spans, or on later feedback.",
    )
    request_budget: int = setting(25, "Requested turns to judge for each agent and window.", ge=0, le=10_000)
    hold_seconds: float = setting(
        0,
        "How long an unchosen turn can still be requested. Where `ALWAYS_JUDGE` is set, the default is 900.",
        ge=0,
    )
    max_hold_bytes: ByteSize = setting(
        "256MiB",
        "Stored spans of those turns, and of a day's crashed ones. Past it, the oldest go early. Open "
        "conversations may take as much again.",
        gt=0,
    )

    @model_validator(mode="before")
    @classmethod
    def _hold_for_feedback(cls, given: Any) -> Any:
        """Feedback comes minutes after its turn, which must then still be there."""
        return {"hold_seconds": 900} | given if given.get("always_judge") else given


@dataclass(frozen=True)
class JudgeKind:
    """What the rest of the program must know about a value of `JUDGE`, without loading that judge."""

    title: str
    endpoint_field: str
    endpoint_variable: str
    reads_insights: bool = False
    """Whether it fetches the turns from Application Insights, where they must first arrive."""
    keeps_runs: bool = True
    """Whether its server stores each run under an ID."""


JUDGE_KINDS = {
    "traces": JudgeKind("Foundry", "foundry_endpoint", "FOUNDRY_PROJECT_ENDPOINT", reads_insights=True),
    "inline": JudgeKind("Foundry", "foundry_endpoint", "FOUNDRY_PROJECT_ENDPOINT"),
    "local": JudgeKind("The local judge", "judge_url", f"{PREFIX}JUDGE_URL", keeps_runs=False),
}


class JudgingSettings(Group):
    """Judging"""

    judge: Annotated[Literal["traces", "inline", "local"], AnyCase] = setting(
        "traces",
        "What judges: a Foundry run that reads Application Insights (`traces`), one that carries the turns "
        "(`inline`), or the sidecar through a model's endpoint (`local`).",
    )
    foundry_endpoint: AzureUrl | None = setting(
        None, "`https://ACCOUNT.services.ai.azure.com/api/projects/PROJECT`. Unset means a dry run."
    )
    foundry_model: str | None = setting(None, "The name of the model deployment that judges.")
    evaluators: Items = setting(
        "intent_resolution,tool_call_accuracy,violence",
        "The evaluators for traces and responses.",
        min_length=1,
    )
    conversation_evaluators: Items = setting(
        "coherence,task_completion", "The evaluators for whole conversations.", min_length=1
    )
    agent_evaluators: Annotated[dict[str, str], Table] = setting(
        {}, "An agent's own list: `AGENT=coherence+fluency` pairs."
    )
    evaluator_thresholds: Annotated[dict[str, float], Table] = setting(
        {}, "`EVALUATOR=THRESHOLD` pairs that override the pass mark."
    )
    custom_evaluators: Json[dict[str, dict[str, Any]]] = setting(
        "{}", "A JSON object that gives each custom evaluator's name its mapping."
    )
    judge_parameter: Annotated[Literal["deployment_name", "model"], AnyCase] = setting(
        "deployment_name", "How the judge is named to an evaluator. Microsoft's documents show both."
    )
    preview_data_sources: bool = setting(False, "Use the `_preview` spelling of the trace data sources.")
    ingestion_delay_seconds: float = setting(
        300, "How long Application Insights gets to ingest a pick before its run is created.", ge=0
    )
    poll_seconds: float = setting(30, "How often an unfinished run is asked for its results.", gt=0)
    reconcile_seconds: float = setting(
        600, "After an unclear failure, how long Foundry gets to list the run before it is sent again.", ge=0
    )
    run_timeout_seconds: float = setting(21_600, "A run that has not ended by then expires.", gt=0)
    max_lookback_hours: int = setting(
        168, "The furthest back that a run looks, which is Foundry's default. Older picks expire.", ge=2
    )
    foundry_timeout_seconds: float = setting(
        15, "How long Foundry gets to answer a request. Above 20, a stop may take over 30 s.", gt=0
    )
    missing_retries: int = setting(2, "Further runs for a trace that Foundry did not find.", ge=0, le=10)
    agent_id: str | None = setting(None, "The default agent for `evaluate agent` and `backfill`.")
    trace_lookback_hours: int | None = setting(None, "The default lookback of those commands.", ge=1)
    results_endpoint: str | None = setting(
        None, "An OTLP/HTTP base URL that gets each score as a `gen_ai.evaluation.result` event."
    )
    results_headers: SecretStr | None = setting(None, "`NAME=VALUE` headers for that endpoint.")


def _base_url(value: str) -> str:
    """Plain HTTP is allowed anywhere: a model server in the same cluster rarely has a certificate."""
    url = urlsplit(value)
    if url.scheme not in ("http", "https") or not url.hostname or url.port == 0:
        raise ValueError("it takes an http:// or https:// URL, such as http://localhost:11434/v1")
    return url._replace(path=url.path.rstrip("/").removesuffix("/chat/completions"), fragment="").geturl()


def _header_value(key: SecretStr) -> SecretStr:
    if not (key.get_secret_value().isascii() and key.get_secret_value().isprintable()):
        raise ValueError("it holds a line break or a character that no key has")
    return key


class LocalJudgeSettings(Group):
    """The local judge and rubrics"""

    judge_url: Annotated[str, AfterValidator(_base_url)] | None = setting(
        None, "An OpenAI-compatible base URL, or an Azure OpenAI endpoint. Unset means a dry run."
    )
    judge_model: str | None = setting(None, "The model that judges there; on Azure, its deployment's name.")
    judge_api_key: Annotated[SecretStr, AfterValidator(_header_value)] | None = setting(
        None, "Its key, if it needs one. Without a key, Azure OpenAI gets an Entra token."
    )
    judge_concurrency: int = setting(
        4,
        "The most calls at once, for each replica. It starts with one, and adds more while that helps.",
        ge=1,
        le=64,
    )
    judge_timeout_seconds: float = setting(
        120, "How long one call may take. One that times out may be billed, so it is not repeated.", gt=0
    )
    judge_reasoning: bool = setting(
        False,
        "Allow 60,000 tokens of output at once. Otherwise a model gets room once it is seen to think.",
    )
    candidate_api_key: Annotated[SecretStr, AfterValidator(_header_value)] | None = setting(
        None, "The key that `replay --url` sends to the candidate, if it needs one."
    )
    rubrics_file: Path | None = setting(
        None,
        "A YAML file of your own criteria, one `NAME: CRITERION` each. An edit needs no restart.",
    )


def _web_url(value: str) -> str:
    try:
        url = urlsplit(value)
        usable = url.scheme in ("http", "https") and url.port != 0 and "@" not in url.netloc
        usable = usable and bool((url.hostname or "").encode("idna"))
    except ValueError:
        usable = False
    if not usable or not re.fullmatch(r"[!-~]+", value):
        raise ValueError("it takes an http:// or https:// URL, with no spaces and no user name")
    return value


_SECRET_URL = AfterValidator(lambda url: url and SecretStr(_web_url(url.get_secret_value())))
_BaseUrl = Annotated[str, AfterValidator(lambda url: _web_url(url).rstrip("/"))]


class AlertSettings(Group):
    """Findings and alerts"""

    webhook_url: Annotated[SecretStr | None, _SECRET_URL] = setting(
        None, "A Slack or Teams incoming webhook that gets each alert."
    )
    webhook_format: Annotated[Literal["slack", "teams"] | None, AnyCase] = setting(
        None, "`slack` or `teams`. Unset, Microsoft's hosts get Teams' form and all others Slack's."
    )
    webhook_user_text: bool = setting(
        False, "Whether an alert has its finding's label, which is users' words."
    )
    dashboard_url: _BaseUrl | None = setting(
        None, "Where people reach the pages, for the links in alerts. Unset, it is the admin address."
    )


REDACT_KINDS = ("email", "phone", "card", "iban", "ssn", "ip", "secret")


def _kinds(given: tuple[str, ...]) -> tuple[str, ...]:
    names = set(" ".join(given).lower().split())
    if names == {"none"}:
        return ()
    if not names <= {*REDACT_KINDS, "all"}:
        raise ValueError("it names a kind that is not known, or `none` beside another")
    return tuple(kind for kind in REDACT_KINDS if names & {kind, "all"})


class PrivacySettings(Group):
    """Privacy"""

    redact: Annotated[Items, AfterValidator(_kinds)] = setting(
        "secret",
        "What to mask before anything is stored or sent on: any of `email`, `phone`, `card`, `iban`, `ssn`, "
        "`ip` and `secret`, or `all`, or `none`.",
    )
    redact_file: Path | None = setting(None, "A YAML file of your own `patterns` and `drop_attributes`.")
    redact_phone_regions: Items = setting(
        ("US", "GB", "DE", "FR", "JP"), "Countries whose phone numbers are known without a `+` or a label."
    )
    redact_key: SecretStr | None = setting(
        None, "The secret from which placeholders are made. Unset, one is made and stored.", min_length=16
    )
    content_retention_days: float | None = setting(
        None,
        "How long picks' messages, judges' reasons and reviewers' notes are kept, if less long than scores.",
        gt=0,
        le=36_500,
    )

    @property
    def redacting(self) -> bool:
        return bool(self.redact or self.redact_file)


class AppInsightsSettings(Group):
    """Application Insights"""

    deliver: Annotated[Literal["off", "chosen", "all"], AnyCase] = setting(
        "off", "Which traces the sidecar itself sends to Application Insights, repaired."
    )
    appinsights_connection_string: SecretStr | None = setting(None, "Where they are delivered.")
    deliver_with_entra: bool = setting(False, "Authenticate delivery with `DefaultAzureCredential`.")
    deliver_only_repairs: bool = setting(
        False, "With `chosen`, if the application exports there too: skip picks that are scorable as sent."
    )
    deliver_queue_bytes: ByteSize = setting(
        "512MiB", "With `all`: traces waiting for delivery. Past it, new ones are dropped and counted.", gt=0
    )
    appinsights_resource_id: str | None = setting(
        None,
        "The resource's `/subscriptions/...` ID. Arrival is then confirmed, in place of the fixed delay.",
    )
    confirm_timeout_seconds: float = setting(1800, "A pick that has not arrived by then is missing.", gt=0)
    logs_endpoint: AzureUrl = setting(
        "https://api.loganalytics.io", "The query endpoint. It differs in sovereign clouds."
    )


class RelaySettings(Group):
    """Relay"""

    relay_endpoint: str | None = setting(
        None, "An `http://` or `https://` OTLP back end that gets every export, after masking."
    )
    relay_protocol: Annotated[Literal["grpc", "http/protobuf"], AnyCase] = setting(
        "http/protobuf", "How it is reached."
    )
    relay_headers: SecretStr | None = setting(None, "`NAME=VALUE` pairs, as in `OTEL_EXPORTER_OTLP_HEADERS`.")
    relay_ca_file: FilePath | None = setting(None, "PEM authorities to trust for it.")
    relay_cert_file: FilePath | None = setting(None, "A PEM client certificate to show it.")
    relay_key_file: FilePath | None = setting(None, "That certificate's PEM key.")
    relay_queue_bytes: ByteSize = setting(
        "512MiB", "Exports waiting for the back end. Past it, the oldest are dropped and counted.", gt=0
    )


class StorageSettings(Group):
    """Storage and limits"""

    state_dir: Annotated[Path, AfterValidator(Path.expanduser)] = Field(
        default_factory=lambda: user_state_path("otel-eval-forwarder"),
        description="Where state is kept. The default is the user's state directory.",
    )
    database_url: SecretStr | None = setting(None, "`postgresql://...`: replicas then share one budget.")
    merge_grace_seconds: float = setting(30, "How long a fleet waits for its replicas' candidates.", ge=0)
    retention_days: float = setting(
        30,
        "How long picks, scores and decisions are kept, and a resent trace is recognised.",
        gt=0,
        le=36_500,
    )
    max_decisions: int = setting(
        1_000_000,
        "The most turns' decisions kept, at 150 to 400 bytes each, and as many plain traces' IDs.",
        ge=1,
    )
    max_request_bytes: ByteSize = setting(
        "24MiB",
        "One export, after decompression. Reading one takes up to eight times its size in memory.",
        gt=0,
        lt=2**31,
    )
    max_trace_spans: int = setting(10_000, "Unsettled spans and log records in one trace.", ge=1)
    max_trace_bytes: ByteSize = setting("16MiB", "The size of one trace's unsettled spans.", gt=0)
    max_open_traces: int = setting(
        100_000, "Agents' traces not yet settled. Past it, exporters must retry.", ge=1
    )
    max_intake_bytes: ByteSize = setting(
        "2GiB", "Stored spans of open traces and of candidates. Past it, exporters must retry.", gt=0
    )
    max_content_bytes: ByteSize = setting(
        "2GiB", "Stored spans of finished picks. Past it, the oldest picks keep only their scores.", gt=0
    )
    max_agents: int = setting(
        500,
        "Agents in a window, and so metric labels. "
        "Further ones share the key `(other)`, unless they have a budget of their own.",
        ge=1,
    )
    log_level: Annotated[Literal["debug", "info", "warning", "error"], AnyCase] = setting(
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


GROUPS = (
    PortSettings,
    ReadingSettings,
    SpendingSettings,
    SamplingSettings,
    RequestSettings,
    JudgingSettings,
    LocalJudgeSettings,
    AlertSettings,
    PrivacySettings,
    AppInsightsSettings,
    RelaySettings,
    StorageSettings,
)


class Settings(
    PortSettings,
    ReadingSettings,
    SpendingSettings,
    SamplingSettings,
    RequestSettings,
    JudgingSettings,
    LocalJudgeSettings,
    AlertSettings,
    PrivacySettings,
    AppInsightsSettings,
    RelaySettings,
    StorageSettings,
):
    @property
    def judge_kind(self) -> JudgeKind:
        return JUDGE_KINDS[self.judge]

    @property
    def sending(self) -> bool:
        """Whether turns are really judged. A judge that lacks its endpoint makes a dry run."""
        return getattr(self, self.judge_kind.endpoint_field) is not None and not self.dry_run

    @property
    def content_days(self) -> float:
        return min(self.content_retention_days or self.retention_days, self.retention_days)

    @property
    def for_conversations(self) -> "Settings":
        """These settings with the conversations' budget. An agent whose own budget is 0 gets none."""
        budget = self.conversation_budget
        own = {agent: turns and budget for agent, turns in self.agent_budgets.items()}
        return self.model_copy(update={"budget": budget, "agent_budgets": own})

    def budget_for(self, agent: str) -> int:
        return next(
            (self.agent_budgets[n] for n in agent_names(agent) if n in self.agent_budgets), self.budget
        )


def agent_names(key: str) -> tuple[str, str, str]:
    """The names that a setting may use for the agent `name:version [attribute=value]`, most exact first."""
    versioned = key.partition(" [")[0]
    return key, versioned, versioned.rpartition(":")[0] or versioned
