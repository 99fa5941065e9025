"""The data-set rows that `export` and `sample` print."""

from enum import StrEnum
from typing import Any


class RowFormat(StrEnum):
    AGENT = "agent"
    EVALUATION = "evaluation"
    CHAT = "chat"


def dataset_row(row_format: RowFormat, turn_id: bytes, packed: bytes) -> dict[str, Any] | None:
    from otel_eval_forwarder.results import dataset

    return dataset.dataset_row(row_format, turn_id, packed)
