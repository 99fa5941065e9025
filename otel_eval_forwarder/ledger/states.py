"""The codes that the ledger stores: a pick's kind, a job's state and note, and a score's verdict."""

from enum import StrEnum
from typing import NamedTuple

from otel_eval_forwarder.settings import PREFIX


class Kind(StrEnum):
    BASELINE = "baseline"
    DIVERSE = "diverse"


MANUAL = "manual"
"""The kind of a job that a user's own command made. It has no pick."""


class JobState(StrEnum):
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


UNSENT = (JobState.CHOSEN, JobState.DELIVERED, JobState.WAITING)
IN_A_RUN = (JobState.SUBMITTING, JobState.SUBMITTED)
UNFINISHED = (*UNSENT, *IN_A_RUN)


class Verdict(StrEnum):
    PASS = "pass"
    FAIL = "fail"
    SKIPPED = "skipped"
    ERRORED = "errored"


class NoteCode(StrEnum):
    """Why a job is in its state."""

    NONE = ""
    OTHER = "other"
    DRY_RUN = "dry_run"
    PAUSE = "pause"
    DAILY_LIMIT = "daily_limit"
    TOKEN_LIMIT = "token_limit"
    COST_LIMIT = "cost_limit"
    TOO_COSTLY = "too_costly"
    TOO_OLD = "too_old"
    EVALUATED = "evaluated"
    DISCARDED = "discarded"
    PURGED = "purged"
    RESTORED = "restored"
    REFUSED = "refused"
    REFUSAL_ERASED = "refusal_erased"
    HELD = "held"
    NO_RUN = "no_run"
    RETRY = "retry"
    DELIVERY_RETRY = "delivery_retry"
    DELIVERY_FAILED = "delivery_failed"
    UNDELIVERABLE = "undeliverable"
    NO_COPY = "no_copy"
    UNCONFIRMED = "unconfirmed"
    LATE = "late"
    NEVER_ARRIVED = "never_arrived"
    NEVER_INGESTED = "never_ingested"


class Note(NamedTuple):
    """A code, and the words that complete its sentence. Only a refusal's words may quote a turn."""

    code: NoteCode = NoteCode.NONE
    detail: str = ""

    @property
    def text(self) -> str:
        return _SENTENCES.get(self.code, "{}").format(self.detail).strip()


NO_NOTE = Note()

_NEXT_DAY = "so the pick waits for the next UTC day."
_SENTENCES = {
    NoteCode.DRY_RUN: "Chosen in a dry run, so it is never sent.",
    NoteCode.DAILY_LIMIT: f"{PREFIX}DAILY_LIMIT is reached, {_NEXT_DAY}",
    NoteCode.TOKEN_LIMIT: f"{PREFIX}DAILY_TOKEN_LIMIT is reached, {_NEXT_DAY}",
    NoteCode.COST_LIMIT: f"{PREFIX}DAILY_COST_LIMIT is reached, {_NEXT_DAY}",
    NoteCode.TOO_COSTLY: "Judging it would take more than a whole day's {}. It waits for that to be raised.",
    NoteCode.TOO_OLD: f"Too old to be sent ({PREFIX}MAX_LOOKBACK_HOURS={{}}).",
    NoteCode.EVALUATED: "Not sent, because `evaluate` has already had it judged.",
    NoteCode.DISCARDED: "Discarded by `resume --discard`, so it is never sent.",
    NoteCode.RESTORED: "It waited in a backup that was restored, and may have been judged since.",
    NoteCode.PURGED: "It was purged before it was sent.",
    NoteCode.REFUSAL_ERASED: "The judge refused it, in words that were erased with a turn's content.",
    NoteCode.HELD: "{} The run may exist, so the turns are held until a listing of runs shows that.",
    NoteCode.NO_RUN: "An earlier request created no run, so it is sent again.",
    NoteCode.RETRY: "It will be tried again. {}",
    NoteCode.DELIVERY_RETRY: "Delivery will be retried. {}",
    NoteCode.DELIVERY_FAILED: "Delivery failed. {}",
    NoteCode.UNDELIVERABLE: "Its content was removed before it could be delivered.",
    NoteCode.NO_COPY: (
        f"Its trace holds other turns, which a run would judge with it. Set {PREFIX}DELIVER=chosen."
    ),
    NoteCode.UNCONFIRMED: "Arrival cannot be confirmed. {}",
    NoteCode.LATE: "It did not reach Application Insights within two days.",
    NoteCode.NEVER_ARRIVED: (
        "It never reached Application Insights. The application may sample its traces, as Azure Monitor's "
        f"distro does by default: set OTEL_TRACES_SAMPLER=always_on there, or {PREFIX}DELIVER=chosen here."
    ),
    NoteCode.NEVER_INGESTED: (
        "It was delivered but never appeared. Check the resource's ingestion sampling, and that "
        "APPINSIGHTS_RESOURCE_ID and the connection string name the same resource."
    ),
}


def in_words(text: str) -> Note:
    """A note that only a judge or a library can word."""
    return Note(NoteCode.OTHER, text) if text else NO_NOTE
