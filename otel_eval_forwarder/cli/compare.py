"""`compare`: whether an agent's new version is worse."""

import time
from typing import TYPE_CHECKING, Annotated

import typer

from otel_eval_forwarder.cli.output import JsonOption, open_report, plain, print_json, print_table, start
from otel_eval_forwarder.cli.results import SinceOption, UntilOption
from otel_eval_forwarder.model.labels import VERSION
from otel_eval_forwarder.results.formatting import FIGURES, figure, percent, points

if TYPE_CHECKING:
    from otel_eval_forwarder.results.comparison import Comparison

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
    json: JsonOption = False,
) -> None:
    """Say whether an agent's newest version is worse than the last.

    Exits with 3 if it is, so that a canary can roll back. It may be asked after every window: equal versions
    are ever called different at most 5% of the time.
    """
    settings = start()
    from otel_eval_forwarder.results import comparison
    from otel_eval_forwarder.results.assessment import assess
    from otel_eval_forwarder.results.scope import narrowed, parse_range
    from otel_eval_forwarder.results.slices import named_version

    scope = parse_range(since, until, time.time())
    with open_report(settings) as ledger:
        with ledger.read() as db:
            keys = narrowed(db, scope, [named_version(db, agent)[0]]).agents
        assess(ledger, time.time(), keys)
        with ledger.read() as db:
            found = comparison.compare(db, agent, scope, label=by, old=old, new=new, margin=margin / 100)
    if json:
        print_json(found)
    else:
        print_comparison(found)
    if found.conclusion == "worse":
        raise typer.Exit(_WORSE)
    if found.conclusion == "undecided" and strict:
        raise typer.Exit(_UNDECIDED)


def print_comparison(found: "Comparison") -> None:
    typer.secho(plain(found.sentence), bold=True)
    old, new = (plain(value, 20) or "unnamed" for value in (found.old_version, found.new_version))
    if found.pass_rates:
        typer.echo()
        print_table(
            ("Pass rate", f"Old: {old}", f"New: {new}", "Points", "Interval"),
            (
                (
                    change.evaluator,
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
