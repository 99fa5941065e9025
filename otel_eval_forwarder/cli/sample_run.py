"""What `sample` does: picks window by window, gets the picks' verdicts, and prints the result."""

import secrets
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from otel_eval_forwarder.cli.dataset import RowFormat, dataset_row
from otel_eval_forwarder.cli.output import note, print_json, progress
from otel_eval_forwarder.cli.sampled import Scores, summary_lines
from otel_eval_forwarder.errors import ForwarderError
from otel_eval_forwarder.files import FORMATS
from otel_eval_forwarder.files.loader import read_files
from otel_eval_forwarder.files.verdicts import VerdictFile
from otel_eval_forwarder.intake.limits import Collection
from otel_eval_forwarder.ledger.judgements import Usage
from otel_eval_forwarder.model.labels import VERSION
from otel_eval_forwarder.model.outcomes import Outcome
from otel_eval_forwarder.otlp.bundles import unpack
from otel_eval_forwarder.records.v1.bundle_pb2 import Bundle
from otel_eval_forwarder.redaction import open_redaction
from otel_eval_forwarder.redaction.placeholders import masked_in
from otel_eval_forwarder.results.formatting import counted
from otel_eval_forwarder.sampling.reasons import Reason
from otel_eval_forwarder.selection import offline
from otel_eval_forwarder.selection.offline import SampledWindow, Turns
from otel_eval_forwarder.settings import Settings
from otel_eval_forwarder.turns.summary import rules_from

Scorer = Callable[[Sequence[SampledWindow], Turns], Scores]
"""Gives the scores of one window's picks."""


def scorer_from(path: Path) -> Scorer:
    known = VerdictFile(path)

    def look_up(sampled: Sequence[SampledWindow], _: Turns) -> Scores:
        return {pick.summary.turn_id: known.on(pick.summary) for one in sampled for pick in one.picks}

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
            one.agent: [case_of(*turns[pick.turn_id]) for pick in one.picked] for one in sampled if one.picked
        }
        if not cases or judging.failure:
            return {}
        total, (most, usage) = sum(map(len, cases.values())), judging.ceiling(cases)
        tokens = f" and {amount(usage)}" if usage else ", whose tokens Foundry decides"
        note(f"Judging {counted(total, 'turn')}: at most {counted(most, 'judgement')}{tokens}.")
        with progress() as bar:
            task = bar.add_task("Judging", total=total)
            judged = judging.judge(cases, lambda done: bar.advance(task, done))
        shown = "evaluator", "verdict", "score", "reason", "model", "rubric_version"
        return {
            bytes.fromhex(turn_id): [{name: getattr(one, name) for name in shown} for one in judgements]
            for turn_id, judgements in judged.items()
        }

    with judge_now(settings, note) as judging:
        yield judge
        note(f"Spent {amount(judging.usage)}.")


def _gather(files: Sequence[Path], settings: Settings) -> Mapping[bytes, bytes]:
    redaction = open_redaction(settings, secrets.token_bytes)  # Nothing is stored, not even a key.
    collection = Collection(settings)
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
        self.scores: dict[bytes, Sequence[Any]] = {}
        replay = offline.OfflineSampler(self._turns, settings)
        for sampled in replay.windows(window_seconds):
            self.selections += sampled
            self.scores |= scorer(sampled, self._turns) if scorer else {}
            for one in sampled:
                replay.learn(one, {pick.turn_id: self._failed(pick.turn_id) for pick in one.picked})

    def masked_in(self, turn_id: bytes) -> dict[str, int]:
        return masked_in(unpack(self._turns[turn_id][1]))

    def print_rows(self, row_format: RowFormat) -> None:
        for turn_id in (pick.turn_id for one in self.selections for pick in one.picked):
            if row := dataset_row(row_format, turn_id, self._turns[turn_id][1]):
                scored = self._scored and row_format is not RowFormat.CHAT
                print_json(row | {"scores": self.scores.get(turn_id, [])} if scored else row)

    def print_findings(self, *, as_json: bool) -> None:
        from otel_eval_forwarder.cli.findings import print_replayed
        from otel_eval_forwarder.results.grouping import Judged, TrafficSample

        picks = [
            (
                Judged(
                    turn_id=candidate.turn_id.hex(),
                    trace_id=pick.summary.trace_id.hex(),
                    agent=one.agent,
                    service_version=dict(pick.summary.labels).get(VERSION, ""),
                    at=pick.summary.ended_at,
                    candidate=candidate,
                    suspected=pick.decision is not None and pick.decision.reason == Reason.SUSPECT,
                    failed=failed,
                    reasons={score["evaluator"]: score["reason"] for score in self.scores[candidate.turn_id]},
                ),
                pick.summary,
            )
            for one in self.selections
            for pick, candidate in zip(one.picks, one.picked, strict=True)
            if (failed := self._failed(candidate.turn_id))
        ]
        traffic = [
            TrafficSample(
                agent=one.agent, end=one.window.end, valid=one.reference.valid, turns=one.reference.turns
            )
            for one in self.selections
            if one.reference.turns
        ]
        unanswered = [
            summary for summary, _ in self._turns.values() if summary.outcome is Outcome.NO_RESPONSE
        ]
        print_replayed(picks, traffic, unanswered, json=as_json)

    def notes(self) -> Iterator[str]:
        yield from summary_lines(self.selections)
        picks = [pick.summary for one in self.selections for pick in one.picks]
        if self._scored:
            failed = Counter(any(by.values()) for pick in picks if (by := self._failed(pick.turn_id)))
            yield f"{failed.total()} of the {len(picks)} picks have a verdict, and {failed[True]} failed."
            return
        as_sent = self._settings.judge == "traces" and self._settings.deliver == "off"
        if count := as_sent * sum(pick.needs_copy for pick in picks):
            hint = Outcome.CONTENT_ELSEWHERE.hint
            yield f"{count} of the picks can't be scored by a trace run as they were sent. {hint}"

    def _failed(self, turn_id: bytes) -> dict[str, bool]:
        judged = (score for score in self.scores.get(turn_id, ()) if score["verdict"] in ("pass", "fail"))
        return {score["evaluator"]: score["verdict"] == "fail" for score in judged}
