"""`compare`: whether an agent's new version is worse."""

import time
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated

import typer

from otel_eval_forwarder.cli.judging import judge_with_progress
from otel_eval_forwarder.cli.output import (
    JsonOption,
    note,
    open_report,
    plain,
    print_json,
    print_table,
    start,
)
from otel_eval_forwarder.cli.results import SinceOption, UntilOption
from otel_eval_forwarder.errors import UsageError
from otel_eval_forwarder.model.criteria import Level
from otel_eval_forwarder.model.labels import VERSION
from otel_eval_forwarder.results.formatting import FIGURES, counted, figure, percent, points
from otel_eval_forwarder.settings import Settings

if TYPE_CHECKING:
    from otel_eval_forwarder.results.comparison import Comparison
    from otel_eval_forwarder.results.scope import Scope

_WORSE, _UNDECIDED = 3, 4


def compare(
    agent: Annotated[str, typer.Argument(help="The agent's name, or NAME:VERSION to name the new version.")],
    by: Annotated[
        str, typer.Option(metavar="LABEL", help="Compare two values of this label, such as model.")
    ] = VERSION,
    new: Annotated[str | None, typer.Option(metavar="VALUE", help="Instead of the newest.")] = None,
    old: Annotated[str | None, typer.Option(metavar="VALUE", help="Instead of the one before it.")] = None,
    margin: Annotated[
        float,
        typer.Option(
            metavar="POINTS", min=0.1, max=100, help="The drop in a pass rate that `no worse` rules out."
        ),
    ] = 5,
    since: SinceOption = None,
    until: UntilOption = None,
    strict: Annotated[bool, typer.Option("--strict", help="Exit with 4 while it is undecided.")] = False,
    judge_again: Annotated[
        bool,
        typer.Option(
            "--judge-again",
            help="While undecided, pay to judge the baseline picks that lack a current verdict.",
        ),
    ] = False,
    json: JsonOption = False,
) -> None:
    """Say whether an agent's newest version is worse than the last.

    Exits with 3 if it is, so that a canary can roll back. It may be asked after every window: equal versions
    are ever called different at most 5% of the time.
    """
    settings = start()
    from otel_eval_forwarder.results import comparison
    from otel_eval_forwarder.results.assessment import assess
    from otel_eval_forwarder.results.scope import parse_range

    scope = parse_range(since, until, time.time())
    with open_report(settings) as ledger:
        with ledger.read() as db:
            _, own, _ = comparison.agent_named(db, agent, scope)

        def compared() -> "Comparison":
            assess(ledger, time.time(), own.agents)
            with ledger.read() as db:
                return comparison.compare(db, agent, scope, label=by, old=old, new=new, margin=margin / 100)

        found = compared()
        if judge_again and found.can_judge_again:
            _judge_again(settings, own, found)
            found = compared()
        elif judge_again:
            note("Nothing is judged again: it is decided, or no stored baseline pick lacks a verdict.")
    if json:
        print_json(found)
    else:
        print_comparison(found)
    if found.conclusion == "worse":
        raise typer.Exit(_WORSE)
    if found.conclusion == "undecided" and strict:
        raise typer.Exit(_UNDECIDED)


def _judge_again(settings: Settings, scope: "Scope", found: "Comparison") -> None:
    """Have the comparison's baseline picks judged under its criteria, and store the scores."""
    from otel_eval_forwarder.app.judging import open_command
    from otel_eval_forwarder.judging.picks import Picks
    from otel_eval_forwarder.ledger.criteria import stored_criteria
    from otel_eval_forwarder.ledger.scores import score_picks
    from otel_eval_forwarder.results.comparison import to_judge_again

    settings = settings.model_copy(update={"ingestion_delay_seconds": 0})  # These traces arrived long ago.
    with open_command(settings, note, has_trace_ids=settings.judge_kind.reads_insights) as command:
        with command.ledger.read() as db:
            values, known = (found.old_version, found.new_version), stored_criteria(db)
            lacking = to_judge_again(db, scope, found.label, values, found.criteria_ids)
        for wanted in (known[id_].criteria for id_ in found.criteria_ids):
            own = command.criteria(found.agent, wanted.level, wanted.evaluator)
            if [each.id for each in own] != [wanted.id]:
                raise UsageError(
                    f"The sidecar judges {wanted.evaluator} by {wanted.description}, and these settings by "
                    f"{own[0].description if own else 'nothing'}. Give this command the sidecar's settings."
                )
        subjects = [
            replace(
                one, evaluators=",".join(sorted(known[id_].criteria.evaluator for id_ in lacking[one.id]))
            )
            for one in Picks(command.judges).subjects(list(lacking))
        ]
        scored = judge_with_progress(command, subjects)
        with command.ledger.write() as db:
            score_picks(db, scored, command.judges.redaction, time.time())


def print_comparison(found: "Comparison") -> None:
    typer.secho(plain(found.sentence), bold=True)
    if found.can_judge_again:
        picks = counted(found.can_judge_again, "stored baseline pick")
        typer.echo(f"`--judge-again` would judge {picks} under the current criteria, at the usual price.")
    old, new = (plain(value, 20) or "unnamed" for value in (found.old_version, found.new_version))
    if found.pass_rates:
        typer.echo()
        print_table(
            ("Pass rate", f"Old: {old}", f"New: {new}", "Points", "Interval"),
            (
                (
                    change.evaluator if change.level is Level.TURN else f"{change.evaluator} (conversations)",
                    f"{percent(change.old)} of {change.old_n:,}",
                    f"{percent(change.new)} of {change.new_n:,}",
                    points(change.difference),
                    f"{points(change.low)} to {points(change.high)}",
                )
                for change in found.pass_rates
            ),
        )
    for gap in found.missing:
        if gap not in found.sentence:
            typer.echo(plain(gap))
    if found.old_turns.stands_for or found.new_turns.stands_for:
        typer.echo("The application sampled its traces, so each turn is weighed by what it stands for.")
    if found.changed:
        typer.echo()
        print_table(
            ("Changed in all turns", f"Old: {old}", f"New: {new}"),
            ((FIGURES[c.figure], figure(c.old, c.figure), figure(c.new, c.figure)) for c in found.changed),
        )
    for value, some in ((new, found.only_new), (old, found.only_old)):
        if some:
            typer.secho(f"\nFindings seen only in {plain(found.label)} {value}", bold=True)
        for finding in some:
            typer.echo("  " + plain(f"{finding.id}  {finding.label}: {finding.facts}"))
