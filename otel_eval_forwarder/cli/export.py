"""`export`: chosen traces as a data set."""

import time
from contextlib import closing
from typing import Annotated, Literal

import typer

from otel_eval_forwarder.cli.dataset import RowFormat, dataset_row
from otel_eval_forwarder.cli.output import note, print_json, progress, start
from otel_eval_forwarder.cli.selection import AgentOption, SinceOption, UntilOption
from otel_eval_forwarder.results.figures import counted


def export(
    row_format: Annotated[
        RowFormat,
        typer.Option(
            "--format",
            case_sensitive=False,
            help="Foundry's evaluation rows (query, response, tool_calls, tool_definitions) with each "
            "trace's ID and scores, or chat messages for fine-tuning.",
        ),
    ] = RowFormat.EVALUATION,
    agent: AgentOption = None,
    since: SinceOption = None,
    until: UntilOption = None,
    verdict: Annotated[
        Literal["pass", "fail", "none"] | None,
        typer.Option(
            case_sensitive=False,
            help="fail: an evaluator failed it. pass: one passed it, and none failed it or errored. "
            "none: the rest.",
        ),
    ] = None,
    evaluator: Annotated[
        str | None, typer.Option(metavar="NAME", help="Only traces that it judged, and only its verdict.")
    ] = None,
    chosen: Annotated[
        Literal["baseline", "diverse"] | None,
        typer.Option(case_sensitive=False, help="Only picks of this kind."),
    ] = None,
    _json: Annotated[bool, typer.Option("--json", hidden=True)] = True,  # As every other command takes it.
) -> None:
    """Print chosen traces as a data set, in JSON Lines.

    It is for rubric writing or fine-tuning. The rows come oldest first and hold users' prompts. Picks of a
    dry run are included. Works while `serve` runs.
    """
    settings = start()
    from otel_eval_forwarder.ledger.database import Ledger
    from otel_eval_forwarder.results.dataset import examples, matching
    from otel_eval_forwarder.results.scope import narrowed, parse_range

    scope, written = parse_range(since, until, time.time()), 0
    with closing(Ledger(settings)) as ledger, progress() as bar:
        with ledger.read() as db:
            scope = narrowed(db, scope, agent or ())
            trace_ids = matching(db, scope, verdict=verdict, evaluator=evaluator, kind=chosen)
        for one in bar.track(examples(ledger, trace_ids), len(trace_ids), description="Exporting"):
            if row := dataset_row(row_format, bytes.fromhex(one.trace_id), one.content):
                about = {"agent": one.agent, "chosen": one.chosen, "scores": one.scores}
                print_json(row if row_format is RowFormat.CHAT else row | about)
                written += 1
    if not trace_ids:
        note("No stored pick matches. `results` shows which agents and evaluators have any.")
    else:
        erased = len(trace_ids) - written
        gone = f" Left out {erased:,} whose content was purged or aged out." if erased else ""
        note(f"Exported {counted(written, 'trace')}.{gone}")
