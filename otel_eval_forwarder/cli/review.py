"""`review`: people's verdicts on judged turns."""

import sys
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from otel_eval_forwarder.cli.explain import score_line
from otel_eval_forwarder.cli.output import (
    JsonOption,
    plain,
    print_json,
    print_table,
    start,
)
from otel_eval_forwarder.cli.output import note as print_note
from otel_eval_forwarder.cli.results import AgentOption, SinceOption, UntilOption
from otel_eval_forwarder.errors import UsageError
from otel_eval_forwarder.results.formatting import counted, when
from otel_eval_forwarder.settings import Settings

if TYPE_CHECKING:
    from sqlalchemy import Connection

    from otel_eval_forwarder.redaction import Redaction

_WAYS = (
    "Give a trace ID with --verdict, or --file, or --list. --evaluator, --span-id, --note and --answer go "
    "with a trace ID, and --agent, --since and --until with --list."
)


def review(
    trace_id: Annotated[
        str | None, typer.Argument(help="The ID of the trace, or of one of its turns.")
    ] = None,
    verdict: Annotated[
        Literal["pass", "fail"] | None, typer.Option(case_sensitive=False, help="Your verdict.")
    ] = None,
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
    file: Annotated[
        str | None,
        typer.Option(
            "--file",
            metavar="FILE",
            help="Import verdicts from CSV or JSON Lines, with trace_id, verdict, and optionally evaluator, "
            "span_id, note and answer. `-` is standard input.",
        ),
    ] = None,
    list_all: Annotated[bool, typer.Option("--list", help="List the reviews, the latest first.")] = False,
    agent: AgentOption = None,
    since: SinceOption = None,
    until: UntilOption = None,
    json: JsonOption = False,
) -> None:
    """Give, import or list people's verdicts.

    The judge's verdict is kept. Findings, the sampler and `export` use yours, and reviewing again replaces
    it. Only the dashboard's Review page, which draws picks at random, gives the pass rate as people would
    give it. Works while `serve` runs.
    """
    for_one = any(option is not None for option in (trace_id, verdict, evaluator, span_id, note, answer))
    if for_one + (file is not None) + (list_all or bool(agent or since or until)) != 1:
        raise UsageError(_WAYS)
    if list_all:
        _list(start(), agent or [], since, until, json)
    elif file is not None:
        _import(start(), file, json)
    elif trace_id is not None and verdict:
        settings = start()
        from otel_eval_forwarder.results import reviews

        with _writing(settings) as (db, redaction):
            turn_id, scores = reviews.review(
                db,
                trace_id,
                verdict,
                evaluator=evaluator,
                span_id=span_id,
                remarks=reviews.Remarks(note=note, answer=answer),
                redaction=redaction,
                now=time.time(),
            )
        if json:
            print_json({"turn_id": turn_id, "scores": scores})
        else:
            typer.echo("\n".join(plain(score_line(score), 400) for score in scores))
    else:
        raise UsageError(_WAYS)


@contextmanager
def _writing(settings: Settings) -> Iterator[tuple["Connection", "Redaction"]]:
    from otel_eval_forwarder.ledger.database import Ledger
    from otel_eval_forwarder.ledger.redaction_key import redaction_for

    with closing(Ledger(settings)) as ledger:
        redaction = redaction_for(settings, ledger)
        with ledger.write() as db:
            yield db, redaction


def _import(settings: Settings, file: str, json: bool) -> None:
    from otel_eval_forwarder.results.review_file import MAX_FILE_BYTES, read_review_file
    from otel_eval_forwarder.results.reviews import import_reviews

    name = "Standard input" if file == "-" else file
    try:
        with sys.stdin.buffer if file == "-" else Path(file).expanduser().open("rb") as opened:
            rows = read_review_file(name, opened.read(MAX_FILE_BYTES + 1))
    except OSError as error:
        raise UsageError(f"{name} cannot be read: {error.strerror}.") from None
    if not (decided := [row for row in rows if row.verdict]):
        raise UsageError(f"{name} has no row with a `verdict`, so nothing was imported.")
    with _writing(settings) as (db, redaction):
        turn_ids = import_reviews(db, name, decided, redaction, time.time())
    blank = len(rows) - len(decided)
    if json:
        print_json({"imported": len(decided), "turns": len(turn_ids), "without_verdict": blank})
    else:
        left_out = f" Left out {counted(blank, 'row')} with no verdict." if blank else ""
        typer.echo(
            f"Imported {counted(len(decided), 'verdict')} on {counted(len(turn_ids), 'turn')}.{left_out}"
        )


def _list(settings: Settings, agents: list[str], since: str | None, until: str | None, json: bool) -> None:
    from otel_eval_forwarder.ledger.database import Ledger
    from otel_eval_forwarder.results.reviews import listed_reviews
    from otel_eval_forwarder.results.scope import narrowed, parse_range

    with closing(Ledger(settings)) as ledger, ledger.read() as db:
        found = listed_reviews(db, narrowed(db, parse_range(since, until, time.time()), agents))
    if json:
        for row in found:
            print_json(row)
    elif found:
        print_table(
            ("Reviewed", "Turn ID", "Agent", "Evaluator", "Person", "Judge", "Random", "Note"),
            (
                (
                    when(row.reviewed_at),
                    row.turn_id,
                    row.agent,
                    row.evaluator,
                    row.verdict,
                    row.judge_verdict,
                    "yes" if row.random else "",
                    plain(row.note, 80),
                )
                for row in found
            ),
        )
    else:
        print_note(
            "No review is stored for that selection. The dashboard's Review page offers picks to review."
        )
