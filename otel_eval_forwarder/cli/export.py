"""`export`: chosen turns as a data set."""

import time
from dataclasses import replace
from enum import StrEnum
from typing import Annotated, Literal

import typer

from otel_eval_forwarder.cli.output import note, open_report, print_json, progress, start
from otel_eval_forwarder.cli.results import AgentOption, SinceOption, UntilOption, asked_for
from otel_eval_forwarder.model.criteria import Level
from otel_eval_forwarder.results.formatting import counted


class RowFormat(StrEnum):
    AGENT = "agent"
    EVALUATION = "evaluation"
    CHAT = "chat"


def export(
    row_format: Annotated[
        RowFormat,
        typer.Option(
            "--format",
            case_sensitive=False,
            help="agent: message arrays, as Microsoft's agent evaluators read them. "
            "evaluation: the request and the answer as plain text. Both have IDs and scores. "
            "chat: for fine-tuning.",
        ),
    ] = RowFormat.AGENT,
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
        str | None, typer.Option(metavar="NAME", help="Only turns that it judged, and only its verdict.")
    ] = None,
    chosen: Annotated[
        Literal["baseline", "diverse"] | None,
        typer.Option(case_sensitive=False, help="Only picks of this kind."),
    ] = None,
    finding: Annotated[
        str | None, typer.Option(metavar="ID", help="Only this finding's failing examples.")
    ] = None,
    reviewed: Annotated[
        bool, typer.Option("--reviewed", help="Only turns that a person has reviewed.")
    ] = False,
    limit: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Only the N most diverse of those selected.")
    ] = None,
    level: Annotated[
        Level | None, typer.Option(case_sensitive=False, help="Default: turn, or the level of --finding.")
    ] = None,
    _json: Annotated[bool, typer.Option("--json", hidden=True)] = True,  # As every other command takes it.
) -> None:
    """Print chosen turns as a data set, in JSON Lines.

    It is for `replay`, a notebook or fine-tuning. The rows come oldest first and hold users' prompts. Picks
    of a dry run are included. A person's review stands in for the judge's verdict. Works while `serve` runs.
    """
    settings = start()
    from otel_eval_forwarder.results.dataset import exported, matching, most_diverse_picks
    from otel_eval_forwarder.results.findings import finding_by_id
    from otel_eval_forwarder.results.scope import parse_range

    scope, written = parse_range(since, until, time.time()), 0
    with open_report(settings) as ledger, progress() as bar:
        with ledger.read() as db:
            if finding:
                found = finding_by_id(db, finding)
                finding, level = found.id, level or found.level
            scope, _, version = asked_for(db, scope, agent or (), None)
            scope = replace(scope, level=level or Level.TURN)
            turn_ids = matching(
                db,
                scope,
                verdict=verdict,
                evaluator=evaluator,
                kind=chosen,
                finding=finding,
                reviewed=reviewed,
                version=version,
            )
            others = 0 if level else len(matching(db, replace(scope, level=Level.CONVERSATION)))
        if limit and len(turn_ids) > limit:
            turn_ids = most_diverse_picks(ledger, turn_ids, limit)
        for row in bar.track(
            exported(ledger, turn_ids, row_format, scope), len(turn_ids), description="Exporting"
        ):
            print_json(row)
            written += 1
    if others:
        note(f"`--level conversation` exports whole conversations: {others:,} are picked.")
    if not turn_ids:
        note("No stored pick matches. `results` shows which agents and evaluators have any.")
    else:
        erased = len(turn_ids) - written
        gone = f" Left out {erased:,} whose content was purged or aged out." if erased else ""
        note(f"Exported {counted(written, scope.level)}.{gone}")
