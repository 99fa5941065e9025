"""The data source of a run, for each evaluation mode."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from otel_eval_forwarder.judging.foundry.definitions import Material
from otel_eval_forwarder.settings import Settings

MAX_IDS = 1000  # Foundry's default `max_traces`, which may also cut a list of IDs.
MAX_ROWS = 100_000
MIN_SMART_TRACES = 15
MAX_CONVERSATION_HOURS = 168
HOUR_SECONDS = 3600
_FOUNDRY_DELAY_SECONDS = 300  # Foundry's own allowance for ingestion, which may hide a younger trace.
_END_PADDING_SECONDS = 600  # An agent filter leaves out traces within five minutes of either edge.


@dataclass(frozen=True)
class Source:
    material: Material
    data: Mapping[str, Any]
    ids: tuple[str, ...] = ()
    """What it names, unless Foundry chooses."""
    agent: str = ""
    most: int = 0
    """How many Foundry may choose."""

    @property
    def size(self) -> int:
        return len(self.ids) or self.most

    def request(self, name: str, metadata: Mapping[str, str]) -> dict[str, Any]:
        """The body that creates its run."""
        level = {"evaluation_level": "conversation"} if self.material is Material.CONVERSATIONS else {}
        fitted = {key: value[:512] for key, value in metadata.items()}
        return {"name": name[:200], "metadata": fitted, "data_source": self.data, **level}


def lookback_hours(age_seconds: float) -> int:
    """Covers a trace of that age, with an hour for the run to wait in Foundry's queue."""
    return max(1, math.ceil(age_seconds / HOUR_SECONDS)) + 1


def traces(settings: Settings, ids: Sequence[str], hours: int, youngest_seconds: float = math.inf) -> Source:
    data = {"type": _spelt(settings, "azure_ai_traces"), "trace_ids": list(ids), "lookback_hours": hours}
    if youngest_seconds < _FOUNDRY_DELAY_SECONDS:
        data["ingestion_delay_seconds"] = 0
    return Source(Material.TRACES, data, tuple(ids))


def agent(settings: Settings, agent_id: str, max_traces: int, hours: int) -> Source:
    data = {"agent_id": agent_id, "max_traces": max_traces, "lookback_hours": hours}
    return Source(
        Material.TRACES,
        {"type": _spelt(settings, "azure_ai_traces"), **data},
        agent=agent_id,
        most=max_traces,
    )


def smart(settings: Settings, agent_id: str, max_traces: int, hours: int, now: float) -> Source:
    chosen = {
        "type": "agent_filter",
        "agent_id": agent_id,
        "start_time": int(now) - hours * HOUR_SECONDS,
        "end_time": int(now) + _END_PADDING_SECONDS,
        "max_traces": max_traces,
        "filter_strategy": "smart_filtering",
    }
    return Source(Material.TRACES, _trace_source(settings, chosen), agent=agent_id, most=max_traces)


def conversations(settings: Settings, ids: Sequence[str], hours: int) -> Source:
    chosen = {"type": "conversation_id_source", "conversation_ids": list(ids), "lookback_hours": hours}
    return Source(Material.CONVERSATIONS, _trace_source(settings, chosen), tuple(ids))


def responses(ids: Sequence[str]) -> Source:
    retrieval = {
        "type": "response_retrieval",
        "data_mapping": {"response_id": "{{item.resp_id}}"},
        "source": {"type": "file_content", "content": [{"item": {"resp_id": id_}} for id_ in ids]},
    }
    data = {"type": "azure_ai_responses", "item_generation_params": retrieval}
    return Source(Material.RESPONSES, data, tuple(ids))


def rows(items: Sequence[Mapping[str, Any]]) -> Source:
    content = {"type": "file_content", "content": [{"item": item} for item in items]}
    return Source(Material.ROWS, {"type": "jsonl", "source": content})


def _trace_source(settings: Settings, chosen: Mapping[str, Any]) -> dict[str, Any]:
    return {"type": _spelt(settings, "azure_ai_trace_data_source"), "trace_source": chosen}


def _spelt(settings: Settings, kind: str) -> str:
    return f"{kind}_preview" if settings.preview_data_sources else kind
