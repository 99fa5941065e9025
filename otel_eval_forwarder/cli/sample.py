"""`sample`: the pipeline over files of traces."""

import secrets
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Annotated

import typer

from otel_eval_forwarder.cli.export import RowFormat
from otel_eval_forwarder.cli.output import JsonOption, note, print_json, progress, start
from otel_eval_forwarder.cli.sampled import print_turns, summary_lines
from otel_eval_forwarder.errors import ForwarderError, UsageError
from otel_eval_forwarder.files import FORMATS
from otel_eval_forwarder.files.loader import read_files
from otel_eval_forwarder.files.verdicts import KnownVerdict, VerdictFile
from otel_eval_forwarder.intake.open_traces import TraceCollector
from otel_eval_forwarder.ledger.judgements import Judgement, Usage
from otel_eval_forwarder.model.criteria import Criteria
from otel_eval_forwarder.model.outcomes import Outcome
from otel_eval_forwarder.otlp.bundles import unpack
from otel_eval_forwarder.records.v1.bundle_pb2 import Bundle
from otel_eval_forwarder.redaction import open_redaction
from otel_eval_forwarder.redaction.placeholders import masked_in
from otel_eval_forwarder.results.formatting import counted
from otel_eval_forwarder.selection import offline
from otel_eval_forwarder.selection.offline import SampledWindow, Scores, Turns
from otel_eval_forwarder.settings import Settings
from otel_eval_forwarder.turns.summary import rules_from


def sample(
    files: Annotated[
        list[Path],
        typer.Argument(
            metavar="FILE...",
            help=f"{FORMATS}. - is standard input.",
        ),
    ],
    budget: Annotated[
        int | None,
        typer.Option(min=0, max=10_000, help="Turns for each agent and window. Default: as for serve, 25."),
    ] = None,
    window_seconds: Annotated[
        int | None, typer.Option(min=1, help="Split by end time into windows of this length. Default: one.")
    ] = None,
    every: Annotated[bool, typer.Option("--all", help="Print every turn, with its outcome and why.")] = False,
    as_json: JsonOption = False,
    row_format: Annotated[
        RowFormat | None,
        typer.Option("--format", case_sensitive=False, help="Print the picks as a data set, as export does."),
    ] = None,
    judge: Annotated[
        bool, typer.Option("--judge", help="Have the picks judged now, and print the scores. This spends.")
    ] = False,
    verdicts: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="Replay with known verdicts: JSON Lines of trace_id and passed, or what export wrote. "
            "Each window learns from the picks of those before it.",
        ),
    ] = None,
    findings: Annotated[
        bool, typer.Option("--findings", help="Print the kinds of request that fail, in place of the picks.")
    ] = False,
) -> None:
    """Print the turns that would be chosen from files of traces.

    No turn is stored, and none is sent without --judge. A trace may be spread over several files, logs
    included. The settings for reading and sampling apply as in serve, the daily limit aside.
    """
    settings = start()
    if row_format and every:
        raise UsageError("--format writes the chosen turns only, so it does not go with --all.")
    if judge and verdicts:
        raise UsageError("Give --judge or --verdicts, not both.")
    if findings and not (judge or verdicts):
        raise UsageError("--findings needs verdicts: add --judge or --verdicts FILE.")
    if findings and (every or row_format):
        raise UsageError("--findings prints in place of the turns, so it does not go with --all or --format.")
    if budget is not None:
        settings = settings.model_copy(update={"budget": budget, "agent_budgets": {}})
    from otel_eval_forwarder.cli.sample import SampleRun, judging_scorer, scorer_from

    known = scorer_from(verdicts) if verdicts else None
    with judging_scorer(settings) if judge else nullcontext(known) as scorer:
        run = SampleRun(files, settings, window_seconds, scorer)
        if findings:
            run.print_findings(as_json=as_json)
        elif row_format:
            run.print_rows(row_format)
        else:
            scores = run.scores if scorer else None
            masked = run.masked_in if settings.redacting else None
            print_turns(run.selections, as_json=as_json, every=every, scores=scores, masked=masked)
        sys.stdout.flush()
        for line in run.notes():
            note(line)


Scorer = Callable[[Sequence[SampledWindow], Turns], Scores]
"""Gives the scores of one window's picks."""


def scorer_from(path: Path) -> Scorer:
    known = VerdictFile(path)

    def score(given: KnownVerdict) -> tuple[Criteria, Judgement]:
        criteria = Criteria(evaluator=given.evaluator, judge="file", rubric_version=given.criteria_id)
        return criteria, Judgement(given.evaluator, "pass" if given.passed else "fail", None, given.reason)

    def look_up(sampled: Sequence[SampledWindow], _: Turns) -> Scores:
        picks = (pick.summary for one in sampled for pick in one.picks)
        return {pick.turn_id: [*map(score, known.on(pick))] for pick in picks}

    return look_up


@contextmanager
def judging_scorer(settings: Settings) -> Iterator[Scorer]:
    """Print within it: if the judge fails, that is raised on leaving, and what was paid for is not lost."""
    from otel_eval_forwarder.judging.now import case_of, judge_now

    def amount(usage: Usage) -> str:
        cost = settings.cost(usage.tokens, usage.output_tokens)
        return counted(usage.tokens, "token") + ("" if cost is None else f" ({settings.money(cost)})")

    def judge(sampled: Sequence[SampledWindow], turns: Turns) -> Scores:
        cases = {
            one.agent: [case_of(*turns[pick.summary.turn_id]) for pick in one.picks]
            for one in sampled
            if one.picks
        }
        if not cases or judging.failure:
            return {}
        total, (most, usage) = sum(map(len, cases.values())), judging.ceiling(cases)
        tokens = f" and {amount(usage)}" if usage else ", whose tokens Foundry decides"
        note(f"Judging {counted(total, 'turn')}: at most {counted(most, 'judgement')}{tokens}.")
        with progress() as bar:
            task = bar.add_task("Judging", total=total)
            judged = judging.judge(cases, lambda done: bar.advance(task, done))
        return {
            bytes.fromhex(turn_id): [(criteria_of(one), one) for one in judgements]
            for turn_id, judgements in judged.items()
        }

    def criteria_of(one: Judgement) -> Criteria:
        return Criteria(
            evaluator=one.evaluator, judge=settings.judge, model=one.model, rubric_version=one.rubric_version
        )

    with judge_now(settings, note) as judging:
        yield judge
        note(f"Spent {amount(judging.usage)}.")


def _gather(files: Sequence[Path], settings: Settings) -> Mapping[bytes, bytes]:
    redaction = open_redaction(settings, secrets.token_bytes)  # Nothing is stored, not even a key.
    collection = TraceCollector(settings)
    with progress() as bar:
        read_files(
            bar.track(files, description="Reading"), collection.add, lambda line: note(f"Warning: {line}")
        )
    bundles = collection.bundles()
    if not any(Bundle.FromString(unpack(packed)).spans for packed in bundles.values()):
        rest = "Give the traces' file with that of their logs." if bundles else f"These are read: {FORMATS}."
        raise ForwarderError(f"There is no usable span in {', '.join(map(str, files))}. {rest}")
    return redaction.bundles(bundles)


class SampleRun:
    def __init__(
        self, files: Sequence[Path], settings: Settings, window_seconds: int | None, scorer: Scorer | None
    ) -> None:
        bundles = _gather(files, settings)
        with progress() as bar:
            task = bar.add_task("Sampling", total=len(bundles))
            self._turns = offline.read(bundles, rules_from(settings), lambda done: bar.advance(task, done))
        self._settings, self._scored = settings, scorer is not None
        self.selections: list[SampledWindow] = []
        self.scores: dict[bytes, Sequence[tuple[Criteria, Judgement]]] = {}
        sampler = offline.OfflineSampler(self._turns, settings)
        self.ledger = sampler.ledger
        for sampled in sampler.windows(window_seconds):
            self.selections += sampled
            if scorer:
                self.scores |= scorer(sampled, self._turns)
                for one in sampled:
                    sampler.learn(one, self.scores)

    def masked_in(self, turn_id: bytes) -> dict[str, int]:
        return masked_in(unpack(self._turns[turn_id][1]))

    def print_rows(self, row_format: RowFormat) -> None:
        from otel_eval_forwarder.results.dataset import exported

        turn_ids = [pick.summary.turn_id.hex() for one in self.selections for pick in one.picks]
        for row in exported(self.ledger, turn_ids, row_format):
            print_json(row)

    def print_findings(self, *, as_json: bool) -> None:
        from otel_eval_forwarder.cli.findings import print_current
        from otel_eval_forwarder.results.assessment import assess

        assess(self.ledger, max((one.window.end for one in self.selections), default=0))
        print_current(self.ledger, json=as_json)

    def notes(self) -> Iterator[str]:
        yield from summary_lines(self.selections)
        picks = [pick.summary for one in self.selections for pick in one.picks]
        if self._scored:
            verdicts = [{one.verdict for _, one in self.scores.get(pick.turn_id, ())} for pick in picks]
            failed = Counter("fail" in some for some in verdicts if some & {"pass", "fail"})
            yield f"{failed.total()} of the {len(picks)} picks have a verdict, and {failed[True]} failed."
            return
        as_sent = self._settings.judge == "traces" and self._settings.deliver == "off"
        if count := as_sent * sum(pick.needs_copy for pick in picks):
            hint = Outcome.CONTENT_ELSEWHERE.hint
            yield f"{count} of the picks can't be scored by a trace run as they were sent. {hint}"
