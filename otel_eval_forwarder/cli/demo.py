"""`demo`"""

import random
import shlex
import signal
import time
from contextlib import closing, suppress
from typing import TYPE_CHECKING, Annotated

import typer

from otel_eval_forwarder.cli.findings import print_findings
from otel_eval_forwarder.cli.output import note, plain, print_table, progress, start
from otel_eval_forwarder.cli.results import print_reports
from otel_eval_forwarder.errors import ForwarderError
from otel_eval_forwarder.results.formatting import counted
from otel_eval_forwarder.settings import PREFIX

if TYPE_CHECKING:
    from otel_eval_forwarder.demo.stage import Stage
    from otel_eval_forwarder.demo.story import Contrast
    from otel_eval_forwarder.ledger.database import Ledger

_VISITS = 600
_CASES = 3  # Few enough that the replay fits on a screen.
_MORE_WINDOWS = 5  # With --keep-open.


def demo(
    keep_open: Annotated[
        bool, typer.Option("--keep-open", help="Go on sending traffic, and serve the dashboard until Ctrl-C.")
    ] = False,
) -> None:
    """Run the whole job on this machine, with no account.

    Made-up traffic goes through a stock OpenTelemetry exporter, the real sidecar and the real Azure SDKs
    to stand-ins for Foundry and Application Insights on loopback. A new version of the agent then breaks one
    kind of request, and the sidecar finds it. A fixed agent is then replayed on the failures. Nothing is kept
    afterwards.
    """
    settings = start()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    note("Starting the sidecar, and stand-ins for Foundry and Application Insights.")
    from otel_eval_forwarder.demo.stage import stage

    rng = random.Random(0)
    with stage(settings.admin_address if keep_open else None) as running:
        _report(running, rng)
        if keep_open:
            _print_ways_in(running)
            with suppress(KeyboardInterrupt):
                _go_on(running, rng)


def _report(running: "Stage", rng: random.Random) -> None:
    from otel_eval_forwarder.demo import story
    from otel_eval_forwarder.demo.stage import NOTICE
    from otel_eval_forwarder.ledger.database import Ledger

    with closing(Ledger(running.settings)) as ledger:
        note(f"Sending {_VISITS} made-up traces of a bookshop's agent, and having the picks judged.")
        first = story.send_window(running, _VISITS, 1, rng)
        running.wait_until(lambda: story.all_judged(ledger))
        _print_contrast(story.contrast(running, first, rng))
        repairs = story.repairs(running, first)
        typer.echo(
            f"\nA second agent keeps its messages on child spans, where Foundry does not look. Repair made "
            f"{len(repairs)} of its traces scorable, such as\n{repairs[0].trace_id}: {repairs[0].text}\n"
        )
        typer.secho(
            "Now version 2 goes live. It takes a gift card for a book's title, and no trace shows an error.",
            bold=True,
        )
        with progress() as bar:
            windows = list(bar.track(story.roll_out(running, ledger, rng), description="Windows"))
            running.wait_until(lambda: story.all_judged(ledger))
        typer.echo("Once a pick fails, the sidecar picks more like it:\n")
        print_table(
            ("Window", "Version", "Requests", "On gift cards", "Picks", "Picks on gift cards"),
            (
                (number, *story.counts(window, running.foundry.billed()))
                for number, window in enumerate([first, *windows], 1)
            ),
        )
        finding_id = _print_answers(ledger)
    _print_fix(running, finding_id)
    typer.secho(f"\n{NOTICE}", bold=True)


def _print_answers(ledger: "Ledger") -> str:
    """Prints what the commands would, and returns the ID of the first finding."""
    from otel_eval_forwarder.demo.bookshop import SHOP_AGENT
    from otel_eval_forwarder.results.assessment import assess
    from otel_eval_forwarder.results.comparison import compare
    from otel_eval_forwarder.results.findings import findings
    from otel_eval_forwarder.results.rates import reports
    from otel_eval_forwarder.results.scope import EVERYTHING, narrowed

    assess(ledger, time.time())
    with ledger.read() as db:
        typer.echo(f"\n$ otel-eval-forwarder results --agent {SHOP_AGENT}")
        print_reports(reports(db, narrowed(db, EVERYTHING, [SHOP_AGENT]), time.time()))
        typer.echo("\n$ otel-eval-forwarder findings")
        found = findings(db)
        print_findings(found[:1])
        if found[1:]:
            typer.echo(f"({counted(len(found) - 1, 'smaller finding')} left out here)")
        typer.echo(f"\n$ otel-eval-forwarder compare {SHOP_AGENT}")
        typer.secho(compare(db, SHOP_AGENT).sentence, bold=True)
    if not found:
        raise ForwarderError("The demo's broken kind of request was not found.")
    return found[0].id


def _print_fix(running: "Stage", finding_id: str) -> None:
    from otel_eval_forwarder.demo.bookshop import FixedBookshop

    typer.secho("\nVersion 3 should fix it. The finding's failures prove that before it ships.", bold=True)
    typer.echo(f"\n$ otel-eval-forwarder export --finding {finding_id} --limit {_CASES} > cases.jsonl")
    exported = running.run("export", "--finding", finding_id, "--limit", str(_CASES))
    (running.settings.state_dir / "cases.jsonl").write_text(exported.stdout, encoding="utf-8")
    typer.echo(exported.stderr)
    with FixedBookshop() as candidate:
        arguments = ("replay", "cases.jsonl", "--url", f"{candidate.origin}/v1", "--fail-under", "100%")
        typer.echo(f"$ otel-eval-forwarder {' '.join(arguments)}")
        replayed = running.run(*arguments)
    typer.echo(replayed.stdout)
    typer.secho(replayed.stderr.splitlines()[-1], bold=True)


def _print_ways_in(running: "Stage") -> None:
    settings = running.settings
    typer.echo(
        "\nTo point commands such as `findings`, `compare` and `replay` at the demo, run this in another "
        f"terminal.\nIt sets {PREFIX}STATE_DIR={settings.state_dir} and the stand-ins' addresses.\n\n"
        f"  source {shlex.quote(str(running.shell_script()))}\n\n"
        f"Dashboard: http://{settings.admin_address.dialable}/ (Ctrl-C ends the demo)"
    )


def _print_contrast(compared: "Contrast") -> None:
    from otel_eval_forwarder.demo.story import topics

    budget = len(compared.picked)
    typer.echo(
        f"\n{len(compared.valid)} valid requests on {topics(compared.valid)} topics; a budget of {budget}.\n"
    )
    print_table(
        ["Pick", "Chosen by the sidecar", "A typical random sample"],
        [
            [
                kind,
                plain(visit.text, 44) + (" [tool error]" if visit.tool_fails else ""),
                plain(drawn.text, 44),
            ]
            for (kind, visit), drawn in zip(compared.picked, compared.drawn, strict=True)
        ],
    )
    covered = topics(visit for _, visit in compared.picked)
    typer.echo(
        f"\nTopics covered: {covered} by the sidecar, {compared.usual_topics:.1f} on average at random."
    )


def _go_on(running: "Stage", rng: random.Random) -> None:
    from otel_eval_forwarder.demo.story import send_window

    for _ in range(_MORE_WINDOWS):
        send_window(running, rng.randrange(200, 600), 2, rng)
    running.process.wait()
