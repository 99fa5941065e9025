"""Runs `sample`, and prints what it and `backfill` made of each turn."""

import secrets
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from otel_eval_forwarder.cli.export import RowFormat
from otel_eval_forwarder.cli.judging import amount, judge_with_progress, score_row
from otel_eval_forwarder.cli.output import note, plain, print_json, print_table, progress
from otel_eval_forwarder.errors import ForwarderError
from otel_eval_forwarder.files import FORMATS
from otel_eval_forwarder.files.loader import read_files
from otel_eval_forwarder.files.verdicts import KnownVerdict, VerdictFile
from otel_eval_forwarder.intake.limits import TraceCollector
from otel_eval_forwarder.ledger.judgements import Judgement
from otel_eval_forwarder.model.criteria import Criteria, Level
from otel_eval_forwarder.model.outcomes import VALID, Outcome
from otel_eval_forwarder.otlp.bundles import unpack
from otel_eval_forwarder.records.v1.bundle_pb2 import Bundle
from otel_eval_forwarder.records.v1.sampling_pb2 import Decision
from otel_eval_forwarder.redaction import open_redaction
from otel_eval_forwarder.redaction.placeholders import masked_in
from otel_eval_forwarder.results.assessment import assess
from otel_eval_forwarder.sampling.reasons import Reason, explanation
from otel_eval_forwarder.selection import offline
from otel_eval_forwarder.selection.budget import ONE_OFF_HINT
from otel_eval_forwarder.selection.conversations import conversations_among
from otel_eval_forwarder.selection.offline import Sampled, SampledWindow, Scores, Turns
from otel_eval_forwarder.settings import Settings
from otel_eval_forwarder.turns.summary import Summary, rules_from

_NO_CONVERSATIONS = (
    "No turn has a conversation ID. Set gen_ai.conversation.id or session.id on the agent's spans."
)

Scorer = Callable[[Sequence[SampledWindow], Turns], Scores]
"""Gives the scores of one window's picks."""


def scorer_from(path: Path, level: Level) -> Scorer:
    known = VerdictFile(path)

    def score(given: KnownVerdict) -> tuple[Criteria, Judgement]:
        criteria = Criteria(
            evaluator=given.evaluator, judge="file", level=level, rubric_version=given.criteria_id
        )
        return criteria, Judgement(given.evaluator, "pass" if given.passed else "fail", None, given.reason)

    def look_up(sampled: Sequence[SampledWindow], _: Turns) -> Scores:
        picks = (pick.summary for one in sampled for pick in one.picks)
        return {pick.turn_id: [*map(score, known.on(pick))] for pick in picks}

    return look_up


@contextmanager
def judging_scorer(settings: Settings, level: Level) -> Iterator[Scorer]:
    """Print within it: if the judge fails, that is raised on leaving, and what was paid for is not lost."""
    from otel_eval_forwarder.app.judging import open_command
    from otel_eval_forwarder.judging.judge import Subject

    def subject(summary: Summary, packed: bytes) -> Subject:
        return Subject(summary.turn_id.hex(), summary.agent, lambda: packed, summary.trace_id.hex(), level)

    def judge(sampled: Sequence[SampledWindow], turns: Turns) -> Scores:
        subjects = [subject(*turns[pick.summary.turn_id]) for one in sampled for pick in one.picks]
        return {bytes.fromhex(id_): scored for id_, scored in judge_with_progress(command, subjects).items()}

    with open_command(settings, note) as command:
        yield judge
        note(f"Spent {amount(settings, command.usage)}.")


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
        self,
        files: Sequence[Path],
        settings: Settings,
        window_seconds: int | None,
        scorer: Scorer | None,
        level: Level,
    ) -> None:
        bundles = _gather(files, settings)
        with progress() as bar:
            task = bar.add_task("Sampling", total=len(bundles))
            self._turns = offline.read(bundles, rules_from(settings), lambda done: bar.advance(task, done))
        if level is Level.CONVERSATION:
            self._turns = conversations_among(self._turns, settings)
            if not self._turns:
                raise ForwarderError(_NO_CONVERSATIONS)
        self._settings, self._scored, self._level = settings, scorer is not None, level
        self.selections: list[SampledWindow] = []
        self.scores: dict[bytes, Sequence[tuple[Criteria, Judgement]]] = {}
        sampler = offline.OfflineSampler(self._turns, settings, level)
        self.ledger = sampler.ledger
        for sampled in sampler.windows(window_seconds):
            self.selections += sampled
            if scorer:
                self.scores |= scorer(sampled, self._turns)
                for one in sampled:
                    sampler.learn(one, self.scores)
                assess(self.ledger, sampled[0].window.end)

    def masked_in(self, turn_id: bytes) -> dict[str, int]:
        return masked_in(unpack(packed)) if (packed := self._turns[turn_id][1]) else {}

    def print_rows(self, row_format: RowFormat) -> None:
        from otel_eval_forwarder.results.dataset import exported
        from otel_eval_forwarder.results.scope import Scope

        turn_ids = [pick.summary.turn_id.hex() for one in self.selections for pick in one.picks]
        for row in exported(self.ledger, turn_ids, row_format, Scope(level=self._level)):
            print_json(row)

    def print_findings(self, *, as_json: bool) -> None:
        from otel_eval_forwarder.cli.findings import print_current

        print_current(self.ledger, json=as_json)

    def notes(self) -> Iterator[str]:
        yield from summary_lines(self.selections, self._level)
        picks = [pick.summary for one in self.selections for pick in one.picks]
        if self._scored:
            verdicts = [{one.verdict for _, one in self.scores.get(pick.turn_id, ())} for pick in picks]
            failed = Counter("fail" in some for some in verdicts if some & {"pass", "fail"})
            yield f"{failed.total()} of the {len(picks)} picks have a verdict, and {failed[True]} failed."
            return
        as_sent = self._settings.judge_kind.reads_insights and self._settings.deliver == "off"
        if count := as_sent * sum(pick.needs_copy for pick in picks):
            hint = Outcome.CONTENT_ELSEWHERE.hint
            yield f"{count} of the picks can't be scored by a trace run as they were sent. {hint}"


def print_turns(
    selections: Sequence[SampledWindow],
    *,
    as_json: bool,
    every: bool = False,
    details: bool = False,
    scores: Scores | None = None,
    masked: Callable[[bytes], Mapping[str, int]] | None = None,
    level: Level = Level.TURN,
) -> None:
    """`masked` counts what redaction found in a turn, given its ID."""
    shown = [(one, turn) for one in selections for turn in (one.turns if every else one.picks)]
    rows = (
        _row(one, turn)
        | ({} if level is Level.TURN else {"level": level, "conversation_id": turn.summary.conversation_id})
        | ({} if scores is None else {"scores": _scores(scores, turn.summary.turn_id)})
        | ({"masked": masked(turn.summary.turn_id)} if masked else {})
        for one, turn in shown
    )
    if as_json:
        for row in rows:
            print_json(row)
    elif shown:
        optional = {
            "Span ID": any(turn.summary.many_turns for _, turn in shown),
            "Trace ID": level is Level.TURN,
            "Conversation": level is Level.CONVERSATION,
            "Details": details,
            "Scores": scores is not None,
            "Masked": masked is not None,
        }
        headers = [
            "Trace ID",
            "Span ID",
            "Conversation",
            "Agent",
            "Chosen",
            "Why",
            "Details",
            "Scores",
            "Masked",
            "User text",
        ]
        headers = [header for header in headers if optional.get(header, True)]
        print_table(headers, ([cells[header] for header in headers] for cells in map(_cells, rows)))


def _row(selection: SampledWindow, turn: Sampled) -> dict[str, Any]:
    summary, disposition = turn.summary, turn.disposition
    decision = turn.decision or Decision(reason=disposition.reason)
    if turn.copy_of:
        decision = Decision(reason="duplicate", distance=0, nearest=turn.copy_of, junk=decision.junk)
    return {
        "trace_id": summary.trace_id.hex(),
        "span_id": summary.agent_span_id.hex() or None,
        "turn_id": summary.turn_id.hex(),
        "agent": selection.agent,
        "outcome": disposition.outcome,
        "chosen": turn.chosen,
        "user_text": summary.user_text,
        "reason": decision.reason or disposition.outcome,
        "why": explanation(decision) if decision.reason else disposition.outcome.meaning,
        "hint": disposition.hint or None,
        "distance": round(decision.distance, 3) if decision.HasField("distance") else None,
        "nearest": decision.nearest.hex() or None,
        "junk": decision.junk if turn.decision else None,
        "stands_for": round(decision.stands_for, 1) if decision.kind else None,
        "causes": list(decision.suspicion.causes),
        "window_start": selection.window.start,
        "window_end": selection.window.end,
    }


def _scores(scores: Scores, turn_id: bytes) -> list[dict[str, Any]]:
    return [score_row(*one) for one in scores.get(turn_id, ())]


def _cells(row: Mapping[str, Any]) -> dict[str, object]:
    nearest = f" from {row['nearest'][:8]}" if row["nearest"] else ""
    details = [
        "" if row["distance"] is None else f"distance {row['distance']:.2f}{nearest}",
        "junk" if row["junk"] else "",
        f"stands for {row['stands_for']:,.0f}" if row["stands_for"] else "",
    ]
    return {
        "Trace ID": row["trace_id"],
        "Span ID": row["span_id"],
        "Conversation": row.get("conversation_id"),
        "Agent": row["agent"],
        "Chosen": row["chosen"] or "no",
        "Why": f"{row['reason']}: {', '.join(row['causes'])}" if row["causes"] else row["reason"],
        "Details": ", ".join(filter(None, details)),
        "Scores": "; ".join(map(_score, row.get("scores", ()))),
        "Masked": ", ".join(f"{count} {kind}" for kind, count in row.get("masked", {}).items()),
        "User text": plain(row["user_text"], 80),
    }


def _score(score: Mapping[str, Any]) -> str:
    number = "" if score["score"] is None else f" {score['score']:g}"
    wrong = score["verdict"] in ("fail", "errored")
    reason = f" ({plain(score['reason'], 120)})" if score["reason"] and wrong else ""
    return f"{score['evaluator']} {score['verdict']}{number}{reason}"


def summary_lines(selections: Sequence[SampledWindow], level: Level = Level.TURN) -> Iterator[str]:
    turns = [turn for selection in selections for turn in selection.turns]
    dispositions = [turn.disposition for turn in turns]
    refused = Counter((one.outcome, one.hint) for one in dispositions if one.outcome not in VALID)
    chosen = sum(len(selection.picks) for selection in selections)
    yield f"Chose {chosen} of {len(turns)} {level}s; {len(turns) - refused.total()} were valid."
    for (outcome, hint), count in refused.most_common():
        yield f"{count} {outcome}: {hint}"
    if one_offs := sum(1 for turn in turns if turn.decision and turn.decision.reason == Reason.ONE_OFF):
        yield f"{one_offs} {Reason.ONE_OFF}: {ONE_OFF_HINT}"
