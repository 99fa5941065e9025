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
            help="Also deliver one test trace and have it judged. This bills one run and takes minutes, and "
            "is the only proof that the project's own identity has its roles. It needs "
            "APPLICATIONINSIGHTS_CONNECTION_STRING.",
        ),
    ] = False,
    json: JsonOption = False,
) -> None:
    """Test the set-up and name the fix for each failure.

    It tests the settings, store, credential, project, judge and Application Insights, so give it the
    environment that `serve` has. It creates no run and sends no trace, unless --end-to-end.
    """
    settings = start()
    if end_to_end and settings.dry_run:
        raise UsageError(f"--end-to-end creates a run, so it cannot go with {PREFIX}DRY_RUN.")
    if end_to_end and not settings.appinsights_connection_string:
        raise UsageError("--end-to-end delivers a test trace. Set APPLICATIONINSIGHTS_CONNECTION_STRING.")
    from otel_eval_forwarder.app.checks import Checks

    exit_status = 0
    for finding in Checks(settings, note).run(end_to_end=end_to_end):
        if json:
            print_json({"check": finding.check, "status": finding.status, "message": finding.message})
        else:
            status = typer.style(f"{finding.status:9}", fg=_COLOURS.get(finding.status))
            typer.echo(f"{status}{finding.check:12}{plain(finding.message)}")
        exit_status = max(exit_status, finding.exit_status)
    raise typer.Exit(exit_status)
