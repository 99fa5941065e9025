"""`findings`: the kinds of request that fail."""

import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

import typer

from otel_eval_forwarder.cli.output import JsonOption, note, open_report, plain, print_json, start
from otel_eval_forwarder.cli.results import AgentOption, print_failures, print_field
from otel_eval_forwarder.results.formatting import percent, when

if TYPE_CHECKING:
    from otel_eval_forwarder.ledger.database import Ledger
    from otel_eval_forwarder.results.findings import Finding


def findings(
    agent: AgentOption = None,
    every: Annotated[bool, typer.Option("--all", help="Also those that are closed or dismissed.")] = False,
    singles: Annotated[
        int,
        typer.Option(
            metavar="N", min=0, max=10_000, help="List the latest N failures that are in no finding."
        ),
    ] = 5,
    dismiss: Annotated[
        str | None, typer.Option(metavar="ID", help="Stop listing this finding and alerting on it.")
    ] = None,
    restore: Annotated[str | None, typer.Option(metavar="ID", help="Take a dismissal back.")] = None,
    json: JsonOption = False,
) -> None:
    """Show what is broken, and why.

    A finding is a kind of request, a cause such as a model or a tool's error, or an error that leaves turns
    unanswered. Those that hurt the most traffic come first. A finding keeps its ID, and closes when its turns
    pass again. --json has the examples in full, to hand to a coding agent. Works while `serve` runs.
    """
    settings = start()
    from otel_eval_forwarder.ledger.findings import dismiss as set_dismissal
    from otel_eval_forwarder.results.assessment import assess
    from otel_eval_forwarder.results.failures import failures
    from otel_eval_forwarder.results.findings import finding_by_id
    from otel_eval_forwarder.results.scope import EVERYTHING, narrowed

    with open_report(settings) as ledger:
        if changes := [
            (given, at) for given, at in ((dismiss, time.time()), (restore, None)) if given is not None
        ]:
            with ledger.write() as db:
                for given, at in changes:
                    set_dismissal(db, finding_by_id(db, given).id, at)
                changed = [finding_by_id(db, given) for given, _ in changes]
            print_findings(changed, json=json)
            return
        with ledger.read() as db:
            scope = narrowed(db, EVERYTHING, agent or ())
        assess(ledger, ledger.now(), scope.agents)
        print_current(ledger, scope.agents, every=every, json=json)
        with ledger.read() as db:
            single = failures(db, scope, most=0 if json else singles, single=True)
    print_failures("Single failures, in no finding", single)


def print_current(
    ledger: "Ledger", agents: Sequence[str] | None = None, *, every: bool = False, json: bool
) -> None:
    """A ledger's findings, or why it has none."""
    from otel_eval_forwarder.results.findings import findings as listed
    from otel_eval_forwarder.results.findings import in_full, why_none

    with ledger.read() as db:
        found = [in_full(db, one) for one in listed(db, agents, every=every)]
        if not found:
            note(why_none(db, agents))
    print_findings(found, json=json)


def print_findings(found: Sequence["Finding"], *, json: bool = False) -> None:
    for place, finding in enumerate(found):
        if json:
            print_json(finding)
        else:
            state = "" if finding.state == "open" else f" ({finding.state})"
            title = plain(f"{finding.agent}: {finding.label}{state}")
            typer.secho(f"\n{title}" if place else title, bold=True)
            _print_body(finding)


def _print_body(finding: "Finding") -> None:
    from otel_eval_forwarder.results.titles import without_template

    typer.echo(f"  {plain(finding.facts)}")
    version = f" in version {finding.version}" if finding.version else ""
    print_field("ID", finding.id)
    print_field("Seen", f"first {when(finding.first_seen)} UTC{version}, last {when(finding.last_seen)} UTC")
    print_field("Closed", finding.why_closed.text if finding.why_closed else "")
    if len(finding.versions) > 1:
        counts = (
            f"{v.version or 'none'} failed {v.failed} of {v.failed + v.passed}" for v in finding.versions
        )
        print_field("Version", "; ".join(counts))
    print_field("Also", ", ".join(f"fails {name}" for name in finding.also_fails))
    print_field("Cause", finding.cause or "")
    print_field("Tools", ", ".join(finding.tools))
    if finding.reason:
        print_field("Judge", f"{finding.reason} ({percent(finding.reason_share)} of its reasons are alike)")
    requests = without_template([example.user_text for example in finding.examples])
    for example, request in zip(finding.examples, requests, strict=True):
        print_field("Example", f"{example.trace_id} {request}", 200)
        print_field("After", (example.earlier_requests or [""])[-1], 160)
        for call in (call for call in example.tool_calls or () if call.failed):
            print_field("Error", f"{call.name}: {call.result}", 160)
        print_field("Answer", example.answer or "", 160)
        print_field("Reason", "" if example.reason == finding.reason else example.reason, 240)
    if not finding.examples:
        print_field("Example", " ".join(finding.trace_ids[:2]))
