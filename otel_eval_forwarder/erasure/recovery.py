"""Makes a restored backup safe to run on. It knows nothing of what was billed or purged after it was made."""

from collections.abc import Sequence
from dataclasses import dataclass

from sqlalchemy import true

from otel_eval_forwarder.erasure.erasers import LedgerEraser
from otel_eval_forwarder.errors import ForwarderError
from otel_eval_forwarder.intake import file as intake_file
from otel_eval_forwarder.ledger import conversations, erasures, jobs, shortlists, spending
from otel_eval_forwarder.ledger.database import Ledger
from otel_eval_forwarder.ledger.erasures import Erasure
from otel_eval_forwarder.relay import queue
from otel_eval_forwarder.settings import Settings

_PAUSE_REASON = "A backup was restored, so what was spent today is unknown"


@dataclass(frozen=True)
class Recovered:
    dropped_picks: int
    """Picks that waited for a judge."""
    repeated_purges: int
    erased: int
    """How many traces lost their content."""


def recover(settings: Settings, ledger: Ledger, purges: Sequence[Erasure] | None) -> Recovered:
    """With no list of purges, all content is erased. The caller holds the state directory."""
    if ledger.shared and ledger.is_in_use():
        raise ForwarderError("A replica is running on this database. Stop them all, and wait 10 s.")
    with ledger.write() as db:
        spending.pause(db, _PAUSE_REASON, ledger.now())
        dropped = jobs.end_restored(db, ledger.now())
        shortlists.drop_offers(db)
        conversations.lose(db, true())
        known = {one.id for one in erasures.recorded(db)}
    for name in (intake_file.FILE_NAME, queue.FILE_NAME):
        for path in settings.state_dir.glob(f"{name}*"):
            path.unlink()
    eraser = LedgerEraser(settings, ledger, ledger.now)
    later = {one.id: one for one in purges or () if one.id not in known}.values()
    found = [eraser.erase_everything()] if purges is None else map(eraser.carry_out, later)
    return Recovered(dropped, len(later), len(set[str]().union(*(one.with_content for one in found))))
