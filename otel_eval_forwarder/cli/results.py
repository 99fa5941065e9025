"""`results`: each agent's pass rates, and its failing traces."""

import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import closing
from typing import TYPE_CHECKING, Annotated

import msgspec
import typer

from otel_eval_forwarder.cli.output import JsonOption, note, plain, print_json, print_table, start
from otel_eval_forwarder.cli.selection import AgentOption, SinceOption, UntilOption
from otel_eval_forwarder.results.figures import counted, interval, number, percent, when
from otel_eval_forwarder.settings import PREFIX, Settings

if TYPE_CHECKING:
    from otel_eval_forwarder.results.failures import Failure
    from otel_eval_forwarder.results.funnel import Funnel
    from otel_eval_forwarder.results.rates import Rate

_SETBACKS = 3  # The dashboard has more.


def results(
    agent: AgentOption = None,
    since: SinceOption = None,
    until: UntilOption = None,
    failing: Annotated[
        int,
        typer.Option(
            metavar="N", min=0, max=10_000, help="List the latest N failures; with --json, N in each row."
        ),
    ] = 10,
    json: JsonOption = False,
) -> None:
    """Show each agent's pass rates and failing traces.

    A pass rate and its 95% interval estimate all valid traffic, from the random baseline alone. The diverse
    picks are unusual on purpose, so their rate stands apart. Covers all that is stored unless told, and works
    while `serve` runs.
    """
    settings = start()
    from otel_eval_forwarder.ledger.database import Ledger
    from otel_eval_forwarder.results.failures import failures
    from otel_eval_forwarder.results.funnel import funnel, progress, setbacks
    from otel_eval_forwarder.results.rates import rates
    from otel_eval_forwarder.results.scope import narrowed, parse_range
    from otel_eval_forwarder.results.traffic import traffic

    scope = parse_range(since, until, time.time())
    with closing(Ledger(settings)) as ledger, ledger.read() as db:
        scope = narrowed(db, scope, agent or ())
        seen, picked = traffic(db, scope), progress(db, scope)
        rows = rates(db, scope, seen)
        failed = failures(db, scope, most=failing, each=json)
        troubles = setbacks(db, scope)[:_SETBACKS]
    if json:
        _print_rows(rows, failed)
    elif rows:
        print_rates(rows)
        _print_failures(failed)
    unscored = sorted(seen.keys() - {row.agent for row in rows})
    _note_unscored({name: funnel(seen[name], picked[name]) for name in unscored})
    for one in troubles:
        note(f"{counted(one.picks, 'pick')} {one.state}, such as {one.example}: {one.note}")
    if not seen:
        _note_empty(settings, ranged=bool(since or until))


def print_rates(rows: Sequence["Rate"]) -> None:
    """One table for each agent, which fits a terminal of 80 columns."""
    by_agent = defaultdict(list)
    for row in rows:
        by_agent[row.agent].append(row)
    for agent, some in by_agent.items():
        print_table(
            ("Evaluator", "Pass rate", "95% interval", "n", "Coverage", "Diverse*"),
            (
                (
                    row.evaluator,
                    percent(row.pass_rate),
                    interval(row.low, row.high),
                    number(row.n),
                    percent(row.coverage),
                    f"{percent(row.diverse_pass_rate)} of {row.diverse_n:,}"
                    if row.diverse_n
                    else percent(None),
                )
                for row in some
            ),
            title=f"{agent}: {counted(some[0].valid, 'valid trace')}, "
            f"{percent(some[0].unanswered_share)} of turns unanswered",
        )
        for row in some:
            if row.errored or row.skipped:
                left_out = f"{row.skipped:,} skipped and {row.errored:,} errored"
                typer.echo(plain(f"{row.evaluator}: n leaves out {left_out}."))
        typer.echo()
    typer.echo("* The diverse picks are unusual on purpose, so their rate is not representative.")


def _print_rows(rows: Sequence["Rate"], failed: Sequence["Failure"]) -> None:
    by_row = defaultdict(list)
    for failure in failed:
        by_row[failure.agent, failure.evaluator].append(failure)
    for row in rows:
        print_json(msgspec.structs.asdict(row) | {"failing": by_row[row.agent, row.evaluator]})


def _print_failures(failed: Sequence["Failure"]) -> None:
    if failed:
        typer.secho("\nLatest failures", bold=True)
    for failure in failed:
        score = "" if failure.score is None else f" with {number(failure.score)}"
        typer.echo(f"\n{failure.trace_id}  {when(failure.ended_at)} UTC, {failure.chosen} pick")
        typer.echo("  " + plain(f"{failure.agent} failed {failure.evaluator}{score}"))
        for label, text, width in (
            ("Request", failure.user_text, 160),
            ("Reason", failure.reason, 400),
            ("Report", failure.report_url, None),
        ):
            if text:
                typer.echo(f"  {label + ':':9}{plain(text, width)}")


def _note_unscored(funnels: Mapping[str, "Funnel"]) -> None:
    for agent, funnel in funnels.items():
        if not funnel.valid:
            cause = "The dashboard shows each refusal and its fix."
        elif funnel.under_way:
            cause = f"{counted(funnel.under_way, 'pick')} still on the way to a score."
        elif funnel.dry_run:
            cause = f"A dry run sends nothing: set FOUNDRY_PROJECT_ENDPOINT, and leave {PREFIX}DRY_RUN unset."
        elif funnel.chosen:
            cause = "No pick was judged. The dashboard shows why, and `check` tests the set-up."
        else:
            cause = "The budget or the daily limit allowed no pick."
        unanswered = f", {percent(funnel.unanswered_share)} of turns unanswered" if funnel.unanswered else ""
        note(
            f"{agent} has no scores: {funnel.received:,} received, {funnel.valid:,} valid, "
            f"{funnel.chosen:,} chosen{unanswered}. {cause}"
        )


def _note_empty(settings: Settings, *, ranged: bool) -> None:
    from otel_eval_forwarder.intake.view import open_tallies

    if ranged:
        note("No window has closed in that range. Leave out --since and --until to see all that is stored.")
    elif waiting := sum(tally.traces for tally in open_tallies(settings.state_dir)):
        note(f"No results yet. The open window has {counted(waiting, 'trace')}: `flush` makes its picks now.")
    else:
        place = "the database" if settings.database_url else settings.state_dir
        note(
            f"No results yet in {place}. Run `serve` and point an agent's OTLP exporter at it. "
            f"If it is running, give this command the same {PREFIX}STATE_DIR or {PREFIX}DATABASE_URL."
        )
