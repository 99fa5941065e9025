"""`spending`, `pause` and `resume`."""

from typing import TYPE_CHECKING, Annotated

import typer

from otel_eval_forwarder.cli.output import JsonOption, note_fault, plain, print_json, print_table, start
from otel_eval_forwarder.settings import PREFIX, Settings

if TYPE_CHECKING:
    from otel_eval_forwarder.selection.limits import Today


def spending(
    days: Annotated[
        int, typer.Option("--days", min=1, max=31, help="How many UTC days, ending with today.")
    ] = 7,
    as_json: JsonOption = False,
) -> None:
    """Show what is left today, and what the judge has cost.

    Costs are by day, agent, evaluator and failure found, and are projected for the month.
    """
    settings = start()
    from otel_eval_forwarder.ledger.database import ledger_in_use
    from otel_eval_forwarder.model.windows import DAY_SECONDS
    from otel_eval_forwarder.results import spending as spent
    from otel_eval_forwarder.results.scope import Scope
    from otel_eval_forwarder.selection.limits import today

    with ledger_in_use(settings) as ledger, ledger.read() as db:
        now = ledger.now()
        scope = Scope(since=(now // DAY_SECONDS - days + 1) * DAY_SECONDS)
        note_fault(db)
        state, month, by_day = (
            today(db, settings, now),
            spent.month(db, settings, now),
            spent.days(db, settings, now, days),
        )
        agents, evaluators = spent.by_agent(db, settings, scope), spent.by_evaluator(db, settings, scope)
    if as_json:
        print_json(
            {
                "today": state,
                "month": month,
                "days": by_day,
                "agents": agents,
                "evaluators": evaluators,
                "currency": settings.currency,
            }
        )
        return

    def money(amount: float | None) -> str:
        return "" if amount is None else settings.money(amount)

    for line in _account(state, settings):
        typer.echo(plain(line))
    if month.cost is None:
        typer.echo(
            f"This month: {month.tokens:,} tokens, and {month.projected_tokens:,} by its end at this rate."
        )
        typer.echo(f"For costs, set {PREFIX}INPUT_PRICE and {PREFIX}OUTPUT_PRICE.\n")
    else:
        typer.echo(
            plain(
                f"This month: {money(month.cost)}, and {money(month.projected_cost)} by its end at this rate."
            )
            + "\n"
        )
    print_table(
        ("Day", "Turns", "Tokens", "Cost", "Dry run"),
        [(d.day, d.traces, f"{d.tokens:,}", money(d.cost), d.dry_run or None) for d in by_day],
    )
    if agents:
        typer.echo()
        print_table(
            (
                "Agent",
                "Picks",
                "Tokens",
                "Cost",
                "Failures found",
                "Cost of each",
                "Cut by a limit",
                "Dry run",
            ),
            [
                (
                    a.agent,
                    a.picks,
                    f"{a.tokens:,}",
                    money(a.cost),
                    a.failures,
                    money(a.cost_per_failure),
                    a.limited or None,
                    a.dry_run or None,
                )
                for a in agents
            ],
        )
    if evaluators:
        typer.echo()
        print_table(
            ("Evaluator", "Tokens", "Cost"),
            [(e.evaluator, f"{e.tokens:,}", money(e.cost)) for e in evaluators],
        )


def _account(today: "Today", settings: Settings) -> list[str]:
    lines = [
        f"Today (UTC): {today.sent} turns sent, {today.waiting} waiting, "
        f"{today.left} left of {settings.daily_limit}.",
        today.stopped,
    ]
    if not settings.sending:
        lines.append(f"These settings make a dry run, which would have sent {today.dry_run} turns today.")
    elif today.left and today.left_by != "daily_limit":
        lines.append(f"What is left is what the rest of {today.left_by.setting} is estimated to buy.")
    if today.paced:
        lines.append("Half of the limit is used, so the rest is spread over the day's remaining windows.")
    if today.unconfirmed:
        lines.append(
            f"{today.unconfirmed} more count against the limit, but the judge may not have taken them."
        )
    if today.manual:
        lines.append(f"Your own commands had {today.manual} more judged, outside the limits.")
    of_limit = "" if settings.daily_token_limit is None else f" of {settings.daily_token_limit:,}"
    cached = f" ({today.cached_tokens:,} cached)" if today.cached_tokens else ""
    reserved = f", and {today.reserved_tokens:,} reserved for open runs" if today.reserved_tokens else ""
    lines.append(f"Tokens: {today.tokens:,}{cached}{of_limit}{reserved}.")
    if today.unreported:
        lines.append(
            f"That includes an estimate for {today.unreported} turns whose tokens were not reported."
        )
    if today.cost is not None:
        limit = (
            "" if settings.daily_cost_limit is None else f" of {settings.money(settings.daily_cost_limit)}"
        )
        to_come = f", and about {settings.money(today.open_cost)} reserved" if today.open_cost else ""
        lines.append(f"Cost: {settings.money(today.cost)}{limit}{to_come}.")
    return [line for line in lines if line]


# `pause` and `resume`

_REASON_LENGTH = 500


def pause(
    reason: Annotated[str, typer.Option("--reason", help="Why. It is shown wherever spending is.")] = "",
    as_json: JsonOption = False,
) -> None:
    """Stop all spending at once, on every replica and across restarts.

    Sampling goes on, and its picks wait for `resume`. Runs that are already open are followed to their end.
    """
    settings = start()
    from otel_eval_forwarder.ledger import spending as switch
    from otel_eval_forwarder.ledger.database import ledger_in_use

    with ledger_in_use(settings) as ledger, ledger.write() as db:
        paused = switch.pause(db, plain(reason, _REASON_LENGTH), ledger.now())
    if as_json:
        print_json(paused.reply)
    else:
        typer.echo(plain(paused.note))


def resume(
    discard: Annotated[
        bool, typer.Option("--discard", help="Never send the picks that have waited.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Restart spending. The picks that have waited are sent, within the daily limits."""
    settings = start()
    from otel_eval_forwarder.ledger import spending as switch
    from otel_eval_forwarder.ledger.database import ledger_in_use

    with ledger_in_use(settings) as ledger, ledger.write() as db:
        resumed = switch.resume(db, ledger.now(), discard=discard)
    if as_json:
        print_json(resumed)
    elif not resumed["was_paused"]:
        typer.echo("Spending was not paused. Nothing has changed.")
    elif discard:
        typer.echo(f"Resumed. {resumed['discarded']} waiting picks were discarded.")
    else:
        typer.echo(f"Resumed. {resumed['waiting']} waiting picks will be sent, within the daily limits.")
