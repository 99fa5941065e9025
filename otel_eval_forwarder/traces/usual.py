"""Goes once intake calls `reader.read_turns`."""

from typing import Any


def applies(*_: Any) -> bool:
    return False


def read_usual(*_: Any) -> Any:
    return None


read_spans = read_usual
