"""Runs a purge from the command line: on the stores themselves, or through the sidecar that holds them."""

from contextlib import closing

import msgspec

from otel_eval_forwarder import state
from otel_eval_forwarder.admin.client import post
from otel_eval_forwarder.erasure.erasers import LedgerEraser, Receipt, ReplicaEraser, receipt_for
from otel_eval_forwarder.erasure.targets import PurgeTarget
from otel_eval_forwarder.intake.file import FILE_NAME
from otel_eval_forwarder.intake.intake import Intake
from otel_eval_forwarder.ledger.database import Ledger, ledger_in_use
from otel_eval_forwarder.ledger.erasures import recorded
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


def earlier_receipts(settings: Settings) -> list[Receipt]:
    with ledger_in_use(settings) as ledger, ledger.read() as db:
        return [receipt_for(db, settings, erasure) for erasure in recorded(db)]
