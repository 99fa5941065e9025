"""What a purge erased, and what must still be erased elsewhere."""

from collections import defaultdict
from collections.abc import Sequence
from functools import reduce
from operator import or_

import msgspec
from sqlalchemy import Connection

from otel_eval_forwarder.ledger import erasures
from otel_eval_forwarder.ledger.erasures import LEDGER, Erased, Erasure
from otel_eval_forwarder.selection.subjects import Subject
from otel_eval_forwarder.settings import Settings


class ReplicaDone(msgspec.Struct, frozen=True):
    replica: str
    at: float
    erased: int


class SentRun(msgspec.Struct, frozen=True):
    judge: str
    eval_id: str
    run_id: str
    """Empty if the judge has not said that it created one."""
    report_url: str
    trace_ids: list[str]


class Receipt(msgspec.Struct, frozen=True, kw_only=True):
    """It holds only IDs, and not the subject's."""

    erased: int
    """How many traces had content."""
    erasure_id: str
    at: float
    kind: str
    trace_ids: list[str]
    replicas: list[ReplicaDone]
    """Those that have carried it out so far."""
    delivered_trace_ids: list[str]
    """In Application Insights."""
    runs: list[SentRun]
    notes: list[str]


def receipt_for(
    db: Connection, settings: Settings, erasure: Erasure, subject: Subject | None = None
) -> Receipt:
    """Given the subject, it also lists the copies that earlier erasures of it knew of."""
    reports = erasures.reports_of(db, erasure)
    earlier = [one for one in erasures.resembling(db, erasure) if subject and subject.is_of(one)]
    found = _together(reports)
    copies = found | _together([report for one in earlier for report in erasures.reports_of(db, one)])
    runs = defaultdict(list)
    for run in sorted(copies.runs):
        runs[run.judge, run.eval_id, run.run_id, run.report_url].append(run.trace_id)
    return Receipt(
        erased=len(found.with_content),
        erasure_id=erasure.id,
        at=erasure.at,
        kind=erasure.kind,
        trace_ids=sorted(found.with_content),
        replicas=[
            ReplicaDone(r.replica, r.at, len(r.found.with_content)) for r in reports if r.replica != LEDGER
        ],
        delivered_trace_ids=sorted(copies.delivered),
        runs=[SentRun(*run, trace_ids) for run, trace_ids in runs.items()],
        notes=_notes(settings),
    )


def _together(reports: Sequence[erasures.ErasureReport]) -> Erased:
    return reduce(or_, (report.found for report in reports), Erased())


def _notes(settings: Settings) -> list[str]:
    notes = {
        "A replica that is not listed carries it out before it publishes or delivers anything more. "
        "`purge --receipts` shows which have.": settings.database_url,
        "Every trace is delivered, and the sidecar forgets whose the unchosen ones were. "
        "Search Application Insights for others.": settings.deliver == "all",
        "What the relay has already sent on must be erased at its destination.": settings.relay_endpoint,
    }
    return [note for note, applies in notes.items() if applies]
