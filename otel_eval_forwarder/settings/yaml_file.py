"""Reads a YAML file that a setting names. Every complaint about it names the line."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

import yaml

from otel_eval_forwarder.errors import UsageError
from otel_eval_forwarder.settings.types import PREFIX

MAX_FILE_CHARACTERS = 100_000  # People write these files, so a longer one is the wrong file.
QUOTE_IT = "Put the text in quotes, or on indented lines below `NAME: |`."

T = TypeVar("T")


class LineError(Exception):
    def __init__(self, node: yaml.Node, problem: str) -> None:
        super().__init__(f"line {node.start_mark.line + 1}: {problem}")


def read_yaml(setting: str, path: Path, read: Callable[[yaml.Node | None, str], T]) -> T:
    """`read` gets the root and the file's text, and may raise LineError. Raises UsageError."""
    try:
        with path.expanduser().open(encoding="utf-8-sig") as file:
            text = file.read(MAX_FILE_CHARACTERS + 1)
        if len(text) <= MAX_FILE_CHARACTERS:
            # Nodes, not values: they know their lines, and a name such as `no` or `on` stays text.
            return read(yaml.compose(text, yaml.SafeLoader), text)
        problem = f"it has over {MAX_FILE_CHARACTERS:,} characters."
    except OSError as error:
        problem = f"it cannot be read: {error.strerror}."
    except UnicodeDecodeError:
        problem = "it is not UTF-8 text. Save it as UTF-8."
    except RecursionError:
        problem = "it nests too deep."
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        problem = f"line {line}: it holds a control character. Save it as plain UTF-8 text."
    except yaml.MarkedYAMLError as error:
        problem = _syntax_problem(error)
    except LineError as error:
        problem = str(error)
    raise UsageError(f"{PREFIX}{setting}: {path}: {problem}")


def entries(node: yaml.Node, expected: str) -> Iterator[tuple[str, yaml.Node, yaml.Node]]:
    """A table's names, in lower case with underscores, each with its key and its value."""
    if not isinstance(node, yaml.MappingNode):
        raise LineError(node, expected)
    seen = set()
    for key, value in node.value:
        name = re.sub(r"[\s-]+", "_", scalar(key).lower())
        if name in seen:
            raise LineError(key, f"{name} is given twice.")
        seen.add(name)
        yield name, key, value


def names(node: yaml.Node) -> tuple[str, ...]:
    """From a list, or from one line with commas."""
    given = map(scalar, node.value) if isinstance(node, yaml.SequenceNode) else scalar(node).split(",")
    return tuple(filter(None, map(str.strip, given)))


def scalar(node: yaml.Node) -> str:
    if not isinstance(node, yaml.ScalarNode):
        raise LineError(node, f"Text belongs here, not a list or a table. {QUOTE_IT}")
    return str(node.value).strip().encode(errors="replace").decode()


def _syntax_problem(error: yaml.MarkedYAMLError) -> str:
    """An unclosed quote or a missing colon is noticed lines later than it began."""
    began = (error.context or "").startswith("while scanning")
    mark = (error.context_mark if began else None) or error.problem_mark
    fix = QUOTE_IT
    if "'\\t'" in (error.problem or ""):
        fix = "Indent with spaces, not tabs."
    elif "escape" in (error.problem or ""):
        fix = "Put text that has a backslash in single quotes."
    return f"line {mark.line + 1 if mark else 1}: this is not YAML ({error.problem}). {fix}"
