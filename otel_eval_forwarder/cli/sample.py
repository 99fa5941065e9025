"""`sample`: the pipeline over files of traces."""

import sys
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

import typer

from otel_eval_forwarder.cli.export import RowFormat
from otel_eval_forwarder.cli.output import JsonOption, note, start
from otel_eval_forwarder.errors import UsageError
from otel_eval_forwarder.files import FORMATS
from otel_eval_forwarder.model.criteria import Level


def sample(
    files: Annotated[
        list[Path],
        typer.Argument(
            metavar="FILE...",
            help=f"{FORMATS}. - is standard input.",
        ),
    ],
    budget: Annotated[
        int | None,
        typer.Option(min=0, max=10_000, help="Turns for each agent and window. Default: as for serve, 25."),
    ] = None,
    window_seconds: Annotated[
        int | None, typer.Option(min=1, help="Split by end time into windows of this length. Default: one.")
    ] = None,
    every: Annotated[bool, typer.Option("--all", help="Print every turn, with its outcome and why.")] = False,
    details: Annotated[
        bool, typer.Option("--details", help="Also show the sampler's figures, such as the distance.")
    ] = False,
    as_json: JsonOption = False,
    row_format: Annotated[
        RowFormat | None,
        typer.Option("--format", case_sensitive=False, help="Print the picks as a data set, as export does."),
    ] = None,
    judge: Annotated[
        bool, typer.Option("--judge", help="Have the picks judged now, and print the scores. This spends.")
    ] = False,
    verdicts: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="Replay with known verdicts: JSON Lines of trace_id and passed, or what export wrote. "
            "Each window learns from the picks of those before it.",
        ),
    ] = None,
    findings: Annotated[
        bool, typer.Option("--findings", help="Print the kinds of request that fail, in place of the picks.")
    ] = False,
    conversations: Annotated[
        bool,
        typer.Option(
            "--conversations", help="Pick whole conversations in place of turns. --budget counts them."
        ),
    ] = False,
) -> None:
    """Print the turns that would be chosen from files of traces.

    No turn is stored, and none is sent without --judge. A trace may be spread over several files, logs
    included. The settings for reading and sampling apply as in serve, the daily limit aside.
    """
    settings = start()
    if row_format and every:
        raise UsageError("--format writes the chosen turns only, so it does not go with --all.")
    if judge and verdicts:
        raise UsageError("Give --judge or --verdicts, not both.")
    if findings and not (judge or verdicts):
        raise UsageError("--findings needs verdicts: add --judge or --verdicts FILE.")
    if findings and (every or row_format):
        raise UsageError("--findings prints in place of the turns, so it does not go with --all or --format.")
    level = Level.CONVERSATION if conversations else Level.TURN
    if conversations and settings.conversation_budget:
        settings = settings.for_conversations
    if budget is not None:
        settings = settings.model_copy(update={"budget": budget, "agent_budgets": {}})
    from otel_eval_forwarder.cli.sampled import SampleRun, judging_scorer, print_turns, scorer_from

    known = scorer_from(verdicts, level) if verdicts else None
    with judging_scorer(settings, level) if judge else nullcontext(known) as scorer:
        run = SampleRun(files, settings, window_seconds, scorer, level)
        if findings:
            run.print_findings(as_json=as_json)
        elif row_format:
            run.print_rows(row_format)
        else:
            scores = run.scores if scorer else None
            masked = run.masked_in if settings.redacting else None
            print_turns(
                run.selections,
                as_json=as_json,
                every=every,
                details=details,
                scores=scores,
                masked=masked,
                level=level,
            )
        sys.stdout.flush()
        for line in run.notes():
            note(line)
