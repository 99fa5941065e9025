"""`serve` and `judge`, which run the sidecar's work, and `flush`, which has it choose at once."""

import os
from typing import Annotated, Any

import typer

from otel_eval_forwarder.cli.output import JsonOption, note, plain, print_json, progress, start
from otel_eval_forwarder.judging.foundry import identifiers
from otel_eval_forwarder.settings import Settings


def serve() -> None:
    """Run the sidecar.

    It receives OTLP, chooses agents' turns, and has them judged.

    It listens on 127.0.0.1: port 4317 for gRPC, 4318 for HTTP, and 4319 for the dashboard, probes and
    metrics.

    Set FOUNDRY_PROJECT_ENDPOINT and FOUNDRY_MODEL_NAME for Foundry, or EVAL_FORWARDER_JUDGE=local with
    EVAL_FORWARDER_JUDGE_URL. Without a judge it is a dry run, which spends nothing.

    EVAL_FORWARDER_BUDGET (25) turns are judged for each agent in each EVAL_FORWARDER_WINDOW_SECONDS
    (3600), up to EVAL_FORWARDER_DAILY_LIMIT (1000) a day.
    """
    settings = start()
    # NumPy and SciPy would each start a thread for every core of the node, and those spin while they wait.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    from otel_eval_forwarder.app import serving

    serving.serve(settings)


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
        lines.append(f"{done['limited_by']} cut {done['limited']} picks. They are dropped, and don't wait.")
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
        when = "after ingestion" if settings.judge_kind.reads_insights else "now"
        lines.append(f"Runs are created {when}. `otel-eval-forwarder results` then shows the scores.")
    return lines


def judge(
    trace_id: Annotated[
        str, typer.Argument(metavar="TRACE_ID", help="A trace, with all its turns, or a turn's ID.")
    ],
    as_json: JsonOption = False,
) -> None:
    """Have the running sidecar judge a turn now, once.

    It comes out of EVAL_FORWARDER_REQUEST_BUDGET and the daily limits. The sidecar must still have the
    turn: EVAL_FORWARDER_HOLD_SECONDS keeps those that it did not choose. It exits with 1 if it can't.
    """
    settings = start()
    from otel_eval_forwarder.admin.client import post

    done = post(settings, "/judge", {"trace_id": identifiers.trace_id(trace_id)})
    for turn in done["turns"]:
        if as_json:
            print_json(turn)
        else:
            place = f" (span {turn['span_id']})" if len(done["turns"]) > 1 else ""
            typer.echo(plain(f"{turn['trace_id']}{place}: {turn['message']}"))
    if not all(turn["accepted"] for turn in done["turns"]):
        raise typer.Exit(1)
    if done["dry_run"]:
        note("This is a dry run, so the pick is recorded and nothing is judged.")
    elif not as_json:
        note("`otel-eval-forwarder explain` shows its scores once they are in.")
