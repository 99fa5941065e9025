"""The `otel-eval-forwarder` command. Each command imports its heavy libraries when it runs."""

import gc
import sys
from io import TextIOWrapper
from typing import Annotated

import typer

from otel_eval_forwarder import __version__
from otel_eval_forwarder.cli import (
    backfill,
    check,
    compare,
    demo,
    evaluate,
    explain,
    export,
    findings,
    purge,
    replay,
    results,
    review,
    sample,
    serve,
    spending,
)
from otel_eval_forwarder.cli.output import note
from otel_eval_forwarder.errors import ForwarderError

app = typer.Typer(
    no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None
)

app.command()(demo.demo)
app.command()(serve.serve)
app.command()(serve.flush)
app.command()(serve.judge)
app.command()(sample.sample)
app.command()(results.results)
app.command()(findings.findings)
app.command()(compare.compare)
app.command()(explain.explain)
app.command()(review.review)
app.command()(backfill.backfill)
app.command()(export.export)
app.command()(replay.replay)
app.command()(check.check)
app.command()(spending.spending)
app.command()(spending.pause)
app.command()(spending.resume)
app.command()(purge.purge)
app.command()(purge.recover)
app.add_typer(evaluate.evaluate, name="evaluate")


def _print_version(asked: bool) -> None:
    if asked:
        typer.echo(__version__)
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Spend a fixed evaluation budget on the agent turns that show what is broken.

    Settings are environment variables that start with EVAL_FORWARDER_, and Azure's own.
    Exit status: 0 success, 1 failure, 2 a wrong call or setting, 3 a pass rate under --fail-under,
    or a worse version or candidate.
    """


def main() -> None:
    gc.set_threshold(20_000)  # Imports and traces make many objects, and hardly any garbage in cycles.
    # A narrow encoding, as of a pipe on Windows, must not crash it.
    if isinstance(sys.stdout, TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    try:
        app(prog_name="otel-eval-forwarder")
    except ForwarderError as error:
        note(f"Error: {error}")
        sys.exit(error.exit_status)
