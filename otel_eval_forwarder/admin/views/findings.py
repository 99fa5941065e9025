"""The list of findings, and one finding with its evidence."""

import msgspec

from otel_eval_forwarder.admin.views.request import Listing, PageRequest, page_of
from otel_eval_forwarder.results.failures import Failure
from otel_eval_forwarder.results.findings import (
    CoursePeriod,
    Finding,
    VersionVerdicts,
    by_version,
    course,
    finding_by_id,
    findings,
)
from otel_eval_forwarder.results.scope import EVERYTHING, stored_agents

LEADING = 5  # At the top of another page.
_FINDINGS = 25  # On one page of their own.


class FindingsView(msgspec.Struct, frozen=True):
    findings: Listing[Finding]
    """The open ones, and then the closed and the dismissed."""


class FindingView(msgspec.Struct, frozen=True, kw_only=True):
    """Unanswered turns have no verdicts, so their finding has only its `trace_ids`."""

    finding: Finding
    course: list[CoursePeriod]
    versions: list[VersionVerdicts]
    failing: Listing[Failure]


def findings_view(asked: PageRequest) -> FindingsView:
    found = findings(asked.db, found_agents(asked), every=True)
    return FindingsView(page_of(found, asked.query.page, _FINDINGS))


def finding_view(asked: PageRequest) -> FindingView:
    db, finding = asked.db, finding_by_id(asked.db, asked.query.id)
    if finding.evaluator is None:
        return FindingView(finding=finding, course=[], versions=[], failing=Listing([], 1, False, 0))
    return FindingView(
        finding=finding,
        course=course(db, finding.id, asked.settings.window_seconds),
        versions=by_version(db, finding.id),
        failing=asked.failing(EVERYTHING, finding.evaluator, finding.id),
    )


def found_agents(asked: PageRequest) -> list[str] | None:
    """Those that the filter lets through, or None without one."""
    return list(filter(asked.finds, stored_agents(asked.db))) if asked.query.find else None
