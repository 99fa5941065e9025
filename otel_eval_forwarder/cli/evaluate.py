"""`evaluate`: one Foundry run for traces, responses, conversations or an agent."""

import math
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import asdict, dataclass
from os.path import isfile
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from pydantic import Field, TypeAdapter, ValidationError

from otel_eval_forwarder.cli.judging import score_row
from otel_eval_forwarder.cli.output import JsonOption, note, plain, print_json, print_table, progress, start
from otel_eval_forwarder.errors import FailedCheckError, ForwarderError, UsageError
from otel_eval_forwarder.judging.foundry import definitions, identifiers
from otel_eval_forwarder.judging.foundry.advice import STUCK
from otel_eval_forwarder.judging.foundry.client import project_endpoint
from otel_eval_forwarder.judging.foundry.definitions import Definitions, Source
from otel_eval_forwarder.judging.foundry.identifiers import IdKind
from otel_eval_forwarder.judging.foundry.replies import EvalRun
from otel_eval_forwarder.results.formatting import counted, number, percent
from otel_eval_forwarder.settings import PREFIX, Settings
from otel_eval_forwarder.settings.types import Percent

if TYPE_CHECKING:
    from otel_eval_forwarder.ledger.judgements import Scored


# What the modes of `evaluate` share: creating the run, waiting, printing and the exit status.


@dataclass(frozen=True)
class Options:
    evaluators: str | None
    name: str | None
    no_wait: bool
    timeout: float | None
    fail_under: float | None
    json: bool
    force: bool = False


@dataclass(frozen=True)
class _Summary:
    evaluator: str
    pass_rate: float | None
    passed: int
    failed: int
    skipped: int
    errored: int


@dataclass(frozen=True)
class _Outcome:
    run: EvalRun
    id_field: str
    judged: Mapping[str, Sequence["Scored"]]
    missing: Sequence[str]
    advice: Sequence[str]


def carry_out(settings: Settings, source: Source, options: Options) -> None:
    if options.fail_under is not None and (options.no_wait or settings.dry_run):
        raise UsageError(f"--fail-under needs results, so it cannot go with --no-wait or {PREFIX}DRY_RUN.")
    definitions = Definitions(settings, source.material)
    definition = definitions.of(definitions.names(source.agent, options.evaluators))
    name = (
        options.name
        or f"{source.agent or source.material} {time.strftime('%Y-%m-%dT%H:%M:%SZ', time.gmtime())}"
    )
    if settings.dry_run:
        note(f"{PREFIX}DRY_RUN is set, so nothing is sent. These would be the eval and the run:")
        print_json({"type": "dry_run", "eval": definition.body, "run": source.request(name, {})})
        return
    outcome, eval_id = _run(settings, source, name, options)
    if options.no_wait:
        _print_run(outcome.run, eval_id, options)
        return
    summaries = _summarise(outcome)
    (_print_rows if options.json else _print_tables)(outcome, summaries)
    _print_run(outcome.run, eval_id, options)
    _conclude(outcome, summaries, options.fail_under)


def _run(settings: Settings, source: Source, name: str, options: Options) -> tuple[_Outcome, str]:
    """Returns what the run gave, and its eval's ID."""
    from otel_eval_forwarder.app.judging import open_command
    from otel_eval_forwarder.app.presence import Presence
    from otel_eval_forwarder.judging.foundry.one_off import OneOffJudge

    project_endpoint(settings)
    seconds = settings.run_timeout_seconds if options.timeout is None else options.timeout
    in_foundry = settings.model_copy(update={"judge": "traces"})
    with open_command(in_foundry, note, has_trace_ids=True) as command, progress() as display:
        if not options.force:
            source = Presence(settings, command.ledger, command.judges.credential, note).checked(source)
        command.judges.use(judge := OneOffJudge(command.judges, source, name, options.evaluators))
        task, deadline = display.add_task("Queued", total=len(source.ids) or None), math.inf

        def show(_: int) -> None:
            nonlocal deadline
            if options.no_wait or not (run := judge.run):
                return
            if deadline == math.inf:
                deadline = time.monotonic() + seconds
                note(f"Created run {run.id}. It goes on in Foundry if you stop waiting. {run.report_url}")
            elif time.monotonic() >= deadline and judge.still_running:
                raise ForwarderError(f"Run {run.id} has not ended after {seconds:g} s. {STUCK}")
            display.update(task, description=plain(run.status), completed=run.items)

        judged = command.judge([judge.subject], show, wait=not options.no_wait)
    if not judge.run:
        raise ForwarderError("No run was created.")
    return _Outcome(
        judge.run, judge.id_field, judged, judge.shortfall.missing, judge.shortfall.advice
    ), judge.eval_id


def _summarise(outcome: _Outcome) -> list[_Summary]:
    counts: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for judgements in outcome.judged.values():
        for _, judgement in judgements:
            counts[judgement.evaluator][judgement.verdict] += 1
    summaries = []
    for evaluator, count in counts.items():
        passed, failed = count["pass"], count["fail"]
        rate = passed / (passed + failed) if passed + failed else None
        summaries.append(_Summary(evaluator, rate, passed, failed, count["skipped"], count["errored"]))
    return summaries


def _print_rows(outcome: _Outcome, summaries: Sequence[_Summary]) -> None:
    for id_, judgements in outcome.judged.items():
        for one in judgements:
            print_json({"type": "score", outcome.id_field: id_, **score_row(*one)})
    for id_ in outcome.missing:
        print_json({"type": "missing", outcome.id_field: id_})
    for summary in summaries:
        print_json({"type": "summary", **asdict(summary)})


def _print_tables(outcome: _Outcome, summaries: Sequence[_Summary]) -> None:
    for id_, judgements in outcome.judged.items():
        typer.echo(plain(id_))
        for _, each in judgements:
            score = "" if each.score is None else number(each.score)
            reason = plain(each.reason, 400) if each.verdict in ("fail", "errored") else ""
            typer.echo(f"  {plain(each.evaluator):24}{each.verdict:8}{score:>4}  {reason}".rstrip())
    for id_ in outcome.missing:
        typer.echo(f"{plain(id_)}\n  not judged")
    if summaries:
        typer.echo()
        print_table(
            ("Evaluator", "Pass rate", "Passed", "Failed", "Skipped", "Errored"),
            (
                (s.evaluator, percent(s.pass_rate), s.passed, s.failed, s.skipped, s.errored)
                for s in summaries
            ),
        )
    typer.echo()


def _print_run(run: EvalRun, eval_id: str, options: Options) -> None:
    if options.json:
        shown = {"status": run.status, "tokens": run.usage.tokens, "report_url": run.report_url or None}
        print_json({"type": "run", "run_id": run.id, "eval_id": eval_id, **shown, "error": run.error or None})
        return
    tokens = f", {counted(run.usage.tokens, 'token')}" if run.usage.tokens else ""
    typer.echo(plain(f"Run {run.id}: {run.status}{tokens}"))
    for label, text in (("Report", run.report_url), ("Foundry said", run.error)):
        if text:
            typer.echo(plain(f"{label}: {text}"))


def _conclude(outcome: _Outcome, summaries: Sequence[_Summary], fail_under: float | None) -> None:
    """A run that judged nothing is a failure, so that an empty run never opens a release gate."""
    advice = " ".join(outcome.advice)
    if outcome.run.status != "completed" or not outcome.judged:
        raise ForwarderError(advice)
    if outcome.missing:
        note(f"{len(outcome.missing):,} of {len(outcome.missing) + len(outcome.judged):,} were not judged.")
    if advice:
        note(advice)
    unknown = [s.evaluator for s in summaries if s.pass_rate is None and s.errored]
    unrated = all(summary.pass_rate is None for summary in summaries)
    if fail_under is not None:
        rates = {s.evaluator: s.pass_rate for s in summaries if s.pass_rate is not None}
        if under := [f"{name} {percent(rate)}" for name, rate in rates.items() if rate < fail_under]:
            raise FailedCheckError(f"The pass rate is under {percent(fail_under)}: {', '.join(under)}.")
    if unknown and (unrated or fail_under is not None):
        raise ForwarderError(f"Every judgement of {', '.join(unknown)} errored, so there is no pass rate.")
    if unrated and fail_under is not None:
        raise ForwarderError("Every judgement was skipped, so there is no pass rate.")
    for s in summaries if fail_under is not None else ():
        unjudged = s.errored + len(outcome.missing)
        if s.pass_rate is not None and s.passed / (s.passed + s.failed + unjudged) < (fail_under or 0):
            raise ForwarderError(
                f"{s.evaluator} has no verdict on {unjudged:,}, and may be under {percent(fail_under)}."
            )


evaluate = typer.Typer(
    no_args_is_help=True,
    help="Create one Foundry run now and print its results.\n\n"
    "It needs FOUNDRY_PROJECT_ENDPOINT, FOUNDRY_MODEL_NAME and an Azure credential, such as `az login`, but "
    "no sidecar. The run is billed outside the budget and the daily limit, though it counts in the day's "
    "figures and `pause` stops it. Its scores stay out of `results`. "
    "With EVAL_FORWARDER_DRY_RUN=true, the requests are only printed.",
)

_STDIN = Path("-")
_AGENT_HOURS = 24
_ID_HOURS = 168  # Foundry's own default.


def _rate(text: str) -> float:
    try:
        return float(TypeAdapter(Annotated[float, Percent, Field(ge=0, le=1)]).validate_python(text))
    except ValidationError:
        raise typer.BadParameter("it takes a rate from 0 to 1, such as 0.9, or a percentage: 90%") from None


Ids = Annotated[
    list[str] | None,
    typer.Argument(metavar="ID", help="With none, or with -, they are read from standard input."),
]
Files = Annotated[
    list[Path] | None,
    typer.Option(
        "--file",
        "-f",
        metavar="FILE",
        help="IDs as a list, a CSV with a header, or JSON Lines. May be repeated.",
    ),
]
Evaluators = Annotated[
    str | None, typer.Option(metavar="A,B", help="In place of the settings' list: coherence,fluency.")
]
Name = Annotated[str | None, typer.Option(metavar="TEXT", help="The run's name in the portal.")]
NoWait = Annotated[bool, typer.Option("--no-wait", help="Print the new run's ID and exit.")]
Timeout = Annotated[
    float | None,
    typer.Option(metavar="SECONDS", min=0, help="Stop waiting. Default: EVAL_FORWARDER_RUN_TIMEOUT_SECONDS."),
]
FailUnder = Annotated[
    float | None,
    typer.Option(
        metavar="RATE",
        parser=_rate,
        help="Exit with 3 if any evaluator's pass rate is under this: 0.9 or 90%.",
    ),
]


@evaluate.command()
def traces(
    ids: Ids = None,
    file: Files = None,
    lookback_hours: Annotated[
        int, typer.Option(metavar="H", min=1, help="How far back to look.")
    ] = _ID_HOURS,
    evaluators: Evaluators = None,
    name: Name = None,
    no_wait: NoWait = False,
    timeout: Timeout = None,
    fail_under: FailUnder = None,
    force: Annotated[
        bool, typer.Option("--force", help="Create the run even if the traces seem never to have arrived.")
    ] = False,
    json: JsonOption = False,
) -> None:
    """Judge traces by their IDs.

    They must be in the project's Application Insights, where a trace ID is called operation_Id. A sidecar
    with the same state does not judge them again.
    """
    settings = start()
    source = definitions.traces(settings, _gather(ids, file, identifiers.TRACES), lookback_hours)
    carry_out(settings, source, Options(evaluators, name, no_wait, timeout, fail_under, json, force))


@evaluate.command()
def responses(
    ids: Ids = None,
    file: Files = None,
    evaluators: Evaluators = None,
    name: Name = None,
    no_wait: NoWait = False,
    timeout: Timeout = None,
    fail_under: FailUnder = None,
    json: JsonOption = False,
) -> None:
    """Judge stored responses by their IDs (resp_...).

    Foundry reads only the responses that this project has stored.
    """
    settings = start()
    source = definitions.responses(_gather(ids, file, identifiers.RESPONSES, definitions.MAX_ROWS))
    carry_out(settings, source, Options(evaluators, name, no_wait, timeout, fail_under, json))


@evaluate.command()
def conversations(
    ids: Ids = None,
    file: Files = None,
    lookback_hours: Annotated[
        int,
        typer.Option(
            metavar="H", min=1, max=definitions.MAX_CONVERSATION_HOURS, help="How far back to look."
        ),
    ] = _ID_HOURS,
    evaluators: Evaluators = None,
    name: Name = None,
    no_wait: NoWait = False,
    timeout: Timeout = None,
    fail_under: FailUnder = None,
    json: JsonOption = False,
) -> None:
    """Judge whole conversations by their IDs.

    An ID is the agent spans' gen_ai.conversation.id. The evaluators are those of
    EVAL_FORWARDER_CONVERSATION_EVALUATORS.
    """
    settings = start()
    source = definitions.conversations(
        settings, _gather(ids, file, identifiers.CONVERSATIONS), lookback_hours
    )
    carry_out(settings, source, Options(evaluators, name, no_wait, timeout, fail_under, json))


@evaluate.command()
def agent(
    agent_id: Annotated[
        str | None,
        typer.Argument(
            metavar="AGENT_ID", help="Its exact gen_ai.agent.id, such as support:3. Default: $AGENT_ID."
        ),
    ] = None,
    max_traces: Annotated[
        int, typer.Option(metavar="N", min=1, max=definitions.MAX_IDS, help="The most to judge.")
    ] = 50,
    lookback_hours: Annotated[
        int | None,
        typer.Option(metavar="H", min=1, help=f"Default: $TRACE_LOOKBACK_HOURS, or {_AGENT_HOURS}."),
    ] = None,
    smart: Annotated[
        bool, typer.Option("--smart", help="Have Foundry's smart filtering choose 15 traces or more.")
    ] = False,
    evaluators: Evaluators = None,
    name: Name = None,
    no_wait: NoWait = False,
    timeout: Timeout = None,
    fail_under: FailUnder = None,
    json: JsonOption = False,
) -> None:
    """Judge an agent's recent traces, as Foundry chooses.

    To have this sampler choose among them instead, use `backfill`.
    """
    settings = start()
    if not (agent_id := (agent_id or settings.agent_id or "").strip()):
        raise UsageError("Name an agent, as in `evaluate agent support:3`, or set AGENT_ID.")
    if smart and max_traces < definitions.MIN_SMART_TRACES:
        raise UsageError(
            f"--smart needs --max-traces from {definitions.MIN_SMART_TRACES} to {definitions.MAX_IDS}."
        )
    hours = lookback_hours or settings.trace_lookback_hours or _AGENT_HOURS
    if smart:
        source = definitions.smart(settings, agent_id, max_traces, hours, time.time())
    else:
        source = definitions.agent(settings, agent_id, max_traces, hours)
    carry_out(settings, source, Options(evaluators, name, no_wait, timeout, fail_under, json))


def _gather(
    arguments: Sequence[str] | None,
    files: Sequence[Path] | None,
    kind: IdKind,
    most: int = definitions.MAX_IDS,
) -> list[str]:
    words = [word for word in arguments or () if word != "-"]
    if path := next(filter(isfile, words), None):
        raise UsageError(f"{path} is a file. To read IDs from it, use --file {path}.")
    paths = list(files or ())
    if "-" in (arguments or ()) or not (words or paths or sys.stdin.isatty()):
        paths.append(_STDIN)
    given = identifiers.from_arguments(words, kind) + [id_ for path in paths for id_ in _read(path, kind)]
    if not (ids := list(dict.fromkeys(given))):
        raise UsageError(
            f"No {kind.noun} IDs were given. Give them as arguments, with --file or on standard input."
        )
    if len(ids) > most:
        raise UsageError(
            f"One run takes at most {most:,} {kind.noun} IDs, and there are {len(ids):,}. Split the list."
        )
    if len(ids) < len(given):
        note(f"Left out {len(given) - len(ids):,} repeated of {len(given):,} IDs.")
    return ids


def _read(path: Path, kind: IdKind) -> list[str]:
    piped = path == _STDIN
    name = "Standard input" if piped else str(path)
    try:
        with nullcontext(sys.stdin.buffer) if piped else path.open("rb") as stream:
            return identifiers.from_file(name, stream.read(identifiers.MAX_FILE_BYTES + 1), kind)
    except OSError as error:
        raise UsageError(f"Cannot read {name}: {error.strerror}.") from None
