"""`explain`: why a trace's turns were or were not chosen."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

import typer

from otel_eval_forwarder.cli.output import JsonOption, open_report, plain, print_json, start
from otel_eval_forwarder.results.formatting import counted, number, when

if TYPE_CHECKING:
    from otel_eval_forwarder.results.explanation import Explanation
    from otel_eval_forwarder.results.scores import Score


def explain(
    trace_id: Annotated[
        str,
        typer.Argument(
            help="32 hex digits, or a `traceparent` value. A turn's or a conversation's ID works too."
        ),
    ],
    nearest_text: Annotated[
        bool,
        typer.Option("--nearest-text", help="Also show the nearest pick's request: another user's words."),
    ] = False,
    details: Annotated[
        bool, typer.Option("--details", help="Also show the sampler's figures, such as the distance.")
    ] = False,
    json: JsonOption = False,
) -> None:
    """Show why each turn of a trace was or wasn't chosen.

    Knows every trace that has settled within retention, and works while `serve` runs. Exits with 1 if
    nothing is stored about the trace.
    """
    settings = start()
    from otel_eval_forwarder.results.explanation import explanation, turns_of

    with open_report(settings) as ledger, ledger.read() as db:
        turns = [explanation(db, settings, turn_id)[0] for turn_id in turns_of(db, settings, trace_id)]
    for place, found in enumerate(turns, 1):
        if json:
            print_json(found)
            continue
        if len(turns) > 1:
            typer.echo("\n" * (place > 1) + f"Turn {place} of {len(turns)}")
        typer.secho(f"{found.summary}. {plain(found.why)}", bold=True)
        for label, value in _lines(found, nearest_text=nearest_text, details=details):
            if value:
                typer.echo(f"{label:14}{plain(value)}")


def _lines(found: "Explanation", *, nearest_text: bool, details: bool) -> Iterator[tuple[str, str | None]]:
    yield "Trace" if found.level == "turn" else "Conversation", found.trace_id
    yield "Span", found.span_id
    yield "Turn ID", found.turn_id if found.turn_id != found.trace_id else None
    yield "Turns", ", ".join(found.turns)
    yield "Part of", found.conversation and f"conversation {found.conversation}"
    yield "Agent", found.agent
    yield "Outcome", found.outcome
    yield "Fix", found.hint
    yield "Reason", found.reason
    if found.settled_at:
        yield "Settled", f"{when(found.settled_at)} UTC"
    if found.window_start and found.window_end:
        yield "Window", f"{when(found.window_start)} to {when(found.window_end)} UTC"
    yield "Request", plain(found.user_text or "", 400)
    yield "Like failure", found.like
    yield "Copy of", found.duplicate_of
    if details or nearest_text:
        yield "Nearest pick", found.nearest
    if nearest_text:
        yield "Its request", plain(found.nearest_user_text or "", 400)
    if details:
        yield from _details(found)
    yield "State", found.state
    yield "Note", found.note
    yield "Judge", ", ".join(dict.fromkeys(filter(None, [found.judge, *(s.model for s in found.scores)])))
    yield "Run", found.run_id
    yield "Report", found.report_url
    for score in found.scores:
        yield "Score", score_line(score)
        if score.review:
            yield "Review note", score.review.note
            yield "Right answer", score.review.answer


def _details(found: "Explanation") -> Iterator[tuple[str, str]]:
    if found.suspicion is not None:
        yield "Suspicion", f"{number(found.suspicion)}, from 0 to 1"
    if found.distance is not None:
        yield "Distance", f"{number(found.distance)}, from 0 (the same) to 1 (nothing shared)"
    if found.junk is not None:
        yield "Junk", "it looks like junk" if found.junk else "no"
    if found.stands_for:
        yield "Stands for", f"about {counted(found.stands_for, f'valid {found.level}')}"


def score_line(score: "Score") -> str:
    points = "" if score.score is None else f" ({number(score.score)})"
    if not score.review:
        return f"{score.evaluator}: {score.verdict}{points}. {score.reason}"
    judged = score.review.judge_verdict
    return f"{score.evaluator}: {score.verdict} on review. The judge: {judged}{points}. {score.reason}"
