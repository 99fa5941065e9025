"""One agent's findings, from its judged turns, a sample of its traffic and its unanswered turns."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import islice

from xxhash import xxh3_64_hexdigest

from otel_eval_forwarder.ledger.findings import FindingRecord, Member
from otel_eval_forwarder.results.grouping.groups import FailureGroup, find_groups
from otel_eval_forwarder.results.grouping.inputs import NO_ERROR, Conversation, Evidence, Judged, Known
from otel_eval_forwarder.results.grouping.labels import common_tools, label

_QUOTED = 12  # The examples that a label is made from.


def find(
    evidence: Evidence, read: Callable[[str], Conversation | None], known: Sequence[Known] = ()
) -> list[FindingRecord]:
    """`read` gives a pick's conversation by its turn ID, where that is still stored."""
    groups = find_groups(evidence.judged, evidence.traffic, known)
    return [*(_of_group(evidence, group, read) for group in groups), *_unanswered(evidence)]


def _of_group(
    evidence: Evidence, group: FailureGroup, read: Callable[[str], Conversation | None]
) -> FindingRecord:
    first = {one.candidate.wording: one for one in reversed(group.typical)}
    repeats_last = sorted(group.typical, key=lambda one: first[one.candidate.wording] is not one)
    readable = ((one.turn_id, turn) for one in repeats_last if (turn := read(one.turn_id)))
    typical = dict(islice(readable, _QUOTED))
    places = {turn_id: place for place, turn_id in enumerate(typical)}
    failures = [turn for turn in group.turns if turn.failed[group.evaluator]]

    def member(turn: Judged, *, counted: bool) -> Member:
        return Member(
            turn_id=turn.turn_id,
            trace_id=turn.trace_id,
            version=turn.version,
            at=turn.at,
            failed=turn.failed[group.evaluator],
            counted=counted,
            quoted=places.get(turn.turn_id),
        )

    return FindingRecord(
        id=group.id or _new_id(evidence.agent, group.evaluator, failures[0].turn_id),
        agent=evidence.agent,
        evaluator=group.evaluator,
        label=label(group, list(typical.values())),
        tools=common_tools(list(typical.values())),
        version=failures[0].version,
        first_seen=failures[0].at,
        last_seen=failures[-1].at,
        failed=len(failures),
        judged=len(group.turns),
        others_failure_rate=group.others_failure_rate,
        traffic_share=group.traffic_share,
        hurt_per_day=evidence.turns * group.traffic_share * len(failures) / len(group.turns),
        is_open=group.is_open,
        members=[
            *(member(t, counted=True) for t in group.turns),
            *(member(t, counted=False) for t in group.spared),
        ],
    )


def _unanswered(evidence: Evidence) -> Iterator[FindingRecord]:
    """They are counted, not sampled, so a second one with the same error makes a group."""
    by_error = defaultdict(list)
    for some in sorted(evidence.unanswered, key=lambda some: some.at):
        by_error[some.error].append(some)
    for error, all_of in by_error.items():
        if (turns := sum(some.turns for some in all_of)) > 1:
            members = [
                Member(turn_id=some.example, trace_id=some.example, version=some.version, at=some.at)
                for some in all_of
            ]
            yield FindingRecord(
                id=_new_id(evidence.agent, "", error),
                agent=evidence.agent,
                evaluator=None,
                label=error or NO_ERROR,
                version=members[0].version,
                first_seen=all_of[0].at,
                last_seen=all_of[-1].at,
                failed=turns,
                traffic_share=turns / max(turns, evidence.turns),
                hurt_per_day=turns,
                members=members,
            )


def _new_id(*parts: str) -> str:
    return xxh3_64_hexdigest("\n".join(parts).encode())[:10]
