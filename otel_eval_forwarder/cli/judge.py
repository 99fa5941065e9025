"""`judge`"""

from typing import Annotated

import typer

from otel_eval_forwarder.cli.output import JsonOption, note, print_json, start
from otel_eval_forwarder.judging.foundry import identifiers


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
            typer.echo(f"{turn['trace_id']}{place}: {turn['message']}")
    if not all(turn["accepted"] for turn in done["turns"]):
        raise typer.Exit(1)
    if done["dry_run"]:
        note("This is a dry run, so the pick is recorded and nothing is judged.")
    elif not as_json:
        note("`otel-eval-forwarder explain` shows its scores once they are in.")
