"""Fills a ledger with selections as the merge records them, and with scores as Foundry's runs leave them."""

import itertools
import json
from collections import defaultdict
from dataclasses import dataclass, field

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from sqlalchemy import select

from otel_eval_forwarder.intake.tallies import Disposition, as_records, by_label, figures_of, has_labels
from otel_eval_forwarder.ledger.criteria import current_criteria, use_criteria
from otel_eval_forwarder.ledger.jobs import noted
from otel_eval_forwarder.ledger.judgements import Judgement
from otel_eval_forwarder.ledger.learning import record_choice
from otel_eval_forwarder.ledger.scores import store_scores
from otel_eval_forwarder.ledger.selections import Pick, Selection, record_selection
from otel_eval_forwarder.ledger.spending import spend
from otel_eval_forwarder.ledger.states import in_words
from otel_eval_forwarder.ledger.tables import batches, jobs, picks
from otel_eval_forwarder.model.criteria import Criteria
from otel_eval_forwarder.model.outcomes import Outcome
from otel_eval_forwarder.model.windows import Window
from otel_eval_forwarder.otlp.bundles import pack
from otel_eval_forwarder.records.v1.sampling_pb2 import Decision, ReferenceSample
from otel_eval_forwarder.records.v1.shortlist_pb2 import LabelCount, Tally
from otel_eval_forwarder.sampling.aggregation import aggregate
from otel_eval_forwarder.sampling.choice import Choice
from otel_eval_forwarder.sampling.vocabulary import Vocabulary
from otel_eval_forwarder.turns.agents import split_version
from otel_eval_forwarder.turns.summary import Summary

HOUR = 3600
NOON = 1_772_366_400  # 2026-03-01T12:00Z
NOW = NOON + 1800
REPORT = "https://ai.azure.com/report/1"
SPAN_ID = b"agentspn"

_ids = itertools.count(1)


def new_id():
    return f"{0xABCDEF << 104 | next(_ids):032x}"


@dataclass
class Chosen:
    """A pick. A lone verdict is that of `coherence`."""

    verdicts: str | dict | None = None
    kind: str = "baseline"
    text: str = "Where is my parcel?"
    answer: str = "It arrives on Friday."
    reason: str = "The judge's reason."
    state: str | None = None
    note: str = ""
    decision: dict = field(default_factory=dict)
    bundle: bytes | None = None
    trace_id: str = field(default_factory=new_id)
    version: str = ""
    model: str = ""
    criteria: dict = field(default_factory=dict)
    """Other fields of its scores' criteria."""
    later_turn_of: str | None = None
    labels: dict = field(default_factory=dict)
    weight: float = 1


def many(count, verdicts, kind="baseline", **more):
    return [Chosen(verdicts, kind, **more) for _ in range(count)]


def label(name, value, valid, unanswered=0, **figures):
    turns = valid + unanswered
    counts = {
        "turns": turns,
        "weight": turns,
        "valid": valid,
        "valid_weight": valid,
        "unanswered": unanswered,
    }
    return LabelCount(name=name, value=value, **counts | figures)


def export_request(trace_id, agent, text, answer):
    request = ExportTraceServiceRequest()
    span = request.resource_spans.add().scope_spans.add().spans.add(name="invoke_agent")
    span.trace_id, span.span_id = bytes.fromhex(trace_id), SPAN_ID
    span.start_time_unix_nano, span.end_time_unix_nano = NOON * 10**9, (NOON + 1) * 10**9
    attributes = {"gen_ai.operation.name": "invoke_agent", "gen_ai.agent.name": agent}
    for side, role, content in (("input", "user", text), ("output", "assistant", answer)):
        if content:
            message = {"role": role, "parts": [{"type": "text", "content": content}]}
            attributes[f"gen_ai.{side}.messages"] = json.dumps([message])
    for key, value in attributes.items():
        span.attributes.add(key=key).value.string_value = value
    return request.SerializeToString()


def add_round(
    ledger,
    chosen=(),
    *,
    agent="shop",
    valid=100,
    start=NOON - HOUR,
    seconds=HOUR,
    refused=None,
    left=(),
    report=REPORT,
    dry_run=False,
    limited=0,
    tallies=(),
    labels=(),
    traffic=(),
):
    """`left` are the decisions on candidates that were not chosen. Half of the valid turns are distinct.

    `tallies` are added to the counts, and `traffic` is the sample that findings need, as `Chosen` values.
    """
    end = start + seconds
    counts = {"eligible": valid - valid // 2, "duplicate": valid // 2} | (refused or {})
    tallies = [
        Tally(
            outcome=outcome,
            traces=n,
            example=bytes.fromhex(new_id()),
            hint_code="text",
            hint_detail=f"The fix for {outcome}.",
        )
        for outcome, n in counts.items()
    ] + list(tallies)
    given = {(one.name, one.value) for one in labels}
    labels = [*(one for one in _counted(agent, tallies) if (one.name, one.value) not in given), *labels]
    made = [_pick(one, agent, end - 1) for one in chosen]
    decisions = [*(pick.decision for pick in made), *left]
    selection = Selection(agent, "serve", Window(start, end), tallies, decisions, made, True, limited, labels)
    with ledger.write() as db:
        selection_id = record_selection(db, selection, now=end, dry_run=dry_run, replica="test")
        if traffic:
            turns = [*(pick.summary for pick in made), *(_summary(one, agent, end) for one in traffic)]
            records = list(aggregate(turns, Vocabulary()).candidates(range(len(turns))))
            sample = ReferenceSample(valid=valid, turns=records[len(made) :])
            record_choice(db, agent, selection_id, Choice([], b"", records[: len(made)], sample), end)
        if not dry_run:
            _judge(db, chosen, {"selection_id": selection_id, "agent": agent, "report_url": report}, end)


def _counted(agent, tallies):
    """The figures of all turns, and of the version that the agent's key names."""
    version = split_version(agent)[1]
    labels = (("version", version),) if version else ()
    kinds = [(Disposition(agent, Outcome(t.outcome), hint_code=t.hint_code), t.traces) for t in tallies]
    figures = [[n * each for each in figures_of(kind, None)] for kind, n in kinds if has_labels(kind)]
    return as_records(by_label((labels, one) for one in figures))


def _summary(one, agent, at):
    turn_id = bytes.fromhex(one.trace_id)
    labels = {"version": split_version(agent)[1] or one.version} | one.labels
    return Summary(
        turn_id=turn_id,
        trace_id=bytes.fromhex(one.later_turn_of or one.trace_id),
        agent=agent,
        outcome=Outcome.ELIGIBLE,
        user_text=one.text,
        answer=one.answer,
        started_at=at - 1,
        ended_at=at,
        conversation_id="conversation-1",
        labels=tuple(sorted(label for label in labels.items() if label[1])),
        weight=one.weight,
        agent_span_id=turn_id[8:] if one.later_turn_of else SPAN_ID,
    )


def _pick(one, agent, at):
    trace_id, summary = bytes.fromhex(one.trace_id), _summary(one, agent, at)
    reason = "baseline" if one.kind == "baseline" else "farthest"
    decision = Decision(turn_id=trace_id, kind=one.kind, **{"reason": reason} | one.decision)
    bundle = one.bundle or export_request(one.trace_id, agent, one.text, one.answer)
    return Pick(decision, summary, pack(bundle), delivered=False)


def _judge(db, chosen, run, at):
    key, sent = run["selection_id"], [one for one in chosen if one.verdicts]
    run = run | {
        "key": key,
        "kind": "baseline",
        "state": "scored",
        "replica": "test",
        "run_id": "run-1",
        "criteria": {"eval_id": "eval-1"},
    }
    db.execute(
        batches.insert().values(
            size=len(sent), input_tokens=1000 * len(sent), created_at=at, due_at=at, **run
        )
    )
    spend(db, at, traces=len(sent), tokens=1000 * len(sent))
    changes, scored = defaultdict(list), defaultdict(list)
    for one in chosen:
        changes[one.state or ("scored" if one.verdicts else "waiting"), one.note, bool(one.verdicts)].append(
            one.trace_id
        )
    for (state, note, was_sent), ids in changes.items():
        change = {"state": state, **noted(in_words(note))} | (
            {"attempts": 1, "batch_key": key} if was_sent else {}
        )
        db.execute(jobs.update().where(jobs.c.turn_id.in_(ids)), change)
    for one in sent:
        given = {"coherence": one.verdicts} if isinstance(one.verdicts, str) else one.verdicts
        for name, verdict in given.items():
            criteria = Criteria(evaluator=name, **{"judge": "traces", "model": one.model} | one.criteria)
            scored[criteria].append((one.trace_id, verdict, one.reason))
    for criteria, some in scored.items():
        add_scores(db, criteria, some, at + 600)


def add_score(db, turn_id, evaluator, verdict, *, reason="", at=0, **criteria):
    add_scores(
        db, Criteria(evaluator=evaluator, **{"judge": "traces"} | criteria), [(turn_id, verdict, reason)], at
    )


def add_scores(db, criteria, given, at=0):
    """Give one agent's picks each a verdict and a reason, and make the criteria current for it."""
    name, agent = criteria.evaluator, db.scalar(select(picks.c.agent).where(picks.c.turn_id == given[0][0]))
    others = [each for each in current_criteria(db, [agent], criteria.level) if each.evaluator != name]
    use_criteria(db, agent, [*others, criteria], at, criteria.level)
    points = {"pass": 5, "fail": 2}
    store_scores(db, [(id_, criteria, Judgement(name, v, points.get(v), why)) for id_, v, why in given], at)
