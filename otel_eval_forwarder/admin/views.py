"""The data of each page, which its template and its JSON route share."""

from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from itertools import permutations

import msgspec

from otel_eval_forwarder.admin.query import CoveredTimes, Listing, OpenWindow, PageRequest, page_of
from otel_eval_forwarder.errors import UsageError
from otel_eval_forwarder.ledger.states import Kind, Verdict
from otel_eval_forwarder.metrics import Metrics
from otel_eval_forwarder.model.criteria import Level
from otel_eval_forwarder.model.outcomes import Outcome
from otel_eval_forwarder.receiver.protocols import Mismatch
from otel_eval_forwarder.results import funnel, review_queue, spending
from otel_eval_forwarder.results.comparison import Comparison, compare, worse_versions
from otel_eval_forwarder.results.excerpts import SearchTerms
from otel_eval_forwarder.results.explanation import Explanation, explanation, picks_of, turns_of
from otel_eval_forwarder.results.failures import Failure
from otel_eval_forwarder.results.feedback import Feedback, UnmetRequests, total_feedback, unmet
from otel_eval_forwarder.results.findings import (
    CoursePeriod,
    Finding,
    VersionVerdicts,
    course,
    finding_by_id,
    findings,
    unanswered_course,
)
from otel_eval_forwarder.results.funnel import (
    Funnel,
    PickSummary,
    RefusalCount,
    Setback,
    WindowSummary,
)
from otel_eval_forwarder.results.rates import (
    JointRate,
    Period,
    Rate,
    Report,
    has_conversation_ids,
    history,
    rates,
    reports,
)
from otel_eval_forwarder.results.review_queue import Question, ReviewedRate, place_in_queue, reviewed_rates
from otel_eval_forwarder.results.reviews import Agreement, ListedReview, agreement, listed_reviews
from otel_eval_forwarder.results.scope import (
    NotFoundError,
    Scope,
    keys_called,
    parse_range,
    stored_agents,
)
from otel_eval_forwarder.results.scores import Score, scores_of
from otel_eval_forwarder.results.search import MAX_SEARCHED, Excerpt, excerpts_of, matching, titles_of
from otel_eval_forwarder.results.slices import TurnFigures, by_value, label_sizes, named_version
from otel_eval_forwarder.results.spending import AgentSpending, Day, EvaluatorSpending, Month
from otel_eval_forwarder.results.traffic import Traffic, has_read_turns, open_traffic, traffic
from otel_eval_forwarder.results.transcript import Line, transcript
from otel_eval_forwarder.selection.limits import Today, today
from otel_eval_forwarder.settings import Settings
from otel_eval_forwarder.turns.agents import split_version

_LEADING_FINDINGS = 5  # The overview and an agent's page begin with this many.
_AGENTS_PER_PAGE = 50
_FINDINGS_PER_PAGE = 25
_EXAMPLES_PER_PAGE = 10
_SPENDERS_PER_PAGE = 12
_MATCHES_PER_PAGE = 20
_VALUES = 12  # Of each label on an agent's page.
_CHARTED_DAYS = 30


class FindingsView(msgspec.Struct, frozen=True):
    findings: Listing[Finding]
    """Open findings come first, and then the closed and the dismissed."""


class UnansweredExample(msgspec.Struct, frozen=True):
    """A turn with no answer. A field is None if this replica no longer has it."""

    turn_id: str
    settled_at: datetime | None = None
    user_text: str | None = None
    error: str | None = None


class FindingView(msgspec.Struct, frozen=True, kw_only=True):
    """Unanswered turns have no verdicts, so their finding has `unanswered` for `versions` and `failing`."""

    finding: Finding
    course: list[CoursePeriod]
    versions: list[VersionVerdicts]
    failing: Listing[Failure]
    unanswered: Listing[UnansweredExample] | None = None
    titles: dict[str, str] = {}


def findings_view(request: PageRequest) -> FindingsView:
    found = findings(request.db, _filtered_agents(request), every=True)
    return FindingsView(page_of(found, request.query.page, _FINDINGS_PER_PAGE))


def finding_view(request: PageRequest) -> FindingView:
    db, finding = request.db, finding_by_id(request.db, request.query.id)
    if finding.evaluator is None:
        listed = page_of(finding.trace_ids, request.query.page, _EXAMPLES_PER_PAGE)
        examples = [_unanswered_example(request, trace_id) for trace_id in listed.rows]
        return FindingView(
            finding=finding,
            course=unanswered_course(db, finding, request.settings.window_seconds),
            versions=[],
            failing=Listing([], 1, False, 0),
            unanswered=Listing(examples, listed.page, listed.more, listed.total),
        )
    failing = request.failing(Scope(level=finding.level), finding.evaluator, finding.id)
    return FindingView(
        finding=finding,
        course=course(db, finding.id, request.settings.window_seconds),
        versions=finding.versions,
        failing=failing,
        titles=titles_of(db, {row.turn_id for row in failing.rows}),
    )


def _filtered_agents(request: PageRequest) -> list[str] | None:
    """The agents that match `find`, or None if the page has no such filter."""
    return list(filter(request.passes_filter, stored_agents(request.db))) if request.query.find else None


def _unanswered_example(request: PageRequest, trace_id: str) -> UnansweredExample:
    """The trace's last turn that has no answer."""
    with suppress(NotFoundError):
        for turn_id in reversed(turns_of(request.db, request.settings, trace_id)):
            found, turn = explanation(request.db, request.settings, turn_id)
            if found.outcome == Outcome.NO_RESPONSE:
                return UnansweredExample(
                    turn_id, found.settled_at, found.user_text, turn.error if turn else None
                )
    return UnansweredExample(trace_id)


class LabelView(msgspec.Struct, frozen=True):
    label: str
    slices: Listing[Report]
    """The commonest values."""
    lower: list[str]
    """Those of them whose pass rate is clearly below another's."""


class Search(msgspec.Struct, frozen=True, kw_only=True):
    """What a search found, over all its pages."""

    searched: int
    """The range's latest picks that were read."""
    complete: bool
    """Whether those are all the range's picks."""
    failed: int
    passed: int
    """The matches that some evaluator failed, and those that passed without that."""
    excerpts: dict[str, list[Excerpt]]
    """Where the words are in each pick of this page, by turn ID."""


class AgentView(msgspec.Struct, frozen=True, kw_only=True):
    agent: str
    keys: list[str]
    """The agent keys that the name covers, such as its versions. The figures join them all."""
    budget: int
    covered: CoveredTimes | None
    findings: Listing[Finding]
    comparison: Comparison | None
    funnel: Funnel
    open_window: OpenWindow
    rates: list[Rate]
    all_evaluators: JointRate | None
    all_turns: TurnFigures | None
    labels: list[LabelView]
    history: list[Period]
    agreement: list[Agreement]
    reviewed_rates: list[ReviewedRate]
    failing: Listing[Failure]
    matches: Listing[PickSummary]
    """With `search`: the picks that have its words, whatever their verdicts."""
    search: Search | None
    scores: dict[str, list[Score]]
    """The matches' scores, by turn ID."""
    titles: dict[str, str]
    """What sets each listed pick's request apart, by turn ID."""
    windows: Listing[WindowSummary]
    refusals: list[RefusalCount]
    setbacks: list[Setback]
    feedback: Feedback
    unmet_requests: list[UnmetRequests]
    conversations: Report | None
    """Beside the turns' figures, those of whole conversations."""
    has_conversation_ids: bool


class ComparisonView(msgspec.Struct, frozen=True):
    comparison: Comparison
    versions: list[str]
    """The values of the label that is compared."""
    refused: int
    """How many of the agent's turns, in all versions, no pass rate covers."""
    refused_share: float | None


def agent_view(request: PageRequest) -> AgentView:
    db, query, name, keys = (
        request.db,
        request.query,
        request.agent.strip(),
        _agent_keys(request, request.agent),
    )
    scope = replace(request.scope, agents=keys)
    tallies = [tally for tally in request.tallies_in_range if tally.agent in keys]
    current = sum(open_traffic(tallies).values(), Traffic())
    seen = sum(traffic(db, scope).values(), current)
    evaluator = query.evaluator.removeprefix("builtin.") or None
    failing = request.failing(scope, evaluator)
    matches, scores, search = _search(request, scope, evaluator)
    total = next(iter(reports(db, scope, request.now, name_of=lambda _: name)), None)
    settings, whole = request.settings, replace(scope, level=Level.CONVERSATION)
    beside = [] if scope == whole else reports(db, whole, request.now, name_of=lambda _: name)
    return AgentView(
        agent=name,
        keys=list(keys),
        budget=(settings if scope.level is Level.TURN else settings.for_conversations).budget_for(name),
        covered=request.covered_times(scope, current),
        findings=page_of(
            [f for f in findings(db, keys) if scope.level in (Level.TURN, f.level)], 1, _LEADING_FINDINGS
        ),
        comparison=_latest_comparison(request, name),
        funnel=funnel.funnel(seen, sum(funnel.progress(db, scope).values(), Counter())),
        open_window=request.open_window(current),
        rates=total.rates if total else [],
        all_evaluators=total.all_evaluators if total else None,
        all_turns=total.all_turns if total else None,
        labels=[_label_view(request, scope, name, label) for label in label_sizes(db, scope)],
        history=history(db, name, scope, request.settings.window_seconds),
        agreement=agreement(db, scope),
        reviewed_rates=reviewed_rates(db, scope),
        failing=failing,
        matches=matches,
        search=search,
        scores=scores,
        titles=titles_of(db, {row.turn_id for row in failing.rows} | scores.keys()),
        windows=request.windows(scope),
        refusals=funnel.refused(db, scope, tallies),
        setbacks=funnel.setbacks(db, scope),
        feedback=total_feedback(db, scope),
        unmet_requests=unmet(db, scope) if scope != whole else [],
        conversations=next(iter(beside), None),
        has_conversation_ids=has_conversation_ids(db, keys),
    )


def _label_view(request: PageRequest, scope: Scope, name: str, label: str) -> LabelView:
    found = reports(request.db, scope, request.now, name_of=lambda _: name, label=label)
    listed = page_of(found, 1, _VALUES)
    rated = [(report.value or "", rate) for report in listed.rows for rate in report.rates if rate.current]
    lower = {
        value
        for (value, one), (_, other) in permutations(rated, 2)
        if one.evaluator == other.evaluator and one.high is not None and one.high < (other.low or 0)
    }
    return LabelView(label, listed, sorted(lower))


def comparison_view(request: PageRequest) -> ComparisonView:
    db, query = request.db, request.query
    name, _ = named_version(db, request.agent)
    _agent_keys(request, name)  # A name that is not stored is "not found" here too.
    found = compare(db, request.agent, label=query.by, old=query.old or None, new=query.new or None)
    scope = Scope(agents=_agent_keys(request, found.agent))
    seen = sum(traffic(db, scope).values(), Traffic())
    return ComparisonView(found, list(by_value(db, scope, found.label)), seen.refused, seen.refused_share)


def _latest_comparison(request: PageRequest, name: str) -> Comparison | None:
    """Compares the two newest versions. Returns None unless the name is one agent's, with two versions."""
    try:
        return compare(request.db, name)
    except (NotFoundError, UsageError):
        return None


def _agent_keys(request: PageRequest, name: str) -> tuple[str, ...]:
    known = {*stored_agents(request.db), *(tally.agent for tally in request.open_tallies)}
    if keys := keys_called(name.strip(), sorted(known)):
        return tuple(keys)
    raise NotFoundError("No trace of that agent is stored. The overview lists the agents.")


def _search(
    request: PageRequest, scope: Scope, evaluator: str | None
) -> tuple[Listing[PickSummary], dict[str, list[Score]], Search | None]:
    db, terms = request.db, SearchTerms(request.query.search)
    if not terms:
        return Listing([], 1, False, 0), {}, None
    latest = funnel.latest_picks(db, scope, MAX_SEARCHED + 1)
    searched = {pick.turn_id: pick for pick in latest[:MAX_SEARCHED]}
    found = matching(db, list(searched), terms)
    scores = scores_of(db, found)
    verdicts = [{s.verdict for s in scores[turn_id] if evaluator in (None, s.evaluator)} for turn_id in found]
    listed = page_of([searched[turn_id] for turn_id in found], request.query.page, _MATCHES_PER_PAGE)
    shown = {pick.turn_id: scores[pick.turn_id] for pick in listed.rows}
    search = Search(
        searched=len(searched),
        complete=len(searched) == len(latest),
        failed=sum(Verdict.FAIL in each for each in verdicts),
        passed=sum(Verdict.PASS in each and Verdict.FAIL not in each for each in verdicts),
        excerpts={turn_id: excerpts_of(db, turn_id, own, terms) for turn_id, own in shown.items()},
    )
    return listed, shown, search


class Limits(msgspec.Struct, frozen=True, omit_defaults=True):
    traces: int
    tokens: int | None
    cost: float | None = None


class BudgetView(msgspec.Struct, frozen=True, kw_only=True):
    limits: Limits
    currency: str
    spending: Today
    month: Month
    days: list[Day]
    covered: CoveredTimes | None
    agents: Listing[AgentSpending]
    evaluators: list[EvaluatorSpending]
    windows: Listing[WindowSummary]


def budget_view(request: PageRequest) -> BudgetView:
    db, settings, scope = request.db, request.settings, request.scope
    return BudgetView(
        limits=_limits(settings),
        currency=settings.currency,
        spending=today(db, settings, request.now),
        month=spending.month(db, settings, request.now),
        days=spending.days(db, settings, request.now, _CHARTED_DAYS),
        covered=request.covered_times(scope, Traffic()),
        agents=page_of(spending.by_agent(db, settings, scope), request.query.page, _SPENDERS_PER_PAGE),
        evaluators=spending.by_evaluator(db, settings, scope),
        windows=request.windows(scope),
    )


def _limits(settings: Settings) -> Limits:
    return Limits(settings.daily_limit, settings.daily_token_limit, settings.daily_cost_limit)


class AgentSummary(msgspec.Struct, frozen=True):
    agent: str
    funnel: Funnel
    rates: list[Rate]
    conversation_rates: list[Rate]


class Reception(msgspec.Struct, frozen=True):
    """What has reached this replica's OTLP ports, and is in no count of turns."""

    accepted_exports: int
    open_traces: int
    refused_exports: dict[str, int]
    """Exports refused since the replica started, by their `result` in the metric `exports_total`."""
    protocol_hints: list[str]
    """What to change in each exporter that spoke the wrong protocol for its port."""


class Overview(msgspec.Struct, frozen=True, kw_only=True):
    has_traffic: bool
    """Whether any turn is stored, in this range or outside it."""
    is_set_up: bool
    """Whether an agent's turn has ever been read, with or without an answer."""
    reception: Reception
    covered: CoveredTimes | None
    findings: Listing[Finding]
    worse_versions: list[Comparison]
    funnel: Funnel
    """The funnel counts all agents, whatever the filter."""
    open_window: OpenWindow
    today: Day
    spending: Today
    limits: Limits
    agents: Listing[AgentSummary]
    refusals: list[RefusalCount]
    setbacks: list[Setback]
    unmet_requests: list[UnmetRequests]
    agreement: list[Agreement]


def overview_view(request: PageRequest) -> Overview:
    db, scope, settings = request.db, request.scope, request.settings
    closed, current, picked = (
        traffic(db, scope),
        open_traffic(request.tallies_in_range),
        funnel.progress(db, scope),
    )
    seen = {agent: closed.get(agent, Traffic()) + current.get(agent, Traffic()) for agent in closed | current}
    wanted = sorted(filter(request.passes_filter, seen), key=lambda agent: (-seen[agent].received, agent))
    filtered = replace(scope, agents=tuple(wanted)) if request.query.find else scope
    listed = page_of(wanted, request.query.page, _AGENTS_PER_PAGE)
    rated = defaultdict(list)
    for level in Level:
        for rate in rates(db, replace(scope, agents=tuple(listed.rows), level=level)):
            rated[rate.agent, level].append(rate)
    summaries = [
        AgentSummary(a, funnel.funnel(seen[a], picked[a]), rated[a, Level.TURN], rated[a, Level.CONVERSATION])
        for a in listed.rows
    ]
    in_open_window = sum(current.values(), Traffic())
    worse = [
        name for name, version in worse_versions(db).items() if request.passes_filter(f"{name}:{version}")
    ]
    compared = (_latest_comparison(request, name) for name in worse[:_LEADING_FINDINGS])
    return Overview(
        has_traffic=bool(seen or request.open_tallies or stored_agents(db)),
        is_set_up=has_read_turns(db, request.open_tallies),
        reception=_reception(request.metrics, settings),
        covered=request.covered_times(scope, in_open_window),
        findings=page_of(findings(db, _filtered_agents(request)), 1, _LEADING_FINDINGS),
        worse_versions=[one for one in compared if one and one.conclusion == "worse"],
        funnel=funnel.funnel(sum(seen.values(), Traffic()), sum(picked.values(), Counter())),
        open_window=request.open_window(in_open_window),
        today=spending.days(db, settings, request.now, 1)[0],
        spending=today(db, settings, request.now),
        limits=_limits(settings),
        agents=Listing(summaries, listed.page, listed.more, listed.total),
        refusals=funnel.refused(db, filtered, request.tallies_in_range),
        setbacks=funnel.setbacks(db, filtered),
        unmet_requests=unmet(db, filtered),
        agreement=agreement(db, filtered),
    )


def _reception(metrics: Metrics, settings: Settings) -> Reception:
    ((held,),) = (family.samples for family in metrics.open_traces.collect())
    exports = Counter[str]()
    for family in metrics.exports.collect():
        for sample in family.samples:
            exports[sample.labels["result"]] += int(sample.value)
    accepted = exports.pop("accepted", 0)
    hints = [mismatch.hint(settings) for mismatch in Mismatch if exports.pop(mismatch, 0)]
    return Reception(accepted, int(held.value), dict(+exports), hints)


TURNS_PER_PAGE = 10  # Each turn is shown with its whole history.
_PICKS_PER_PAGE = 100


class TurnView(msgspec.Struct, frozen=True):
    turn: Explanation
    conversation: list[Line]


class PickedTurn(msgspec.Struct, frozen=True):
    turn_id: str
    number: int
    """Its place among the trace's turns, from 1."""
    page: int
    failed: bool


class TraceView(msgspec.Struct, frozen=True):
    trace: Explanation
    """`trace` and `conversation` repeat the first turn."""
    conversation: list[Line]
    turns: Listing[TurnView]
    picks: list[PickedTurn]


def trace_view(request: PageRequest) -> TraceView:
    turn_ids = turns_of(request.db, request.settings, request.query.id)
    listed = page_of(turn_ids, request.query.page, TURNS_PER_PAGE)
    turns = {turn_id: _turn(request, turn_id) for turn_id in {turn_ids[0], *listed.rows}}
    first, rows = turns[turn_ids[0]], [turns[turn_id] for turn_id in listed.rows]
    picked = picks_of(request.db, first.turn.trace_id)
    failed = {
        turn_id
        for turn_id, scores in scores_of(request.db, picked).items()
        if any(s.verdict == Verdict.FAIL for s in scores)
    }
    picks = [
        PickedTurn(turn_id, place + 1, place // TURNS_PER_PAGE + 1, turn_id in failed)
        for place, turn_id in enumerate(turn_ids)
        if turn_id in picked
    ]
    return TraceView(
        first.turn, first.conversation, Listing(rows, listed.page, listed.more, listed.total), picks
    )


def _turn(request: PageRequest, turn_id: str) -> TurnView:
    found, turn = explanation(request.db, request.settings, turn_id)
    return TurnView(found, transcript(turn) if turn else [])


class WindowView(msgspec.Struct, frozen=True, kw_only=True):
    window: WindowSummary
    not_covered: int
    """About how many of the valid turns are like no pick."""
    diverse: Listing[PickSummary]
    baseline: Listing[PickSummary]
    scores: dict[str, list[Score]]
    """The picks' scores, by turn ID."""
    titles: dict[str, str]


def window_view(request: PageRequest) -> WindowView:
    db, query = request.db, request.query
    scope = replace(
        parse_range(query.start, query.end, request.now),
        agents=(request.agent,),
        exact=True,
        level=query.level,
    )
    found = funnel.windows(db, scope, most=1)
    if not found:
        raise NotFoundError("No window of that agent starts and ends at those times. Its page lists them.")
    chosen = funnel.picks_in(db, scope)
    diverse, baseline = (
        page_of([pick for pick in chosen if pick.chosen == kind], query.page, _PICKS_PER_PAGE)
        for kind in (Kind.DIVERSE, Kind.BASELINE)
    )
    shown = [pick.turn_id for pick in (*diverse.rows, *baseline.rows)]
    return WindowView(
        window=found[0],
        not_covered=max(0, round(found[0].valid - sum(pick.stands_for for pick in chosen))),
        diverse=diverse,
        baseline=baseline,
        scores=dict(scores_of(db, shown)),
        titles=titles_of(db, shown),
    )


_REVIEWS_PER_PAGE = 10


class WaitingPicks(msgspec.Struct, frozen=True):
    agent: str
    waiting: int


class BlindPick(msgspec.Struct, frozen=True):
    """A pick without its verdicts, or anything that hints at them."""

    turn_id: str
    place: str
    questions: list[Question]
    conversation: list[Line]
    level: Level


class QueueView(msgspec.Struct, frozen=True, kw_only=True):
    """With `agent`, its baseline picks. With `id`, a finding's examples. With neither, the agents."""

    finding: Finding | None = None
    agents: Listing[WaitingPicks] | None = None
    pick: BlindPick | None = None
    waiting: int = 0
    """The picks from this one on."""
    skipped: int = 0
    """The picks before this one that still have no review."""
    last: list[Score] = []
    """The reviewed scores of the turn that `last` names."""
    rates: list[ReviewedRate] = []
    reviews: Listing[ListedReview] | None = None
    titles: dict[str, str] = {}


def queue_view(request: PageRequest) -> QueueView:
    db, query = request.db, request.query
    if query.id:
        finding = finding_by_id(db, query.id)
        return _with_next_pick(
            request, QueueView(finding=finding), review_queue.waiting_examples(db, finding.id)
        )
    keys = _agent_keys(request, query.agent) if query.agent else _filtered_agents(request)
    scope = replace(request.scope, agents=None if keys is None else tuple(keys))
    waiting = review_queue.waiting_baseline(db, scope)
    reviews = page_of(listed_reviews(db, scope), query.reviews_page, _REVIEWS_PER_PAGE)
    view = QueueView(reviews=reviews, titles=titles_of(db, {review.turn_id for review in reviews.rows}))
    if query.agent:
        view = msgspec.structs.replace(view, rates=reviewed_rates(db, scope))
        return _with_next_pick(request, view, list(waiting))
    counts = Counter(split_version(key)[0] for key in waiting.values())
    agents = [WaitingPicks(*count) for count in sorted(counts.items())]
    return msgspec.structs.replace(view, agents=page_of(agents, query.page, _AGENTS_PER_PAGE))


def _with_next_pick(request: PageRequest, view: QueueView, waiting: list[str]) -> QueueView:
    db, query = request.db, request.query
    ahead = [turn_id for turn_id in waiting if place_in_queue(turn_id) > query.after]
    pick = None
    if ahead:
        questions = review_queue.questions_about(db, ahead[0])
        shown = _turn(request, ahead[0])
        pick = BlindPick(ahead[0], place_in_queue(ahead[0]), questions, shown.conversation, shown.turn.level)
    last = [score for score in scores_of(db, [query.last])[query.last] if score.review]
    return msgspec.structs.replace(
        view, pick=pick, waiting=len(ahead), skipped=len(waiting) - len(ahead), last=last
    )
