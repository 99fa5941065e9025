"""Runs a purge from the command line: on the stores themselves, or through the sidecar that holds them."""

from contextlib import closing
from pathlib import Path

import msgspec

from otel_eval_forwarder import state
from otel_eval_forwarder.admin.client import post
from otel_eval_forwarder.erasure.erasers import LedgerEraser, Receipt, ReplicaEraser, receipt_for
from otel_eval_forwarder.erasure.recovery import Recovered, recover
from otel_eval_forwarder.erasure.targets import PurgeTarget
from otel_eval_forwarder.errors import UsageError
from otel_eval_forwarder.intake.file import FILE_NAME
from otel_eval_forwarder.intake.intake import Intake
from otel_eval_forwarder.ledger.database import Ledger, ledger_in_use
from otel_eval_forwarder.ledger.erasures import Erasure, recorded
from otel_eval_forwarder.metrics import Metrics
from otel_eval_forwarder.model.windows import Clock
from otel_eval_forwarder.relay.queue import Queue
from otel_eval_forwarder.settings import Settings


def erase(settings: Settings, target: PurgeTarget) -> Receipt:
    if not (settings.state_dir / FILE_NAME).is_file():  # An operator may have only the fleet's database.
        with ledger_in_use(settings) as ledger:
            eraser = LedgerEraser(settings, ledger, ledger.now)
            return eraser.receipt(eraser.begin(target), target)
    try:
        with (
            state.exclusive(settings.state_dir),
            closing(Ledger(settings, holds_state=True)) as ledger,
            closing(Queue(settings, metrics := Metrics())) as queue,
            closing(Intake(settings, metrics, Clock(ledger.now), queue)) as intake,
        ):
            eraser = ReplicaEraser(settings, intake, queue, ledger, ledger.now)
            return eraser.receipt(eraser.purge(target), target)
    except state.StateInUseError:
        return msgspec.convert(
            post(settings, "/purge", {"kind": target.kind, "value": target.value}), Receipt
        )


def recover_backup(settings: Settings, receipts: Path | None) -> Recovered:
    purges = _purges_in(receipts) if receipts else None
    with ledger_in_use(settings) as ledger, state.exclusive(settings.state_dir):
        return recover(settings, ledger, purges)


class _KeptReceipt(msgspec.Struct):
    erasure: Erasure


def _purges_in(path: Path) -> list[Erasure]:
    try:
        text = path.read_text(encoding="utf-8-sig")
        return [one.erasure for one in msgspec.json.Decoder(_KeptReceipt).decode_lines(text)]
    except (OSError, UnicodeError, msgspec.MsgspecError) as error:
        raise UsageError(
            f"Nothing was done: {path} must hold what `purge --json` or `purge --receipts --json` printed, "
            f"in UTF-8 ({error}). Without that, use --erase-content."
        ) from None


def earlier_receipts(settings: Settings) -> list[Receipt]:
    with ledger_in_use(settings) as ledger, ledger.read() as db:
        return [receipt_for(db, settings, erasure) for erasure in recorded(db)]
