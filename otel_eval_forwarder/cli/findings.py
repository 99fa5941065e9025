"""`findings`: the kinds of request that fail."""

import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

import typer

from otel_eval_forwarder.cli.output import JsonOption, note, open_report, plain, print_json, start
from otel_eval_forwarder.cli.results import AgentOption, print_failures, print_field
from otel_eval_forwarder.results.formatting import when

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
    """Show the kinds of request that fail.

    Those that hurt the most traffic come first, and unanswered turns are grouped by their error. A finding
    keeps its ID, and closes when its kind passes again. Works while `serve` runs.
    """
    settings = start()
    from otel_eval_forwarder.results.assessment import assess
    from otel_eval_forwarder.results.failures import failures
    from otel_eval_forwarder.results.findings import dismiss_kind, finding_by_id
    from otel_eval_forwarder.results.scope import EVERYTHING, narrowed

    with open_report(settings) as ledger:
        if changes := [
            (given, at) for given, at in ((dismiss, time.time()), (restore, None)) if given is not None
        ]:
            with ledger.write() as db:
                for given, at in changes:
                    dismiss_kind(db, given, at)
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
    from otel_eval_forwarder.results.findings import why_none

    with ledger.read() as db:
        found = listed(db, agents, every=every)
        print_findings(found, json=json)
        if not found:
            note(why_none(db, agents))


def print_findings(found: Sequence["Finding"], *, json: bool = False) -> None:
    from otel_eval_forwarder.results.findings import by_kind

    for place, finding in enumerate(found if json else by_kind(found)):
        if json:
            print_json(finding)
            continue
        state = "" if finding.state == "open" else f" ({finding.state})"
        title = plain(f"{finding.agent}: {finding.label}{state}")
        typer.secho(f"\n{title}" if place else title, bold=True)
        typer.echo(f"  {plain(finding.facts)}")
        version = f" in version {finding.version}" if finding.version else ""
        print_field("ID", finding.id)
        print_field(
            "Seen", f"first {when(finding.first_seen)} UTC{version}, last {when(finding.last_seen)} UTC"
        )
        print_field("Also", ", ".join(f"fails {name}" for name in finding.also_fails))
        print_field("Tools", ", ".join(finding.tools))
        for example in finding.examples:
            print_field("Example", f"{example.trace_id} {example.user_text}", 160)
            print_field("Reason", example.reason, 240)
        if not finding.examples:
            print_field("Example", " ".join(finding.trace_ids[:2]))
