"""`explain`: why a trace was or was not chosen."""

from collections.abc import Iterator
from contextlib import closing
from typing import TYPE_CHECKING, Annotated

import typer

from otel_eval_forwarder.cli.output import JsonOption, plain, print_json, start
from otel_eval_forwarder.results.figures import counted, number, when

if TYPE_CHECKING:
    from otel_eval_forwarder.results.explanation import Explanation
    from otel_eval_forwarder.results.scores import Score


def explain(
    trace_id: Annotated[str, typer.Argument(help="32 hex digits, in either case, or a `traceparent` value.")],
    json: JsonOption = False,
) -> None:
    """Show why a trace was or wasn't chosen, and what became of it.

    Knows every trace that has settled within retention, and works while `serve` runs. Exits with 1 if
    nothing is stored about the trace.
    """
    settings = start()
    from otel_eval_forwarder.ledger.database import Ledger
    from otel_eval_forwarder.results.explanation import explanation

    with closing(Ledger(settings)) as ledger, ledger.read() as db:
        found, _ = explanation(db, settings, trace_id)
    if json:
        print_json(found)
        return
    typer.secho(f"{found.summary}. {plain(found.why)}", bold=True)
    for label, value in _lines(found):
        if value:
            typer.echo(f"{label:14}{plain(value)}")


def _lines(found: "Explanation") -> Iterator[tuple[str, str | None]]:
    yield "Trace", found.trace_id
    yield "Agent", found.agent
    yield "Outcome", found.outcome
    yield "Fix", found.hint
    yield "Reason", found.reason
    if found.settled_at:
        yield "Settled", f"{when(found.settled_at)} UTC"
    if found.window_start and found.window_end:
        yield "Window", f"{when(found.window_start)} to {when(found.window_end)} UTC"
    yield "Request", plain(found.user_text or "", 400)
    yield "Nearest pick", found.nearest
    yield "Its request", plain(found.nearest_user_text or "", 400)
    if found.distance is not None:
        yield "Distance", f"{number(found.distance)}, from 0 (the same) to 1 (nothing shared)"
    if found.junk is not None:
        yield "Junk", "it looks like junk" if found.junk else "no"
    if found.stands_for:
        yield "Stands for", f"about {counted(found.stands_for, 'valid trace')}"
    yield "State", found.state
    yield "Note", found.note
    yield "Run", found.run_id
    yield "Report", found.report_url
    for score in found.scores:
        yield "Score", score_line(score)
        if score.review:
            yield "Review note", score.review.note
            yield "Right answer", score.review.answer


def score_line(score: "Score") -> str:
    points = "" if score.score is None else f" ({number(score.score)})"
    if not score.review:
        return f"{score.evaluator}: {score.verdict}{points}. {score.reason}"
    judged = score.review.judge_verdict
    return f"{score.evaluator}: {score.verdict} on review. The judge: {judged}{points}. {score.reason}"
