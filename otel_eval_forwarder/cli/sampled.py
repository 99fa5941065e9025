"""Prints what `sample` and `backfill` made of each turn."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from otel_eval_forwarder.cli.output import plain, print_json, print_table
from otel_eval_forwarder.model.outcomes import VALID

if TYPE_CHECKING:
    from otel_eval_forwarder.selection.offline import Sampled, SampledWindow, Scores


def print_turns(
    selections: Sequence["SampledWindow"],
    *,
    as_json: bool,
    every: bool = False,
    scores: "Scores | None" = None,
    masked: Callable[[bytes], Mapping[str, int]] | None = None,
) -> None:
    """`masked` counts what redaction found in a turn, given its ID."""
    shown = [(one, turn) for one in selections for turn in (one.turns if every else one.picks)]
    rows = (
        _row(one, turn)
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
            "Scores": scores is not None,
            "Masked": masked is not None,
        }
        headers = ["Trace ID", "Span ID", "Agent", "Chosen", "Why", "Scores", "Masked", "User text"]
        headers = [header for header in headers if optional.get(header, True)]
        print_table(headers, ([cells[header] for header in headers] for cells in map(_cells, rows)))


def _row(selection: "SampledWindow", turn: "Sampled") -> dict[str, Any]:
    from otel_eval_forwarder.records.v1.sampling_pb2 import Decision
    from otel_eval_forwarder.sampling.reasons import explanation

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


def _scores(scores: "Scores", turn_id: bytes) -> list[dict[str, Any]]:
    shown = "evaluator", "verdict", "score", "reason", "model", "rubric_version"
    return [{name: getattr(one, name) for name in shown} for _, one in scores.get(turn_id, ())]


def _cells(row: Mapping[str, Any]) -> dict[str, object]:
    near = "" if row["distance"] is None else f" {row['distance']:.2f}"
    if row["nearest"]:
        near += f" from {row['nearest'][:8]}"
    why = f"{row['reason']}{near}{', junk' if row['junk'] and 'junk' not in row['reason'] else ''}"
    return {
        "Trace ID": row["trace_id"],
        "Span ID": row["span_id"],
        "Agent": row["agent"],
        "Chosen": row["chosen"] or "no",
        "Why": f"suspect: {', '.join(row['causes'])}" if row["causes"] else why,
        "Scores": "; ".join(map(_score, row.get("scores", ()))),
        "Masked": ", ".join(f"{count} {kind}" for kind, count in row.get("masked", {}).items()),
        "User text": plain(row["user_text"], 80),
    }


def _score(score: Mapping[str, Any]) -> str:
    number = "" if score["score"] is None else f" {score['score']:g}"
    wrong = score["verdict"] in ("fail", "errored")
    reason = f" ({plain(score['reason'], 120)})" if score["reason"] and wrong else ""
    return f"{score['evaluator']} {score['verdict']}{number}{reason}"


def summary_lines(selections: Sequence["SampledWindow"]) -> Iterator[str]:
    from otel_eval_forwarder.sampling.reasons import Reason
    from otel_eval_forwarder.selection.budget import ONE_OFF_HINT

    turns = [turn for selection in selections for turn in selection.turns]
    dispositions = [turn.disposition for turn in turns]
    refused = Counter((one.outcome, one.hint) for one in dispositions if one.outcome not in VALID)
    chosen = sum(len(selection.picks) for selection in selections)
    yield f"Chose {chosen} of {len(turns)} turns; {len(turns) - refused.total()} were valid."
    for (outcome, hint), count in refused.most_common():
        yield f"{count} {outcome}: {hint}"
    if one_offs := sum(1 for turn in turns if turn.decision and turn.decision.reason == Reason.ONE_OFF):
        yield f"{one_offs} {Reason.ONE_OFF}: {ONE_OFF_HINT}"
