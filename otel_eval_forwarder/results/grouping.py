"""One agent's findings, from its judged turns, a sample of its traffic and its unanswered turns."""

import math
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import compress, islice

import numpy as np
from scipy.sparse import csr_array, hstack
from xxhash import xxh3_64_hexdigest

from otel_eval_forwarder.ledger.findings import FindingRecord, Member
from otel_eval_forwarder.records.v1.sampling_pb2 import Candidate
from otel_eval_forwarder.sampling.hashes import Flags, Floats, HashRows, Indices
from otel_eval_forwarder.sampling.tokens import words_by_hash
from otel_eval_forwarder.turns.agents import split_version
from otel_eval_forwarder.turns.messages import Turn
from otel_eval_forwarder.turns.summary import Summary

# What findings are made from.

NO_ERROR = "no error recorded"  # The label of unanswered turns that have none.

Conversation = Turn | Summary
"""Either has a pick's request, answer and tools."""


@dataclass(frozen=True, kw_only=True)
class Judged:
    turn_id: str
    trace_id: str
    agent: str
    service_version: str
    at: float
    candidate: Candidate
    suspected: bool
    """Whether it was picked because it was likely to fail."""
    failed: Mapping[str, bool]
    """By evaluator, of those that passed or failed it."""
    reasons: Mapping[str, str] = field(default_factory=dict)

    @property
    def version(self) -> str:
        return split_version(self.agent)[1] or self.service_version


@dataclass(frozen=True, kw_only=True)
class TrafficSample:
    """A uniform draw from the `valid` turns that an agent had in a window."""

    agent: str
    end: float
    valid: int
    turns: Sequence[Candidate]


@dataclass(frozen=True, kw_only=True)
class Unanswered:
    """Turns that ended with one type of error, or with none."""

    version: str
    error: str
    at: float
    turns: int
    example: str
    """A trace ID."""


@dataclass(frozen=True, kw_only=True)
class Evidence:
    """Of one agent, over its versions."""

    agent: str
    judged: Sequence[Judged]
    traffic: Sequence[TrafficSample]
    unanswered: Sequence[Unanswered]
    turns: int
    """All those of its latest 24 hours, which is also the time that `unanswered` covers."""


@dataclass(frozen=True)
class Known:
    """A group that was found before."""

    id: str
    evaluator: str
    failing: frozenset[str]
    """Turn IDs."""


# How alike turns are: the cosine of their IDF-weighted words, less what any two of the agent's share.

_REQUEST = 1 / 3  # Of a turn's weight. The rest is the answer's and the tools', which say more of a failure.
_MOST_WORDS = 30  # A phrase in a script without spaces takes one for each character.


@dataclass(frozen=True)
class Profile:
    """How like some examples each turn is, where 1 is as alike as they are and 0 is like any turn."""

    judged: Floats
    """An example's figure leaves that example out."""
    traffic: Floats


class Similarity:
    def __init__(self, vectors: csr_array, judged: int) -> None:
        """The rows are the judged turns, and then the traffic."""
        self._judged = judged
        centre = (vectors[judged:] if vectors.shape[0] > judged else vectors).mean(axis=0)
        self._usual = vectors @ centre - centre @ centre / 2
        self._vectors = vectors
        self._rows: dict[int, Floats] = {}

    def to(self, turn: int) -> Floats:
        """Of every row to one judged turn."""
        if turn not in self._rows:
            products = self._vectors @ self._vectors[[turn]].toarray()[0]
            self._rows[turn] = (products - self._usual - self._usual[turn]).astype(np.float32)
        return self._rows[turn]

    def profile(self, examples: Indices) -> Profile:
        """Takes two examples or more."""
        total = np.sum([self.to(turn) for turn in examples], axis=0)
        mean = total / len(examples)
        mean[examples] = (total[examples] - [self.to(turn)[turn] for turn in examples]) / (len(examples) - 1)
        cohesion = np.median(mean[examples])
        scaled = mean / cohesion if cohesion > 0 else np.zeros_like(mean)
        return Profile(scaled[: self._judged], scaled[self._judged :])


@dataclass(frozen=True)
class Similarities:
    turns: Similarity
    requests: Similarity


def similarities(turns: Sequence[Candidate], judged: int) -> Similarities:
    """The judged turns come first, and then the traffic."""
    requests = _vectors(HashRows.unpack([turn.words for turn in turns]))
    responses = _vectors(
        HashRows.unpack([turn.answer + np.array(turn.path.tools, "<u4").tobytes() for turn in turns])
    )
    both = hstack([requests * _REQUEST**0.5, responses * (1 - _REQUEST) ** 0.5], format="csr")
    return Similarities(Similarity(both, judged), Similarity(requests, judged))


def distinctive(some: Sequence[bytes], others: Sequence[bytes]) -> dict[int, float]:
    """The words that a quarter of some texts share and that the others seldom have, the best first.

    A word's score is the share of the texts that repeat it, times the log of its lift over the others.
    """
    words, counts = np.unique(HashRows.unpack(some).hashes, return_counts=True)
    elsewhere = np.sort(HashRows.unpack(others).hashes)
    usual = (elsewhere.searchsorted(words, "right") - elsewhere.searchsorted(words) + 1) / (len(others) + 1)
    share = (counts - 1) / max(1, len(some) - 1)
    scores = np.where(share >= 0.25, share * np.log(np.maximum(share / usual, 1)), 0)
    best = np.argsort(-scores, kind="stable")[:_MOST_WORDS]
    return {int(words[i]): float(scores[i]) for i in best if scores[i] > scores[best[0]] / 6}


def _vectors(rows: HashRows) -> csr_array:
    """Of unit length."""
    _, columns, counts = np.unique(rows.hashes, return_inverse=True, return_counts=True)
    weights = np.log(rows.count / counts)[columns]
    weights /= np.sqrt(np.maximum(rows.sum(weights**2), 1e-9))[rows.owners]
    return csr_array((weights, columns, rows.bounds()), shape=(rows.count, max(1, len(counts))))


# Tells groups of failures from chance.
#
# A group grows from one failure. The turn most like the failures so far is added next, and only then is its
# verdict looked at. If failures fall at random, the likelihood ratio of those verdicts is a martingale, so it
# seldom grows large however the sampler chose the turns, and wherever the growth stops.

_FALSE_ALARMS = 0.02  # The most to expect of one agent's stored verdicts by one evaluator.
_SEVERITIES = np.array([0.5, 0.75, 0.95])[:, None]  # How much of what passes elsewhere may fail in a group.
LEAST_FAILURES = 4
_PATIENCE = 6  # Growth stops when the log of the ratio is this far below its peak.
_NEAR = 0.5  # Of the similarity at which the failures so far joined. A turn below that is of another kind.
_LEAST_SIMILARITY = 0.04  # Turns of one topic have 0.1 to 0.4. Far below that, they share no subject.
_PRIOR_PICKS = 5  # How many verdicts it takes to show that suspects fail more often than other picks.


@dataclass(frozen=True)
class Verdicts:
    """One evaluator's, over an agent's judged turns in the order of time."""

    judged: Flags
    failed: Flags
    suspected: Flags

    def rates(self, among: Flags) -> Floats:
        """Each turn's chance of failing by chance, going by these turns that were picked the same way."""
        plain, suspects = among & self.judged & ~self.suspected, among & self.judged & self.suspected
        usual = (self.failed[plain].sum() + 1) / (plain.sum() + 2)
        raised = (self.failed[suspects].sum() + _PRIOR_PICKS * usual) / (suspects.sum() + _PRIOR_PICKS)
        rates: Floats = np.where(self.suspected, max(usual, raised), usual)
        return rates


def new_groups(similarity: Similarity, verdicts: Verdicts, free: Flags) -> list[Indices]:
    """The failures of each group among the turns that are `free`.

    Groups are first grown against the rate of the picks that were not suspects. Each is then held to the
    rates of the turns in none of them, so that one broken topic does not hide another, and suspects that
    fail whatever they ask make no group.
    """
    needed = np.log(max(1, verdicts.failed.sum()) / _FALSE_ALARMS)
    free = free & verdicts.judged
    usual = verdicts.rates(free & ~verdicts.suspected)
    grown, settled = [], np.zeros_like(free)
    for seed in np.flatnonzero(free & verdicts.failed):
        if not settled[seed]:
            grown.append(_grow(similarity, verdicts.failed, usual, free, int(seed)))
            evidence, path = grown[-1]
            settled[path] |= evidence > 3 * needed  # Growing from each of these would find the same group.
    paths = []
    for evidence, path in sorted(grown, key=lambda one: -one[0]):
        if evidence >= needed and free[path].mean() > 0.5:
            paths.append(path[free[path]])
            free[paths[-1]] = False
    found = []
    for path in paths:
        # A rise in all of the agent's failures is no group, so the rate since the first must be passed too.
        rates = np.maximum(verdicts.rates(free), verdicts.rates(free & (np.arange(len(free)) >= path.min())))
        failures = path[verdicts.failed[path]]
        tested = path[1:]
        if len(failures) >= LEAST_FAILURES and _evidence(verdicts.failed[tested], rates[tested]) >= needed:
            found.append(failures)
    return found


def _grow(
    similarity: Similarity, failed: Flags, rates: Floats, free: Flags, seed: int
) -> tuple[float, Indices]:
    """The turns from the seed on, in the order that they joined, up to where the evidence is greatest."""
    left = free & (np.arange(len(free)) > seed)
    total = similarity.to(seed)[: len(free)].copy()
    path, joined_at = [seed], list[float]()
    best, length = 0.0, 1
    while left.any():
        turn = int(np.where(left, total, -np.inf).argmax())
        nearness = total[turn] / (len(joined_at) + 1)
        if nearness <= (max(_LEAST_SIMILARITY, _NEAR * np.mean(joined_at or 0))):
            break
        left[turn] = False
        path.append(turn)
        if failed[turn]:
            joined_at.append(nearness)
            total += similarity.to(turn)[: len(free)]
        evidence = _evidence(failed[path[1:]], rates[path[1:]])
        if evidence > best:
            best, length = evidence, len(path)
        elif evidence < best - _PATIENCE:
            break
    return best, np.array(path[:length])


def _evidence(failed: Flags, rates: Floats) -> float:
    """The log of how much likelier these verdicts are in a group than by chance."""
    ratios = np.where(failed, 1 + _SEVERITIES * (1 - rates) / rates, 1 - _SEVERITIES)
    return float(np.logaddexp.reduce(np.log(ratios).sum(axis=1)) - np.log(len(_SEVERITIES)))


# The kinds of request that fail clearly more often than an agent's others, and whether they still do.

MOST_JUDGED, MOST_TRAFFIC = 1000, 2048  # The newest. They bound the work for one agent.
_HALFWAY = 0.5  # A turn is of a kind if it is more like the kind's failures than like any turn.
# The evidence that opens or closes a group. Four passes close one that always failed.
_SWITCH = math.log(1000)


@dataclass(frozen=True, kw_only=True)
class FailureGroup:
    id: str | None
    """That of the known group which it continues."""
    evaluator: str
    is_open: bool
    turns: Sequence[Judged]
    """The judged turns of its kind since it began, oldest first."""
    spared: Sequence[Judged]
    """Those from before it began, and those of versions that pass it."""
    typical: Sequence[Judged]
    """Its failures, the most typical first."""
    request_words: Mapping[int, float]
    """How far each word, by its hash, sets its failures apart. The most distinctive comes first."""
    answer_words: Mapping[int, float]
    others_failure_rate: float
    traffic_share: float


def find_groups(
    judged: Sequence[Judged], traffic: Sequence[TrafficSample], known: Sequence[Known] = ()
) -> list[FailureGroup]:
    """For one agent, over its versions. A known group that the verdicts no longer support is left out."""
    judged = sorted(judged, key=lambda turn: (turn.at, turn.turn_id))[-MOST_JUDGED:]
    evaluators = sorted({name for turn in judged for name, failed in turn.failed.items() if failed})
    if not evaluators:
        return []
    agent = _Agent(judged, newest(traffic))
    return [group for name in evaluators for group in agent.groups(name, known)]


def newest(traffic: Sequence[TrafficSample]) -> list[TrafficSample]:
    kept, turns = [], 0
    for sample in sorted(traffic, key=lambda sample: -sample.end):
        if sample.turns and turns < MOST_TRAFFIC:
            kept.append(sample)
            turns += len(sample.turns)
    return kept


class _Agent:
    def __init__(self, judged: Sequence[Judged], traffic: Sequence[TrafficSample]) -> None:
        self._judged = judged
        self._versions = np.unique([turn.version for turn in judged], return_inverse=True)[1]
        self._all = [
            *(turn.candidate for turn in judged),
            *(turn for sample in traffic for turn in sample.turns),
        ]
        self._similar = similarities(self._all, len(judged))
        sizes = [len(sample.turns) for sample in traffic]
        self._weights = np.repeat([sample.valid / len(sample.turns) for sample in traffic], sizes)
        self._ends = np.repeat([sample.end for sample in traffic], sizes)

    def groups(self, evaluator: str, known: Sequence[Known]) -> list[FailureGroup]:
        verdicts = Verdicts(
            np.array([evaluator in turn.failed for turn in self._judged]),
            np.array([turn.failed.get(evaluator, False) for turn in self._judged]),
            np.array([turn.suspected for turn in self._judged]),
        )
        free, found = verdicts.judged.copy(), []

        def describe(known_id: str | None, examples: Indices) -> None:
            if free[examples].sum() < max(2, len(examples) / 2):  # Mostly part of a group already found.
                return
            examples = examples[free[examples]]
            profile = self._similar.turns.profile(examples)
            boundary = _boundary(
                profile.judged[free], verdicts.failed[free], examples[0] <= np.flatnonzero(free)
            )
            members = free & (profile.judged >= boundary)
            if group := self._group(known_id, evaluator, verdicts, members, profile, boundary):
                found.append(group)
                free[members] = False

        for one in known:
            if one.evaluator == evaluator:
                describe(
                    one.id, np.flatnonzero(verdicts.failed & [t.turn_id in one.failing for t in self._judged])
                )
        for examples in new_groups(self._similar.turns, verdicts, free):
            describe(None, np.sort(examples))
        return found

    def _group(
        self,
        known_id: str | None,
        evaluator: str,
        verdicts: Verdicts,
        members: Flags,
        profile: Profile,
        boundary: float,
    ) -> FailureGroup | None:
        failed = verdicts.failed
        usual = float(verdicts.rates(~members & ~verdicts.suspected)[0])
        exposed = np.flatnonzero(members & self._exposed(members, failed))
        start, is_open = _episode(failed[exposed], usual)
        if start is None:
            return None
        turns = exposed[start:]
        failures = turns[failed[turns]]
        if not known_id and len(failures) < LEAST_FAILURES:
            return None
        spared = members | (verdicts.judged & self._same_requests_answered_otherwise(failures, members))
        spared[turns] = False
        failing = [self._judged[place].candidate for place in failures]
        unlike = list(compress(self._all, np.r_[profile.judged, profile.traffic] < boundary))
        others = verdicts.judged & ~members
        return FailureGroup(
            id=known_id,
            evaluator=evaluator,
            is_open=is_open,
            turns=self._turns(turns),
            spared=self._turns(np.flatnonzero(spared)),
            typical=self._turns(failures[np.argsort(-profile.judged[failures], kind="stable")]),
            request_words=distinctive([turn.words for turn in failing], [turn.words for turn in unlike]),
            answer_words=distinctive([turn.answer for turn in failing], [turn.answer for turn in unlike]),
            others_failure_rate=float(failed[others].sum() / max(1, others.sum())),
            traffic_share=self._share(profile.traffic >= boundary, self._judged[failures[0]].at),
        )

    def _exposed(self, members: Flags, failed: Flags) -> Flags:
        """All turns but those of versions that pass this kind while one that fails it still runs."""
        size = self._versions.max() + 1
        fails, seen = (
            np.bincount(self._versions[some], minlength=size) for some in (members & failed, members)
        )
        failing = ((fails > 0) & (fails * seen.sum() >= seen * fails.sum() / 2))[self._versions]
        exposed: Flags = failing | (np.arange(len(failing)) > np.flatnonzero(failing).max(initial=-1))
        return exposed

    def _same_requests_answered_otherwise(self, failures: Indices, members: Flags) -> Flags:
        """The turns of other versions that ask the same, where those versions never answer this way."""
        other = ~np.isin(self._versions, self._versions[members])
        if not other.any() or len(failures) < 2:
            return np.zeros_like(members)
        return other & (self._similar.requests.profile(failures).judged >= _HALFWAY)

    def _share(self, alike: Flags, since: float) -> float:
        """Of the traffic since it began, as its answers may have been other ones before."""
        recent = self._ends >= min(since, self._ends.max(initial=0))
        # Its failures show that it is there, even if the sample has none.
        seen = max(self._weights[recent & alike].sum(), self._weights[recent].min(initial=np.inf) / 2)
        return float(seen / self._weights[recent].sum()) if recent.any() else 0.0

    def _turns(self, places: Indices) -> list[Judged]:
        return [self._judged[place] for place in places]


def _boundary(likeness: Floats, failed: Flags, since: Flags) -> float:
    """Halfway, or nearer where a neighbouring kind passes."""
    near = since & (likeness >= _HALFWAY)
    order = np.argsort(-likeness[near])
    steps, outcomes = likeness[near][order], failed[near][order]
    if not outcomes.any():
        return _HALFWAY
    last = int(np.cumsum(np.where(outcomes, 1, -outcomes.mean() / 2)).argmax())
    return float(steps[last] + steps[last + 1]) / 2 if last + 1 < len(steps) else _HALFWAY


def _episode(failed: Flags, usual: float) -> tuple[int | None, bool]:
    """Where the latest stretch of failing began, and whether it goes on. Two CUSUM tests take turns."""
    # The verdicts that follow a failure. Unlike the mean of all, theirs is not lowered by a mended stretch.
    again = failed[1:][failed[:-1]][: max(0, failed.sum() - 1)]
    rate = max((again.sum() + 1) / (len(again) + 2), (1 + usual) / 2)
    fail, passing = math.log(rate / usual), math.log((1 - rate) / (1 - usual))
    steps = [fail if one else passing for one in failed]
    began, is_open, total, since = None, False, 0.0, 0
    for place, step in enumerate(steps):
        total += -step if is_open else step
        if total <= 0:
            total, since = 0.0, place + 1
        elif total >= _SWITCH:
            began = began if is_open else since
            is_open, total, since = not is_open, 0.0, place + 1
    return began, is_open


# Names a group in its users' own distinctive words.

_PHRASES = 3
_CHARACTERS = 80
# A phrase must tell as much as a word that half of the failures have, at 12 times its usual rate. In any
# language, the words that only hold a sentence together are too common for that.
_TELLING = 1.25


def label(group: FailureGroup, typical: Sequence[Conversation]) -> str:
    """Where the requests have nothing in common, the answers do."""
    if phrases := _phrases(group.request_words, [turn.user_text for turn in typical]):
        return _cut(phrases)
    if phrases := _phrases(group.answer_words, [turn.answer for turn in typical]):
        return _cut(f"answers with: {phrases}")
    return _cut(f"like: {' '.join(typical[0].user_text.split())}") if typical else ""


def common_tools(typical: Sequence[Conversation]) -> list[str]:
    counts = Counter(name for turn in typical for name in set(turn.tools))
    return sorted(name for name, count in counts.items() if count >= 0.75 * len(typical))


def _phrases(ranked: Mapping[int, float], texts: Sequence[str]) -> str:
    """Each word, the most distinctive first, with the distinctive ones that usually stand beside it."""
    runs = [_runs(ranked, text) for text in texts]
    phrases: list[str] = []
    covered: set[int] = set()
    for word in ranked:
        around = Counter(run for some in runs for run in some if word in run[1])
        if around and word not in covered:
            phrase, words = max(around, key=lambda run: around[run] * len(run[1]) if around[run] > 1 else 0)
            is_new = not covered & words and not any(phrase in one or one in phrase for one in phrases)
            if (
                is_new
                and sum(map(ranked.__getitem__, words)) >= _TELLING
                and (len(phrase) > 1 or not phrases)
            ):
                phrases.append(phrase)
                covered |= words
    return ", ".join(phrases[:_PHRASES])


def _runs(ranked: Iterable[int], text: str) -> list[tuple[str, frozenset[int]]]:
    """The stretches of a text that hold only these words, which overlap in scripts without spaces."""
    folded = " ".join(unicodedata.normalize("NFKC", text[:4000]).casefold().split())
    words, places = words_by_hash(folded), []
    for word in (word for word in ranked if word in words):
        pattern = re.escape(words[word])
        whole = re.search(rf"(?<![\w'’]){pattern}(['’]\w+)?\b", folded)
        if match := whole or (None if folded.isascii() else re.search(pattern, folded)):
            places.append((*match.span(), word))
    runs: list[tuple[int, int, frozenset[int]]] = []
    for start, end, word in sorted(places):
        if runs and not folded[runs[-1][1] : start].strip(" -"):
            first, last, held = runs.pop()
            runs.append((first, max(last, end), held | {word}))
        else:
            runs.append((start, end, frozenset([word])))
    return [(folded[start:end], held) for start, end, held in runs]


def _cut(text: str) -> str:
    return text if len(text) <= _CHARACTERS else text[: _CHARACTERS - 1] + "…"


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
