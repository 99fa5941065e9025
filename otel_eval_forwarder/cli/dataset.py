"""The data-set rows that `export` and `sample` print."""

from enum import StrEnum


class RowFormat(StrEnum):
    AGENT = "agent"
    EVALUATION = "evaluation"
    CHAT = "chat"
