"""The settings for the judges."""

from typing import Annotated, Any, Literal

from pydantic import Json, SecretStr

from otel_eval_forwarder.settings.group import Group, setting
from otel_eval_forwarder.settings.types import AnyCase, AzureUrl, Items, Table


class Evaluating(Group):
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
        "coherence,task_completion", "The evaluators for `evaluate conversations`.", min_length=1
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
