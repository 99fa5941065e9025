"""The settings for storage and limits."""

from pathlib import Path
from typing import Annotated, Literal

from platformdirs import user_state_path
from pydantic import (
    AfterValidator,
    ByteSize,
    Field,
    SecretStr,
    field_validator,
)

from otel_eval_forwarder.settings.group import Group, setting
from otel_eval_forwarder.settings.types import AnyCase


class Storing(Group):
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
        "64MiB", "One export, after decompression. OTLP recommends this size.", gt=0, lt=2**31
    )
    max_trace_spans: int = setting(10_000, "Unsettled spans and log records in one trace.", ge=1)
    max_trace_bytes: ByteSize = setting("16MiB", "The size of one trace's unsettled spans.", gt=0)
    max_open_traces: int = setting(
        200_000, "Agents' traces not yet settled. Past it, exporters must retry.", ge=1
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
