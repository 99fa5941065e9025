"""`review`: a person's verdict on a judged turn."""

import time
from contextlib import closing
from typing import Annotated, Literal

import typer

from otel_eval_forwarder.cli.explain import score_line
from otel_eval_forwarder.cli.output import JsonOption, plain, print_json, start


def review(
    trace_id: Annotated[str, typer.Argument(help="The ID of the trace, or of one of its turns.")],
    verdict: Annotated[Literal["pass", "fail"], typer.Option(case_sensitive=False, help="Your verdict.")],
    evaluator: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="Whose verdict it confirms or overturns. Otherwise a pass is for all of them, and a fail "
            "for those that failed the turn.",
        ),
    ] = None,
    span_id: Annotated[
        str | None, typer.Option(metavar="ID", help="Which turn, if several of the trace were judged.")
    ] = None,
    note: Annotated[str | None, typer.Option(metavar="TEXT", help="Why.")] = None,
    answer: Annotated[
        str | None, typer.Option(metavar="TEXT", help="What the agent should have said.")
    ] = None,
    json: JsonOption = False,
) -> None:
    """Confirm or overturn the judge's verdict on a turn.

    The judge's verdict is kept, and pass rates stay the judge's. Findings, the sampler and `export` use
    yours. Reviewing again replaces it. Works while `serve` runs.
    """
    settings = start()
    from otel_eval_forwarder.ledger.database import Ledger
    from otel_eval_forwarder.ledger.redaction_key import redaction_for
    from otel_eval_forwarder.results import reviews

    with closing(Ledger(settings)) as ledger:
        redaction = redaction_for(settings, ledger)
        with ledger.write() as db:
            turn_id, scores = reviews.review(
                db,
                trace_id,
                verdict,
                evaluator=evaluator,
                span_id=span_id,
                note=note,
                answer=answer,
                redaction=redaction,
                now=time.time(),
            )
    if json:
        print_json({"turn_id": turn_id, "scores": scores})
    else:
        for score in scores:
            typer.echo(plain(score_line(score), 400))
