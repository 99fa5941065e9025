"""What the modes of `evaluate` share: creating the run, waiting, printing and the exit status."""

import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import closing
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING

import typer

from otel_eval_forwarder.cli.output import note, plain, print_json, print_table, progress
from otel_eval_forwarder.errors import ForwarderError, UsageError
from otel_eval_forwarder.judging.foundry.client import connect
from otel_eval_forwarder.judging.foundry.definitions import Definitions
from otel_eval_forwarder.judging.foundry.replies import EvalRun
from otel_eval_forwarder.judging.foundry.sources import Source
from otel_eval_forwarder.results.figures import counted, number, percent
from otel_eval_forwarder.settings import PREFIX, Settings

if TYPE_CHECKING:
    from otel_eval_forwarder.judging.foundry.one_off import OneOffResult


class UnderRateError(ForwarderError):
    exit_status = 3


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
    from otel_eval_forwarder.app.presence import Presence
    from otel_eval_forwarder.judging.foundry.credential import Credential
    from otel_eval_forwarder.judging.foundry.one_off import OneOff
    from otel_eval_forwarder.ledger.database import Ledger

    credential = Credential()
    with closing(connect(settings, credential)) as foundry, closing(Ledger(settings)) as ledger:
        if not options.force:
            source = Presence(settings, ledger, credential, note).checked(source)
        one_off = OneOff(settings, ledger, foundry, source, note)
        run = one_off.create(name, options.evaluators)
        if options.no_wait:
            one_off.leave(run)
            _print_run(run, one_off.eval_id, options)
            return
        note(f"Created run {run.id}. It goes on in Foundry if you stop waiting. {run.report_url}")
        with progress() as display:
            task = display.add_task("Queued", total=len(source.ids) or None)
            outcome = one_off.wait(
                run,
                settings.run_timeout_seconds if options.timeout is None else options.timeout,
                lambda run: display.update(task, description=plain(run.status), completed=run.items),
            )
    summaries = _summarise(outcome)
    (_print_rows if options.json else _print_tables)(outcome, summaries)
    _print_run(outcome.run, one_off.eval_id, options)
    _conclude(outcome, summaries, options.fail_under)


def _summarise(outcome: "OneOffResult") -> list[_Summary]:
    counts: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for judgements in outcome.judged.values():
        for judgement in judgements:
            counts[judgement.evaluator][judgement.verdict] += 1
    summaries = []
    for evaluator, count in counts.items():
        passed, failed = count["pass"], count["fail"]
        rate = passed / (passed + failed) if passed + failed else None
        summaries.append(_Summary(evaluator, rate, passed, failed, count["skipped"], count["errored"]))
    return summaries


def _print_rows(outcome: "OneOffResult", summaries: Sequence[_Summary]) -> None:
    for id_, judgements in outcome.judged.items():
        for judgement in judgements:
            print_json({"type": "score", outcome.subject: id_, **asdict(judgement)})
    for id_ in outcome.missing:
        print_json({"type": "missing", outcome.subject: id_})
    for summary in summaries:
        print_json({"type": "summary", **asdict(summary)})


def _print_tables(outcome: "OneOffResult", summaries: Sequence[_Summary]) -> None:
    for id_, judgements in outcome.judged.items():
        typer.echo(plain(id_))
        for each in judgements:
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


def _conclude(outcome: "OneOffResult", summaries: Sequence[_Summary], fail_under: float | None) -> None:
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
            raise UnderRateError(f"The pass rate is under {percent(fail_under)}: {', '.join(under)}.")
    if unknown and (unrated or fail_under is not None):
        raise ForwarderError(f"Every judgement of {', '.join(unknown)} errored, so there is no pass rate.")
    if unrated and fail_under is not None:
        raise ForwarderError("Every judgement was skipped, so there is no pass rate.")
