"""The list of findings, and one finding with its evidence."""

from contextlib import suppress
from datetime import datetime

import msgspec

from otel_eval_forwarder.admin.views.request import Listing, PageRequest, page_of
from otel_eval_forwarder.model.outcomes import Outcome
from otel_eval_forwarder.results.explanation import explanation, turns_of
from otel_eval_forwarder.results.failures import Failure
from otel_eval_forwarder.results.findings import (
    CoursePeriod,
    Finding,
    VersionVerdicts,
    by_version,
    course,
    finding_by_id,
    findings,
    unanswered_course,
)
from otel_eval_forwarder.results.scope import EVERYTHING, NotFoundError, stored_agents

LEADING = 5  # At the top of another page.
_FINDINGS = 25  # On one page of their own.
_EXAMPLES = 10  # Of unanswered turns, on one page.


class FindingsView(msgspec.Struct, frozen=True):
    findings: Listing[Finding]
    """The open ones, and then the closed and the dismissed."""


class UnansweredExample(msgspec.Struct, frozen=True):
    """What this replica no longer has is None."""

    turn_id: str
    settled_at: datetime | None = None
    user_text: str | None = None
    error: str | None = None


class FindingView(msgspec.Struct, frozen=True, kw_only=True):
    """Unanswered turns have no verdicts, so their finding has `unanswered` for `versions` and `failing`."""

    finding: Finding
    course: list[CoursePeriod]
    versions: list[VersionVerdicts]
    failing: Listing[Failure]
    unanswered: Listing[UnansweredExample] | None = None


def findings_view(asked: PageRequest) -> FindingsView:
    found = findings(asked.db, found_agents(asked), every=True)
    return FindingsView(page_of(found, asked.query.page, _FINDINGS))


def finding_view(asked: PageRequest) -> FindingView:
    db, finding = asked.db, finding_by_id(asked.db, asked.query.id)
    if finding.evaluator is None:
        listed = page_of(finding.trace_ids, asked.query.page, _EXAMPLES)
        examples = [_unanswered(asked, trace_id) for trace_id in listed.rows]
        return FindingView(
            finding=finding,
            course=unanswered_course(db, finding, asked.settings.window_seconds),
            versions=[],
            failing=Listing([], 1, False, 0),
            unanswered=Listing(examples, listed.page, listed.more, listed.total),
        )
    return FindingView(
        finding=finding,
        course=course(db, finding.id, asked.settings.window_seconds),
        versions=by_version(db, finding.id),
        failing=asked.failing(EVERYTHING, finding.evaluator, finding.id),
    )


def found_agents(asked: PageRequest) -> list[str] | None:
    """Those that the filter lets through, or None without one."""
    return list(filter(asked.finds, stored_agents(asked.db))) if asked.query.find else None


def _unanswered(asked: PageRequest, trace_id: str) -> UnansweredExample:
    """The trace's last turn that has no answer."""
    with suppress(NotFoundError):
        for turn_id in reversed(turns_of(asked.db, asked.settings, trace_id)):
            found, turn = explanation(asked.db, asked.settings, turn_id)
            if found.outcome == Outcome.NO_RESPONSE:
                return UnansweredExample(
                    turn_id, found.settled_at, found.user_text, turn.error if turn else None
                )
    return UnansweredExample(trace_id)
