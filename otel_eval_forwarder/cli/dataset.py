"""The data-set rows that `export` and `sample` print."""

from enum import StrEnum
from typing import Any


class RowFormat(StrEnum):
    EVALUATION = "evaluation"
    CHAT = "chat"


def dataset_row(row_format: RowFormat, trace_id: bytes, packed: bytes) -> dict[str, Any] | None:
    """None if the trace has no readable turn. A chat row holds only what fine-tuning accepts."""
    from otel_eval_forwarder.results.transcript import stored_turn
    from otel_eval_forwarder.traces.rows import chat_row, evaluation_row

    turn = stored_turn(trace_id, packed)
    if turn is None:
        return None
    if row_format is RowFormat.CHAT:
        return chat_row(turn)
    return {"trace_id": trace_id.hex(), **evaluation_row(turn)}
