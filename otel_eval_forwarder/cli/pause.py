"""`pause` and `resume`"""

import time
from contextlib import closing
from typing import TYPE_CHECKING, Annotated

import typer

from otel_eval_forwarder.cli.output import JsonOption, plain, print_json, start
from otel_eval_forwarder.errors import ForwarderError
from otel_eval_forwarder.settings import PREFIX, Settings

if TYPE_CHECKING:
    from otel_eval_forwarder.ledger.database import Ledger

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

    with closing(_ledger(settings)) as ledger, ledger.write() as db:
        paused = switch.pause(db, plain(reason, _REASON_LENGTH), time.time())
    if as_json:
        print_json({"paused": True, "reason": paused.reason})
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
    from otel_eval_forwarder.ledger.picks import unsent

    with closing(_ledger(settings)) as ledger, ledger.write() as db:
        was_paused = switch.current(db) is not None
        discarded, waiting = switch.resume(db, time.time(), discard=discard), unsent(db)
    if as_json:
        print_json({"paused": False, "was_paused": was_paused, "waiting": waiting, "discarded": discarded})
    elif not was_paused:
        typer.echo("Spending was not paused. Nothing has changed.")
    elif discard:
        typer.echo(f"Resumed. {discarded} waiting picks were discarded.")
    else:
        typer.echo(f"Resumed. {waiting} waiting picks will be sent, within the daily limits.")


def _ledger(settings: Settings) -> "Ledger":
    """A pause in the wrong place would stop nothing, and look as if it had."""
    from otel_eval_forwarder.ledger.database import Ledger, is_stored

    if not is_stored(settings):
        raise ForwarderError(
            f"{settings.state_dir} holds no ledger. Give this command the sidecar's {PREFIX}STATE_DIR or "
            f"{PREFIX}DATABASE_URL."
        )
    return Ledger(settings)
