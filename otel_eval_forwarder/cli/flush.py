"""`flush`: have the running sidecar choose before the window ends."""

from typing import Any

import typer

from otel_eval_forwarder.cli.output import JsonOption, print_json, progress, start
from otel_eval_forwarder.settings import PREFIX, Settings


def flush(as_json: JsonOption = False) -> None:
    """Have the running sidecar choose now.

    It first gives traces that have just arrived up to 10 s to settle. The picks come out of the current
    window's budget, so less is left for the rest of the window.
    """
    settings = start()
    from otel_eval_forwarder.admin.client import post

    with progress() as bar:
        bar.add_task("Settling and choosing", total=None)
        done = post(settings, "/flush")
    if as_json:
        print_json(done)
    else:
        typer.echo("\n".join(_account(done, settings)))


def _account(done: dict[str, Any], settings: Settings) -> list[str]:
    valid, chosen = done["valid"], done["chosen"]
    if chosen is None:
        lines = [f"Offered {valid} valid traces. The choice follows once all replicas and deliveries are in."]
    else:
        lines = [f"Chose {chosen} of {valid} valid traces."]
    if done["limited"]:
        lines.append(f"{PREFIX}DAILY_LIMIT cut {done['limited']} picks.")
    elif valid and chosen == 0:
        lines.append("This window's budget is spent, or these traces repeat its picks.")
    if not valid:
        lines.append(
            f"http://{settings.admin_address.dialable}/ shows what has arrived and what was refused."
        )
    if done["open_traces"]:
        lines.append(
            f"{done['open_traces']} traces are still open: new, or lacking their agent span or root."
        )
    if done["dry_run"]:
        lines.append("This is a dry run, so no run is created.")
    elif done["paused"]:
        lines.append("Spending is paused, so the picks wait for `otel-eval-forwarder resume`.")
    elif chosen:
        when = "after ingestion" if settings.judge == "traces" else "now"
        lines.append(f"Runs are created {when}. `otel-eval-forwarder results` then shows the scores.")
    return lines
