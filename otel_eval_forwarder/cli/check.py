"""`check`: a diagnosis of the set-up."""

from typing import Annotated

import typer

from otel_eval_forwarder.cli.output import JsonOption, note, plain, print_json, start
from otel_eval_forwarder.errors import UsageError
from otel_eval_forwarder.settings import PREFIX

_COLOURS = {"ok": "green", "warning": "yellow", "failed": "red"}


def check(
    end_to_end: Annotated[
        bool,
        typer.Option(
            "--end-to-end",
            help="Also have one test turn judged, which is billed. For a trace run it is delivered first, "
            "which needs APPLICATIONINSIGHTS_CONNECTION_STRING, takes minutes, and is the only proof that "
            "the project's own identity has its roles.",
        ),
    ] = False,
    json: JsonOption = False,
) -> None:
    """Test the set-up and name the fix for each failure.

    It tests the settings, the store, the judge in use and Application Insights, so give it the
    environment that `serve` has. It sends no turn, unless --end-to-end. The local judge's model gets test
    calls of about 16,000 tokens in all, which find its context. Otherwise it spends nothing.
    """
    settings = start()
    if end_to_end and settings.dry_run:
        raise UsageError(f"--end-to-end creates a run, so it cannot go with {PREFIX}DRY_RUN.")
    if end_to_end and settings.judge_kind.reads_insights and not settings.appinsights_connection_string:
        raise UsageError("--end-to-end delivers a test trace. Set APPLICATIONINSIGHTS_CONNECTION_STRING.")
    from otel_eval_forwarder.app.checks import Checks

    exit_status = 0
    for result in Checks(settings, note).run(end_to_end=end_to_end):
        if json:
            print_json({"check": result.check, "status": result.status, "message": result.message})
        else:
            status = typer.style(f"{result.status:9}", fg=_COLOURS.get(result.status))
            typer.echo(f"{status}{result.check:12}{plain(result.message)}")
        exit_status = max(exit_status, result.exit_status)
    raise typer.Exit(exit_status)
