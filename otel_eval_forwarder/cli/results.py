"""`results`: each agent's pass rates, and its failing turns."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from typing import TYPE_CHECKING, Annotated

import msgspec
import typer
from msgspec.structs import asdict

from otel_eval_forwarder.cli.output import (
    JsonOption,
    note,
    open_report,
    plain,
    print_json,
    print_table,
    start,
)
from otel_eval_forwarder.errors import UsageError
from otel_eval_forwarder.model.criteria import Level
from otel_eval_forwarder.model.labels import VERSION
from otel_eval_forwarder.results.formatting import (
    FIGURES,
    counted,
    figure,
    interval,
    number,
    percent,
    points,
    when,
)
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
    from sqlalchemy import Connection

    from otel_eval_forwarder.results.failures import Failures
    from otel_eval_forwarder.results.funnel import Funnel
    from otel_eval_forwarder.results.rates import JointRate, Rate, Report
    from otel_eval_forwarder.results.review_queue import ReviewedRate
    from otel_eval_forwarder.results.reviews import Agreement
    from otel_eval_forwarder.results.scope import Scope

_SETBACKS = 3  # The dashboard has more.
_COLUMNS = ("Evaluator", "Pass rate", "95% interval", "n", "Coverage")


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
    by: Annotated[
        str | None,
        typer.Option(
            metavar="LABEL",
            help="A row for each value of version, model, environment, tool or a label of your own.",
        ),
    ] = None,
    total: Annotated[bool, typer.Option("--total", help="Add up each agent's versions.")] = False,
    search: Annotated[
        str,
        typer.Option(metavar="WORDS", help="List only failures whose request, answer or reason has them."),
    ] = "",
    mix_judges: Annotated[
        bool, typer.Option("--mix-judges", help="Give one rate over all of an evaluator's criteria.")
    ] = False,
    details: Annotated[
        bool,
        typer.Option("--details", help="Also show each rate's criteria, and the picks that are not random."),
    ] = False,
    json: JsonOption = False,
) -> None:
    """Show each agent's pass rates and failing turns.

    A pass rate and its 95% interval estimate all valid traffic, from the random baseline. Covers all that is
    stored unless told, and works while `serve` runs.
    """
    settings = start()
    from otel_eval_forwarder.results.findings import findings
    from otel_eval_forwarder.results.funnel import funnel, progress, setbacks
    from otel_eval_forwarder.results.rates import reports, without_version
    from otel_eval_forwarder.results.review_queue import reviewed_rates
    from otel_eval_forwarder.results.scope import parse_range
    from otel_eval_forwarder.results.scores import stored_evaluator
    from otel_eval_forwarder.results.traffic import traffic
    from otel_eval_forwarder.selection.limits import today

    now = time.time()
    scope = parse_range(since, until, now)
    with open_report(settings) as ledger, ledger.read() as db:
        scope, label, version = asked_for(db, scope, agent or (), by)
        evaluator = evaluator and stored_evaluator(db, evaluator)
        name_of = without_version if total or label else str
        seen, picked = traffic(db, scope), progress(db, scope)
        found = [
            one
            for level in Level
            for one in reports(
                db, replace(scope, level=level), now, name_of=name_of, label=label, mixed=mix_judges
            )
        ]
        shown = [
            msgspec.structs.replace(one, rates=[r for r in one.rates if evaluator in (None, r.evaluator)])
            for one in found
            if version in (None, one.value)
        ]
        scopes = [
            replace(scope, agents=tuple(key for key in seen if name_of(key) == one.agent), level=one.level)
            for one in shown
        ]
        if json:
            for one, own in zip(shown, scopes, strict=True):
                _print_rows(db, own, one, failing, search)
        elif label:
            print_slices(shown, details=details)
        elif any(one.rates for one in shown):
            print_reports(shown, details=details)
            _print_reviewed_rates(
                [
                    (one.agent if one.level is Level.TURN else f"{one.agent} (conversations)", rate)
                    for one, own in zip(shown, scopes, strict=True)
                    for rate in reviewed_rates(db, own)
                    if evaluator in (None, rate.evaluator)
                ]
            )
            _print_picks(db, scope, evaluator, failing, search)
        _print_feedback(db, scope, json=json)
        troubles, stopped = setbacks(db, scope)[:_SETBACKS], today(db, settings, now).stopped
        open_findings = findings(db, scope.agents)
    scored = {one.agent for one in found if one.rates}
    if not json and len({without_version(name) for name in scored}) < len(scored):
        note("`--total` adds up an agent's versions, and `--by version` sets them side by side.")
    if open_findings:
        note(f"{counted(len(open_findings), 'finding')} open: `findings` says what is broken.")
    if stopped:
        note(stopped)
    unscored = sorted(key for key in seen if name_of(key) not in scored)
    _note_unscored({name: funnel(seen[name], picked[name]) for name in unscored})
    for lost in troubles:
        note(f"{counted(lost.picks, 'pick')} {lost.state}, such as {lost.example}: {lost.note}")
    if not seen:
        _note_empty(settings, ranged=bool(since or until))


def asked_for(
    db: "Connection", scope: "Scope", names: Sequence[str], by: str | None
) -> tuple["Scope", str | None, str | None]:
    """The scope of the named agents, the label to slice by, and a version that only its label tells apart."""
    from otel_eval_forwarder.results.scope import narrowed
    from otel_eval_forwarder.results.slices import named_version, stored_label

    named = [named_version(db, name) for name in names]
    scope = narrowed(db, scope, [name for name, _ in named])
    label = None if by is None else stored_label(db, scope, by)
    if not (version := next((version for _, version in named if version), None)):
        return scope, label, None
    if len(named) > 1 or label not in (None, VERSION):
        raise UsageError(f"Version {version} is a service.version, and takes no other --agent or --by.")
    return scope, VERSION, version


def _print_rows(db: "Connection", scope: "Scope", report: "Report", failing: int, search: str) -> None:
    """A JSON row for each rate. A slice that no evaluator has scored still has one, for its other figures."""
    from otel_eval_forwarder.results.failures import failures
    from otel_eval_forwarder.results.feedback import total_feedback
    from otel_eval_forwarder.results.review_queue import reviewed_rates
    from otel_eval_forwarder.results.reviews import agreement

    agreed = {one.criteria_id: one for one in agreement(db, scope, every=True)}
    label = (report.label, report.value or "") if report.label else None
    reviewed = {} if label else {one.criteria_id: one for one in reviewed_rates(db, scope)}
    feedback = total_feedback(db, scope) if report.level == Level.TURN and not label else None
    for rate in report.rates:
        most = failing * rate.current
        failed = failures(db, scope, most=most, evaluator=rate.evaluator, search=search, label=label)
        criteria_id = rate.criteria_id or ""
        more = {
            "agreement": agreed.get(criteria_id),
            "reviewed_rate": reviewed.get(criteria_id),
            "feedback": feedback,
            "failing": failed.rows,
        }
        print_json(asdict(rate) | {"all_evaluators": report.all_evaluators} | more)
    if label and not report.rates:
        row = asdict(report) | {"evaluator": None, "pass_rate": None, "low": None, "high": None, "n": 0}
        print_json({field: value for field, value in row.items() if field != "rates"})


def _print_feedback(db: "Connection", scope: "Scope", *, json: bool) -> None:
    from otel_eval_forwarder.results.feedback import feedback_by_agent, unmet

    for name, given in () if json else feedback_by_agent(db, scope).items():
        typer.echo("\n" + plain(f"{name}: {' '.join(given.sentences)}"))
    for some in unmet(db, scope):
        note(f"{counted(some.turns, 'requested turn')} not judged, such as {some.example}. {some.hint}")


def print_reports(found: Sequence["Report"], *, details: bool = False) -> None:
    """One table for each agent that has scores, which fits a terminal of 80 columns."""
    for place, report in enumerate(one for one in found if one.rates):
        turns, joint = report.all_turns, report.all_evaluators
        refused = f", {turns.refused:,} refused ({percent(turns.refused_share)})" if turns.refused else ""
        of_turns = report.level is Level.TURN
        valid = counted(turns.valid, "valid turn" if of_turns else "whole conversation")
        unanswered = f", {percent(turns.unanswered_share)} of turns unanswered" if of_turns else ""
        typer.echo("\n" * bool(place), nl=False)
        print_table(
            _COLUMNS,
            ((name, *_cells(rate)) for name, rate in _named_rates(report)),
            title=f"{report.agent}: {valid}{refused}{unanswered}",
        )
        if joint and joint.change is not None:
            _say(
                f"In the last 7 days {percent(joint.this_week)} passed every evaluator: "
                f"{points(joint.change)} points on the week before "
                f"({points(joint.change_low or 0)} to {points(joint.change_high or 0)})."
            )
        _print_notes([report], details=details)


def print_slices(found: Sequence["Report"], *, details: bool) -> None:
    """For each agent, its values' pass rates and then what is known of all their turns."""
    for place, ((agent, level), group) in enumerate(groupby(found, lambda one: (one.agent, one.level))):
        some = list(group)
        label, values = some[0].label or "", [one.value or "(none)" for one in some]
        typer.echo("\n" * bool(place), nl=False)
        if rows := [
            ("" if row else value, name, *_cells(rate))
            for value, one in zip(values, some, strict=True)
            for row, (name, rate) in enumerate(_named_rates(one))
        ]:
            print_table(
                (label, *_COLUMNS),
                rows,
                f"{agent}{'' if level is Level.TURN else ', whole conversations,'} by {label}",
            )
            typer.echo()
        known = [name for name in FIGURES if any(getattr(one.all_turns, name) is not None for one in some)]
        print_table(
            (label, f"{level.capitalize()}s", *(FIGURES[name] for name in known)),
            (
                (value, number(one.all_turns.turns), *(figure(getattr(one.all_turns, n), n) for n in known))
                for value, one in zip(values, some, strict=True)
            ),
            title=f"All {level}s of {agent}, judged or not",
        )
        _print_notes(some, details=details)


def _named_rates(report: "Report") -> list[tuple[str, "Rate | JointRate"]]:
    named: list[tuple[str, Rate | JointRate]] = [(_name(rate), rate) for rate in report.rates]
    if named and (joint := report.all_evaluators) and len(joint.evaluators) > 1:
        named.insert(0, ("(every evaluator)", joint))
    return named


def _name(rate: "Rate") -> str:
    return rate.evaluator if rate.current else f"{rate.evaluator} (earlier)"


def _cells(rate: "Rate | JointRate") -> tuple[str, ...]:
    return percent(rate.pass_rate), interval(rate.low, rate.high), number(rate.n), percent(rate.coverage)


def _print_notes(found: Sequence["Report"], *, details: bool) -> None:
    """What one agent's rates leave out, and their criteria where those have changed."""
    for one in found:
        turns, where = one.all_turns, f"{one.value or '(none)'}, " if one.label else ""
        for rate in one.rates:
            name = where + _name(rate)
            if rate.errored or rate.skipped:
                _say(f"{name}: n leaves out {rate.skipped:,} skipped and {rate.errored:,} errored.")
            if details and rate.diverse_n:
                _say(
                    f"{name}: {percent(rate.diverse_pass_rate)} of {rate.diverse_n:,} other picks pass. "
                    "They are unusual on purpose, so that is not representative."
                )
        if turns.refused:
            lost = "refused" if one.level is Level.TURN else "lost a turn"
            _say(f"{where}{turns.refused:,} {lost}, which no rate covers. The dashboard gives the fix.")
        if turns.stands_for:
            _say(
                f"{where}{turns.turns:,} came of about {turns.stands_for:,}: the application sampled its "
                "traces, so each is weighed by what it stands for."
            )
    rates = {rate.criteria_id: rate for one in found for rate in one.rates}.values()
    changed = {rate.evaluator for rate in rates if not rate.current}
    for rate in rates:
        if rate.criteria_began_at and (details or rate.evaluator in changed):
            words = f": “{plain(rate.rubric, None if details else 100)}”" if rate.rubric else "."
            _say(f"{_name(rate)}: from {when(rate.criteria_began_at)} UTC, judged by {rate.criteria}{words}")


def _say(text: str) -> None:
    typer.echo(plain(text))


def _print_reviewed_rates(rows: Sequence[tuple[str, "ReviewedRate"]]) -> None:
    from otel_eval_forwarder.results.review_queue import MIN_REVIEWS

    if rows:
        typer.echo()
        print_table(
            ("Agent", "Evaluator", "People", "95% interval", "Judge", "Reviews", "Coverage"),
            (
                (
                    agent,
                    rate.evaluator,
                    percent(rate.pass_rate),
                    interval(rate.low, rate.high),
                    percent(rate.judge_pass_rate),
                    f"{rate.n:,}" if rate.n >= MIN_REVIEWS else f"{rate.n} of {MIN_REVIEWS}",
                    percent(rate.coverage),
                )
                for agent, rate in rows
            ),
            title="The pass rate as people would give it, from random reviews",
        )


def _print_picks(db: "Connection", scope: "Scope", evaluator: str | None, failing: int, search: str) -> None:
    """The reviews and the latest failures of turns, and then those of conversations."""
    from otel_eval_forwarder.results.failures import failures
    from otel_eval_forwarder.results.reviews import agreement

    for own in (replace(scope, level=level) for level in Level):
        print_agreement([a for a in agreement(db, own) if evaluator in (None, a.evaluator)], own.level)
        failed = failures(db, own, most=failing, evaluator=evaluator, search=search)
        print_failures("Latest failures", failed, own.level)


def print_agreement(rows: Sequence["Agreement"], level: Level = Level.TURN) -> None:
    whose = "" if level is Level.TURN else " of conversations"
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
            title=f"All reviews{whose}, random or not",
        )


def print_failures(title: str, failed: "Failures", level: Level = Level.TURN) -> None:
    turns = [list(some) for _, some in groupby(failed.rows, lambda failure: failure.turn_id)]
    if turns:
        typer.secho(f"\n{title} ({len(turns):,} of {counted(failed.total, level)})", bold=True)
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
