"""Labels: the short values that a turn is counted under."""

Labels = tuple[tuple[str, str], ...]
"""Pairs of a name and a value, sorted and without repeats. Only `tool` may have several values."""

VERSION, MODEL, ENVIRONMENT, TOOL = "version", "model", "environment", "tool"
