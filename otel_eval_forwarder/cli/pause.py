"""`pause` and `resume`"""

import time
from typing import Annotated

import typer

from otel_eval_forwarder.cli.output import JsonOption, plain, print_json, start

_REASON_LENGTH = 500


def pause(
    reason: Annotated[str, typer.Option("--reason", help="Why. It is shown wherever spending is.")] = "",
    as_json: JsonOption = False,
) -> None:
    """Stop all spending at once, on every replica and across restarts.

    Sampling goes on, and its picks wait for `resume`. Runs that are already open are followed to their end.
    """
    settings = start()
    from otel_eval_forwarder.ledger import pause as switch
    from otel_eval_forwarder.ledger.database import ledger_in_use

    with ledger_in_use(settings) as ledger, ledger.write() as db:
        paused = switch.pause(db, plain(reason, _REASON_LENGTH), time.time())
    if as_json:
        print_json(paused.reply)
    else:
        typer.echo(paused.note)


def resume(
    discard: Annotated[
        bool, typer.Option("--discard", help="Never send the picks that have waited.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Restart spending. The picks that have waited are sent, within the daily limits."""
    settings = start()
    from otel_eval_forwarder.ledger import pause as switch
    from otel_eval_forwarder.ledger.database import ledger_in_use

    with ledger_in_use(settings) as ledger, ledger.write() as db:
        resumed = switch.resume(db, time.time(), discard=discard)
    if as_json:
        print_json(resumed)
    elif not resumed["was_paused"]:
        typer.echo("Spending was not paused. Nothing has changed.")
    elif discard:
        typer.echo(f"Resumed. {resumed['discarded']} waiting picks were discarded.")
    else:
        typer.echo(f"Resumed. {resumed['waiting']} waiting picks will be sent, within the daily limits.")
