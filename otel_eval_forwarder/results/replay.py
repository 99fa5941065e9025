"""The findings of a replay, which has no ledger."""

from collections import defaultdict
from collections.abc import Callable, Sequence

from otel_eval_forwarder.ledger.findings import FindingRecord
from otel_eval_forwarder.model.labels import VERSION
from otel_eval_forwarder.model.outcomes import Hint
from otel_eval_forwarder.model.windows import DAY_SECONDS
from otel_eval_forwarder.results.findings import MOST_EXAMPLES, MOST_IDS, Example, Finding
from otel_eval_forwarder.results.grouping import Evidence, Judged, TrafficSample, Unanswered, find
from otel_eval_forwarder.results.scope import moment
from otel_eval_forwarder.turns.agents import split_version
from otel_eval_forwarder.turns.summary import Summary


def replayed_findings(
    picks: Sequence[tuple[Judged, Summary]], traffic: Sequence[TrafficSample], unanswered: Sequence[Summary]
) -> list[Finding]:
    """The open ones. Those that hurt the most traffic come first."""
    by_id = {judged.turn_id: (judged, summary) for judged, summary in picks}
    judged, samples, crashes = defaultdict(list), defaultdict(list), defaultdict(list)
    for turn, _ in picks:
        judged[split_version(turn.agent)[0]].append(turn)
    for sample in traffic:
        samples[split_version(sample.agent)[0]].append(sample)
    for one in (one for one in unanswered if one.hint_code != Hint.PAUSED):
        agent, version = split_version(one.agent)
        crashes[agent].append(
            Unanswered(
                version=version or dict(one.labels).get(VERSION, ""),
                error=one.error,
                at=one.ended_at,
                turns=1,
                example=one.trace_id.hex(),
            )
        )
    found = []
    for agent in sorted({*judged, *crashes}):
        since = (
            max([*(s.end for s in samples[agent]), *(c.at for c in crashes[agent])], default=0) - DAY_SECONDS
        )
        recent = [crash for crash in crashes[agent] if crash.at > since]
        evidence = Evidence(
            agent=agent,
            judged=judged[agent],
            traffic=samples[agent],
            unanswered=recent,
            turns=sum(sample.valid for sample in samples[agent] if sample.end > since) + len(recent),
        )
        found += find(evidence, lambda turn_id: by_id[turn_id][1])
    ranked = sorted((one for one in found if one.is_open), key=lambda one: (-one.hurt_per_day, one.id))
    return [_finding(one, by_id.__getitem__) for one in ranked]


def _finding(found: FindingRecord, pick: Callable[[str], tuple[Judged, Summary]]) -> Finding:
    failing = [member for member in reversed(found.members) if member.counted and member.failed]
    quoted = sorted((member.quoted, member.turn_id) for member in failing if member.quoted is not None)
    return Finding(
        id=found.id,
        agent=found.agent,
        evaluator=found.evaluator,
        label=found.label,
        state="open",
        failed=found.failed,
        judged=found.judged,
        others_failure_rate=found.others_failure_rate,
        traffic_share=found.traffic_share,
        hurt_per_day=found.hurt_per_day,
        tools=list(found.tools),
        version=found.version,
        first_seen=moment(found.first_seen),
        last_seen=moment(found.last_seen),
        closed_at=None,
        trace_ids=list(dict.fromkeys(member.trace_id for member in failing[:MOST_IDS])),
        examples=[
            Example(
                judged.trace_id,
                judged.turn_id,
                summary.user_text,
                judged.reasons.get(found.evaluator or "", ""),
            )
            for judged, summary in (pick(turn_id) for _, turn_id in quoted[:MOST_EXAMPLES])
        ],
    )
