"""`purge`"""

from contextlib import closing
from typing import Annotated

import typer

from otel_eval_forwarder.cli.output import JsonOption, note, print_json, start
from otel_eval_forwarder.errors import UsageError
from otel_eval_forwarder.judging.foundry.identifiers import trace_id
from otel_eval_forwarder.settings import Settings


def purge(
    trace: Annotated[str | None, typer.Option(metavar="TRACE_ID", help="One trace.")] = None,
    conversation: Annotated[
        str | None, typer.Option(metavar="ID", help="Every trace with this gen_ai.conversation.id.")
    ] = None,
    agent: Annotated[
        str | None, typer.Option(metavar="NAME", help="Every trace of an agent. A name covers every version.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Erase a trace's, conversation's or agent's stored content.

    Prompts, answers and judges' reasons go. Counts and verdicts stay. It works whether or not the sidecar
    runs. In a fleet, run it on each replica.

    What has already gone to Application Insights, Foundry or the relay's queue is not touched.
    """
    settings = start()
    given = {"trace": trace, "conversation": conversation, "agent": agent}
    asked = [(kind, value.strip()) for kind, value in given.items() if value is not None]
    if len(asked) != 1 or not asked[0][1]:
        raise UsageError("Give exactly one of --trace, --conversation and --agent.")
    kind, value = asked[0]
    erased = _erase(settings, kind, trace_id(value) if kind == "trace" else value)
    if as_json:
        print_json({"erased": erased})
    else:
        typer.echo(f"Erased the content of {erased} trace{'' if erased == 1 else 's'}.")
    if not erased:
        note(f"No content of that {kind} is stored in {settings.state_dir}, or it was already erased.")


def _erase(settings: Settings, kind: str, value: str) -> int:
    from otel_eval_forwarder import state
    from otel_eval_forwarder.admin.client import post
    from otel_eval_forwarder.delivery.queue import Queue
    from otel_eval_forwarder.intake.intake import Intake
    from otel_eval_forwarder.intake.windows import Clock
    from otel_eval_forwarder.ledger.database import Ledger
    from otel_eval_forwarder.metrics import Metrics
    from otel_eval_forwarder.selection import purging

    try:
        with (
            state.exclusive(settings.state_dir),
            closing(Ledger(settings, holds_state=True)) as ledger,
            closing(Queue(settings, metrics := Metrics())) as queue,
            closing(Intake(settings, metrics, Clock(), queue)) as intake,
        ):
            return purging.purge(intake, ledger, purging.Subject(kind, value))
    except state.StateInUseError:
        return int(post(settings, "/purge", {"kind": kind, "value": value})["erased"])
