"""This replica's own file: open traces, pools, and a line for every trace that has settled.

A trace's spans are deleted in the transaction that records its decision, counts it and stores it
as a candidate. So whenever the process dies, each acknowledged trace is either open or decided.
"""

import uuid
from pathlib import Path

from otel_eval_forwarder.intake.store.candidates import Candidates, Held
from otel_eval_forwarder.intake.store.decisions import PUBLISHED, Decisions
from otel_eval_forwarder.intake.store.file import FILE_NAME, VERSION, IntakeFile
from otel_eval_forwarder.intake.store.fragments import Fragments
from otel_eval_forwarder.intake.store.parcels import StoredParcels
from otel_eval_forwarder.intake.store.round import CurrentRound

__all__ = ["FILE_NAME", "PUBLISHED", "VERSION", "Held", "Intake"]


class Intake:
    """Not thread-safe. Every call on its parts is made inside `file.transaction()`."""

    def __init__(self, state_dir: Path) -> None:
        self.file = file = IntakeFile(state_dir)
        self.fragments = Fragments(file)
        self.parcels = StoredParcels(file)
        self.decisions = Decisions(file)
        self.round = CurrentRound(file)
        self.candidates = Candidates(file)
        with file.transaction():
            if not file.one("SELECT count(*) FROM replica"):
                file.run("INSERT INTO replica VALUES (?)", uuid.uuid4().hex)
            self.replica: str = file.one("SELECT id FROM replica")
