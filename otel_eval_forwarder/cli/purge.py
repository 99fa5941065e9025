"""`purge`, which erases content, and `recover`, which repeats purges on a restored backup."""

from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from otel_eval_forwarder.cli.output import JsonOption, note, print_json, start
from otel_eval_forwarder.errors import UsageError
from otel_eval_forwarder.judging.foundry.identifiers import trace_id
from otel_eval_forwarder.settings import JUDGE_KINDS

if TYPE_CHECKING:
    from otel_eval_forwarder.erasure.erasers import Receipt


def purge(
    trace: Annotated[str | None, typer.Option(metavar="TRACE_ID", help="One trace.")] = None,
    conversation: Annotated[
        str | None, typer.Option(metavar="ID", help="Every turn of this conversation or session.")
    ] = None,
    user: Annotated[
        str | None,
        typer.Option(metavar="ID", help="Every turn with this user.id or enduser.id, or a library's own."),
    ] = None,
    agent: Annotated[
        str | None, typer.Option(metavar="NAME", help="Every turn of an agent. A name covers every version.")
    ] = None,
    receipts: Annotated[
        bool, typer.Option("--receipts", help="Erase nothing, and print the receipts of earlier purges.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Erase the content of a trace, conversation, user or agent.

    Prompts, answers, judges' reasons and reviewers' notes go, from every store, queue and replica. Counts
    and verdicts stay. It works whether or not the sidecar runs.

    The receipt lists what has already gone to Application Insights or a judge, and must be erased there.
    """
    settings = start()
    given = {"trace": trace, "conversation": conversation, "user": user, "agent": agent}
    asked = [(kind, value.strip()) for kind, value in given.items() if value is not None]
    if len(asked) + receipts != 1 or not all(value for _, value in asked):
        raise UsageError("Give exactly one of --trace, --conversation, --user, --agent and --receipts.")
    from otel_eval_forwarder.app.purge import earlier_receipts, erase
    from otel_eval_forwarder.erasure.targets import PurgeTarget

    targets = [PurgeTarget(kind, trace_id(value) if kind == "trace" else value) for kind, value in asked]
    for receipt in earlier_receipts(settings) if receipts else [erase(settings, *targets)]:
        if as_json:
            print_json(receipt)
        else:
            typer.echo("\n".join(_lines(receipt)))
        if targets and not receipt.erased:
            note(f"No content of that {receipt.kind} was found. Check the ID, unless it was already erased.")


def recover(
    receipts: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="The receipts of purges, as JSON Lines. Empty if there were none."),
    ] = None,
    erase_content: Annotated[
        bool, typer.Option("--erase-content", help="Erase all content instead, if the receipts are lost.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Make a restored backup safe, before `serve` starts on it.

    Turns that were open, pooled, queued or waiting are dropped, since they may have been judged after the
    backup. Later purges are repeated. Spending is paused, since today's is unknown.
    """
    settings = start()
    if (receipts is None) != erase_content:
        raise UsageError("Give exactly one of --receipts and --erase-content.")
    from otel_eval_forwarder.app.purge import recover_backup

    done = recover_backup(settings, receipts)
    if as_json:
        print_json(done)
        return
    typer.echo(f"Dropped the open, pooled and queued turns, and {done.dropped_picks} waiting pick(s).")
    typer.echo(f"Repeated {done.repeated_purges} purge(s), and erased the content of {done.erased} trace(s).")
    typer.echo("Spending is paused. `otel-eval-forwarder resume` on the next UTC day keeps the daily limits.")


def _lines(receipt: "Receipt") -> Iterator[str]:
    yield f"Erased the content of {receipt.erased} trace{'' if receipt.erased == 1 else 's'}."
    yield from (f"  {one}" for one in receipt.trace_ids)
    yield f"Receipt {receipt.erasure_id}: by {receipt.kind}, at {_time(receipt.at)}."
    yield from (f"  Replica {one.replica} carried it out at {_time(one.at)}." for one in receipt.replicas)
    if receipt.delivered_trace_ids:
        yield "Already in Application Insights, where these traces must be erased too:"
        yield from (f"  {one}" for one in receipt.delivered_trace_ids)
    if receipt.runs:
        yield "Already sent to a judge, where they must be erased too:"
    for run in receipt.runs:
        place = f"Foundry's run {run.run_id or '(not confirmed)'} of eval {run.eval_id}"
        place = place if JUDGE_KINDS[run.judge].keeps_runs else "The model at JUDGE_URL"
        yield f"  {place}: {', '.join(run.trace_ids)}"
    yield from receipt.notes


def _time(at: float) -> str:
    return f"{datetime.fromtimestamp(at, UTC):%Y-%m-%d %H:%M:%S} UTC"
