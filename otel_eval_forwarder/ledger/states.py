"""The words in which the ledger keeps a pick's kind and state, and a score's verdict."""

from enum import StrEnum


class Kind(StrEnum):
    BASELINE = "baseline"
    DIVERSE = "diverse"


MANUAL = "manual"
"""The kind of a run that a user's own command began. It has no picks."""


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
IN_A_RUN = (PickState.SUBMITTING, PickState.SUBMITTED)
UNFINISHED = (*UNSENT, *IN_A_RUN)


class Verdict(StrEnum):
    PASS = "pass"
    FAIL = "fail"
    SKIPPED = "skipped"
    ERRORED = "errored"
