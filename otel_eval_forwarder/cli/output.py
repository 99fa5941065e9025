"""Data goes to standard output; logs and progress go to standard error."""

import logging
import re
import sys
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING, Annotated

import msgspec
import typer
from rich import box
from rich.console import Console
from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    SpinnerColumn,
    TextColumn,
    TimeElapsedColumn,
)
from rich.table import Table
from rich.text import Text

from otel_eval_forwarder.settings import Settings, load_settings

if TYPE_CHECKING:
    from sqlalchemy import Connection

    from otel_eval_forwarder.ledger.database import Ledger

JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON Lines.")]

_PIPE_WIDTH = 200  # Wide enough that a row in a file or a pipe stays on one line.
# Characters that drive a terminal, or that reorder the text after them.
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def start() -> Settings:
    """Set up logging and read the settings: the first step of every command."""
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", datefmt="%Y-%m-%dT%H:%M:%S%z")
    # Libraries log the bodies that they fail to send or parse, so only the project's own lines pass.
    logging.getLogger().handlers[0].addFilter(logging.Filter("otel_eval_forwarder"))
    logging.getLogger().handlers[0].addFilter(_make_plain)
    settings = load_settings()
    logging.getLogger("otel_eval_forwarder").setLevel(settings.log_level.upper())
    return settings


def _make_plain(record: logging.LogRecord) -> bool:
    record.msg, record.args = plain(record.getMessage()), ()
    return True


def plain(text: object, width: int | None = None) -> str:
    """One line with no control characters, so that users' text cannot drive the terminal."""
    line = " ".join(str(text).split())
    if width and len(line) > width:
        line = line[: width - 1] + "…"
    return _CONTROL.sub("\N{REPLACEMENT CHARACTER}", line)


def print_json(row: Mapping[str, object] | object) -> None:
    """JSON may go to a terminal too, so every control character is escaped."""
    line = _CONTROL.sub(lambda found: f"\\u{ord(found[0]):04x}", msgspec.json.encode(row).decode())
    sys.stdout.buffer.write(line.encode() + b"\n")


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]], title: str | None = None) -> None:
    """A column whose header ends in "ID" is never wrapped or cut, so that it can be copied."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for header in headers:
        table.add_column(header, no_wrap=header.endswith("ID"), overflow="fold")
    for row in rows:
        table.add_row(*(Text("" if cell is None else plain(cell)) for cell in row))
    console = Console(width=None if sys.stdout.isatty() else _PIPE_WIDTH)
    if title:
        console.print(Text(plain(title), style="bold"))
    console.print(table)


def note(message: str) -> None:
    """A line for the person at the terminal, apart from the data."""
    typer.echo(plain(message), err=True)


def note_fault(db: "Connection") -> None:
    """Begin a report with the news that the judge is failing, since its figures then stand still."""
    from otel_eval_forwarder.ledger.judges import current_fault

    if fault := current_fault(db, time.time()):
        note(fault.text)


@contextmanager
def open_report(settings: Settings) -> Iterator["Ledger"]:
    from otel_eval_forwarder.ledger.database import Ledger

    with closing(Ledger(settings)) as ledger:
        with ledger.read() as db:
            note_fault(db)
        yield ledger


def progress() -> Progress:
    console = Console(stderr=True)
    columns = (SpinnerColumn(), TextColumn("{task.description}", markup=False), BarColumn())
    return Progress(
        *columns,
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        console=console,
        transient=True,
        redirect_stdout=False,
        disable=not console.is_terminal,
    )
