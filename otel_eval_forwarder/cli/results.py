"""`results`: each agent's pass rates, and its failing turns."""

import time
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from typing import TYPE_CHECKING, Annotated

import msgspec
import typer

from otel_eval_forwarder.cli.output import (
    JsonOption,
    note,
    open_report,
    plain,
    print_json,
    print_table,
    start,
)
from otel_eval_forwarder.results.formatting import counted, interval, number, percent, when
from otel_eval_forwarder.settings import PREFIX, Settings

AgentOption = Annotated[
    list[str] | None,
    typer.Option(
        "--agent", metavar="NAME", help="Only this agent; may be repeated. A name alone covers every version."
    ),
]
SinceOption = Annotated[
    str | None,
    typer.Option(
        metavar="TIME",
        help="Only windows that end after this: an age (24h, 7d), or a UTC date or time (2026-03-01T14:30).",
    ),
]
UntilOption = Annotated[
    str | None,
    typer.Option(metavar="TIME", help="Only windows that start before this, written the same way."),
]


if TYPE_CHECKING:
    from otel_eval_forwarder.results.failures import Failures
    from otel_eval_forwarder.results.funnel import Funnel
    from otel_eval_forwarder.results.rates import Rate
    from otel_eval_forwarder.results.reviews import Agreement

_SETBACKS = 3  # The dashboard has more.


def results(
    agent: AgentOption = None,
    since: SinceOption = None,
    until: UntilOption = None,
    failing: Annotated[
        int,
        typer.Option(
            metavar="N",
            min=0,
            max=10_000,
            help="List the latest N failing turns; with --json, N in each row.",
        ),
    ] = 10,
    evaluator: Annotated[str | None, typer.Option(metavar="NAME", help="Only this evaluator.")] = None,
    search: Annotated[
        str,
        typer.Option(metavar="WORDS", help="List only failures whose request, answer or reason has them."),
    ] = "",
    mix_judges: Annotated[
        bool, typer.Option("--mix-judges", help="Give one rate over all judges, models and rubric versions.")
    ] = False,
    json: JsonOption = False,
) -> None:
    """Show each agent's pass rates and failing turns.

    A pass rate and its 95% interval estimate all valid traffic, from the random baseline alone. The diverse
    picks are unusual on purpose, so their rate stands apart. Covers all that is stored unless told, and works
    while `serve` runs.
    """
    settings = start()
    from otel_eval_forwarder.results.failures import failures
    from otel_eval_forwarder.results.findings import by_kind, findings
    from otel_eval_forwarder.results.funnel import funnel, progress, setbacks
    from otel_eval_forwarder.results.rates import rates
    from otel_eval_forwarder.results.reviews import agreement
    from otel_eval_forwarder.results.scope import narrowed, parse_range
    from otel_eval_forwarder.results.scores import stored_evaluator
    from otel_eval_forwarder.results.traffic import traffic
    from otel_eval_forwarder.selection.limits import today

    scope = parse_range(since, until, time.time())
    with open_report(settings) as ledger, ledger.read() as db:
        scope, evaluator = narrowed(db, scope, agent or ()), evaluator and stored_evaluator(db, evaluator)
        seen, picked = traffic(db, scope), progress(db, scope)
        rows = rates(db, scope, mixed=mix_judges)
        shown = [row for row in rows if evaluator in (None, row.evaluator)]
        if json:
            for row in shown:
                own = replace(scope, agents=(row.agent,))
                failed = failures(db, own, most=failing * row.current, evaluator=row.evaluator, search=search)
                agreed = next((a for a in agreement(db, own) if a.evaluator == row.evaluator), None)
                print_json(msgspec.structs.asdict(row) | {"agreement": agreed, "failing": failed.rows})
        elif shown:
            print_rates(shown)
            print_agreement([a for a in agreement(db, scope) if evaluator in (None, a.evaluator)])
            print_failures(
                "Latest failures", failures(db, scope, most=failing, evaluator=evaluator, search=search)
            )
        troubles, stopped = setbacks(db, scope)[:_SETBACKS], today(db, settings, time.time()).stopped
        open_findings = by_kind(findings(db, scope.agents))
    if open_findings:
        note(f"{counted(len(open_findings), 'finding')} open: `findings` says what is broken.")
    if stopped:
        note(stopped)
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
        judges = Counter(row.evaluator for row in some)
        names = [f"{r.evaluator} ({r.criteria})" if judges[r.evaluator] > 1 else r.evaluator for r in some]
        first = some[0]
        refused = f", {first.refused:,} refused ({percent(first.refused_share)})" if first.refused else ""
        print_table(
            ("Evaluator", "Pass rate", "95% interval", "n", "Coverage", "Diverse*"),
            (
                (
                    name,
                    percent(row.pass_rate),
                    interval(row.low, row.high),
                    number(row.n),
                    percent(row.coverage),
                    f"{percent(row.diverse_pass_rate)} of {row.diverse_n:,}"
                    if row.diverse_n
                    else percent(None),
                )
                for name, row in zip(names, some, strict=True)
            ),
            title=f"{agent}: {counted(first.valid, 'valid turn')}{refused}, "
            f"{percent(first.unanswered_share)} of turns unanswered",
        )
        for name, row in zip(names, some, strict=True):
            if row.errored or row.skipped:
                typer.echo(
                    plain(f"{name}: n leaves out {row.skipped:,} skipped and {row.errored:,} errored.")
                )
        if first.refused:
            typer.echo("No rate covers the refused turns. The dashboard gives each cause and its fix.")
        typer.echo()
    typer.echo("* The diverse picks are unusual on purpose, so their rate is not representative.")


def print_agreement(rows: Sequence["Agreement"]) -> None:
    if rows:
        typer.echo()
        print_table(
            ("Evaluator", "People agree", "Fails overturned", "Passes overturned"),
            (
                (
                    row.evaluator,
                    f"{percent(row.share)} of {row.reviewed:,}",
                    f"{row.fails_overturned:,} of {row.fails_reviewed:,}",
                    f"{row.passes_overturned:,} of {row.passes_reviewed:,}",
                )
                for row in rows
            ),
            title="Reviews, which do not change the pass rates",
        )


def print_failures(title: str, failed: "Failures") -> None:
    turns = [list(some) for _, some in groupby(failed.rows, lambda failure: failure.turn_id)]
    if turns:
        typer.secho(f"\n{title} ({len(turns):,} of {counted(failed.total, 'turn')})", bold=True)
    for some in turns:
        first = some[0]
        span = "" if first.turn_id == first.trace_id else f" span {first.span_id}"
        typer.echo(f"\n{first.trace_id}{span}  {when(first.ended_at)} UTC, {first.chosen} pick")
        print_field("Request", first.user_text, 160)
        print_field("Answer", first.answer, 160)
        for failure in some:
            score = "" if failure.score is None else f" with {number(failure.score)}"
            how = " on review" if failure.review and failure.review.judge_verdict != "fail" else score
            typer.echo("  " + plain(f"{failure.agent} failed {failure.evaluator}{how}"))
            print_field("Reason", failure.reason, 400)
            print_field("Note", failure.review.note if failure.review else None, 400)
        print_field("Report", first.report_url)


def print_field(label: str, text: str | None, width: int | None = None) -> None:
    if text:
        typer.echo(f"  {label + ':':9}{plain(text, width)}")


def _note_unscored(funnels: Mapping[str, "Funnel"]) -> None:
    for agent, funnel in funnels.items():
        if not funnel.valid:
            cause = "The dashboard shows each refusal and its fix."
        elif funnel.under_way:
            cause = f"{counted(funnel.under_way, 'pick')} still on the way to a score."
        elif funnel.dry_run:
            cause = (
                f"A dry run sends nothing: set FOUNDRY_PROJECT_ENDPOINT, or {PREFIX}JUDGE=local with "
                f"{PREFIX}JUDGE_URL, and leave {PREFIX}DRY_RUN unset."
            )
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
        note(f"No results yet. The open window has {counted(waiting, 'turn')}: `flush` makes its picks now.")
    else:
        place = "the database" if settings.database_url else settings.state_dir
        note(
            f"No results yet in {place}. Run `serve` and point an agent's OTLP exporter at it. "
            f"If it is running, give this command the same {PREFIX}STATE_DIR or {PREFIX}DATABASE_URL."
        )
