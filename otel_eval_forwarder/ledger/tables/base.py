"""What the tables share."""

from enum import StrEnum

from sqlalchemy import Column, Integer, MetaData, Table


class Kind(StrEnum):
    BASELINE = "baseline"
    DIVERSE = "diverse"


class PickState(StrEnum):
    CHOSEN = "chosen"
    DELIVERED = "delivered"
    WAITING = "waiting"
    SUBMITTING = "submitting"
    SUBMITTED = "submitted"
    SCORED = "scored"
    MISSING = "missing"
    FAILED = "failed"
    EXPIRED = "expired"
    DRY_RUN = "dry_run"


UNSENT = (PickState.CHOSEN, PickState.DELIVERED, PickState.WAITING)
UNFINISHED = (*UNSENT, PickState.SUBMITTING, PickState.SUBMITTED)


class Verdict(StrEnum):
    PASS = "pass"
    FAIL = "fail"
    SKIPPED = "skipped"
    ERRORED = "errored"


metadata = MetaData()

schema_version = Table("schema_version", metadata, Column("version", Integer, nullable=False))
