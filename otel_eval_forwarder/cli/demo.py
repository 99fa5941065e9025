"""`demo`"""

import random
import signal
from contextlib import closing, suppress
from typing import TYPE_CHECKING, Annotated

import typer

from otel_eval_forwarder.cli.output import note, plain, print_table, progress, start
from otel_eval_forwarder.cli.results import print_rates

if TYPE_CHECKING:
    from otel_eval_forwarder.demo.regression import Rollout
    from otel_eval_forwarder.demo.show import Contrast
    from otel_eval_forwarder.demo.stage import Stage

_VISITS = 600
_SOUND_WINDOWS = 3  # Of version 1, after the first.
_MORE_WINDOWS = 5  # With --keep-open.


def demo(
    keep_open: Annotated[
        bool, typer.Option("--keep-open", help="Go on sending traffic, and serve the dashboard until Ctrl-C.")
    ] = False,
) -> None:
    """Run the whole job on this machine, with no account.

    Made-up traffic goes through a stock OpenTelemetry exporter, the real sidecar and the real Azure SDKs
    to stand-ins for Foundry and Application Insights on loopback. A new version of the agent then breaks one
    kind of request, and the sidecar finds it. Nothing is kept afterwards.
    """
    settings = start()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    note("Starting the sidecar, and stand-ins for Foundry and Application Insights.")
    from otel_eval_forwarder.demo.stage import stage

    rng = random.Random(0)
    with stage(settings.admin_address if keep_open else None) as running:
        _report(running, rng)
        if keep_open:
            typer.echo(
                f"\nDashboard: http://{running.settings.admin_address.dialable}/ (Ctrl-C ends the demo)"
            )
            with suppress(KeyboardInterrupt):
                _go_on(running, rng)


def _report(running: "Stage", rng: random.Random) -> None:
    from otel_eval_forwarder.demo import show
    from otel_eval_forwarder.demo.regression import VISITS, roll_out
    from otel_eval_forwarder.demo.stage import NOTICE
    from otel_eval_forwarder.ledger.database import Ledger
    from otel_eval_forwarder.results.rates import rates

    note(f"Sending {_VISITS} made-up agent traces, then waiting for the window to close.")
    with closing(Ledger(running.settings)) as ledger:
        with progress() as bar:
            bar.add_task("Choosing, delivering and judging", total=None)
            played = show.send_window(running, _VISITS, 1, rng)
            running.wait_until(lambda: show.all_judged(ledger, len(played)))
        _print_contrast(show.contrast(running, played, rng))
        repairs = show.repairs(running, played)
        typer.echo(
            f"\nA second agent keeps its messages on child spans, where Foundry does not look. Repair made "
            f"{len(repairs)} of its traces scorable, such as\n{repairs[0].trace_id}: {repairs[0].text}\n"
        )
        with progress() as bar:
            task = bar.add_task("Version 1 goes on", total=None)
            for _ in range(_SOUND_WINDOWS):
                show.send_window(running, VISITS, 1, rng)
            for rollout in roll_out(running, ledger, rng):
                bar.update(task, description=f"Version 2 is live, window {rollout.windows}")
        _print_rollout(rollout)
        typer.secho(f"\n{NOTICE}", bold=True)
        with ledger.read() as db:
            print_rates(rates(db))


def _print_rollout(rollout: "Rollout") -> None:
    typer.echo(
        f"Version 2 gets one kind of request wrong, with no error in its traces: {rollout.broken} of "
        f"{rollout.visits} requests in {rollout.windows} windows.\n"
        f"The sidecar followed it up: {rollout.broken_picks} of its {rollout.picks} picks were of that kind."
    )
    if rollout.comparison:
        for finding in rollout.comparison.only_new:
            typer.echo(f"\nFinding: {plain(finding.label)}\n  {finding.facts}")
            for example in finding.examples:
                typer.echo(f"  {example.trace_id}: {plain(example.user_text)}")
        typer.echo(f"\nCompare: {rollout.comparison.sentence}")


def _print_contrast(compared: "Contrast") -> None:
    from otel_eval_forwarder.demo.show import topics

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
    from otel_eval_forwarder.demo.show import send_window

    for _ in range(_MORE_WINDOWS):
        send_window(running, rng.randrange(200, 600), 2, rng)
    running.process.wait()
