"""Drives the sampler as its callers do."""

from itertools import count

from otel_eval_forwarder.ledger.judgements import Judgement
from otel_eval_forwarder.model.criteria import Criteria
from otel_eval_forwarder.model.outcomes import Outcome
from otel_eval_forwarder.sampling.choice import choose, split_budget
from otel_eval_forwarder.sampling.pool import Entry, Sampler
from otel_eval_forwarder.turns.summary import Summary

AGENT = "housing"


def entries(traffic, first_id=1, size=1000):
    """Each of the traffic is a user text, or a summary's fields. The turn IDs count up."""
    fields = [{"user_text": one} if isinstance(one, str) else one for one in traffic]
    return [
        Entry(
            Summary(
                turn_id=number.to_bytes(16),
                trace_id=number.to_bytes(16),
                agent=AGENT,
                outcome=Outcome.ELIGIBLE,
                **one,
            ),
            size,
        )
        for number, one in zip(count(first_id), fields)
    ]


def new_sampler(budget, share=0.0, seed=0, **bounds):
    return Sampler(budget_for=lambda _: budget, baseline_share=share, seed=seed, suspect_share=0.4, **bounds)


def offer(sampler, offered, store=None, agent=AGENT, batch=500):
    """Returns the candidates that a caller would have in its store, by trace ID."""
    store = {} if store is None else store
    for start in range(0, len(offered), batch):
        admission = sampler.offer(agent, offered[start : start + batch])
        for turn_id in admission.evicted:
            del store[turn_id]
        store.update((candidate.turn_id, candidate) for candidate in admission.admitted)
    return store


class Selected:
    """One window's traffic and the choice among it. Replicas take its traces in turn."""

    def __init__(self, traffic, budget, *, share=0.0, seed=0, replicas=1, memory=b"", first_id=1, **options):
        offered = entries(traffic, first_id)
        self.shortlists = []
        for replica in range(replicas):
            sampler = new_sampler(budget, share, seed)
            offer(sampler, offered[replica::replicas])
            self.shortlists.append(sampler.drain(AGENT, shortlist=replicas > 1))
        options = {"suspect_share": 0.4} | options
        choice = choose(self.shortlists, memory, split_budget(budget, share), seed=seed, **options)
        self.memory, self.decisions = choice.memory, choice.decisions
        self.summaries = {entry.summary.turn_id: entry.summary for entry in offered}
        self.picks = [decision for decision in self.decisions if decision.kind]
        self.picked = [self.summaries[pick.turn_id] for pick in self.picks]
        self.texts = [summary.user_text for summary in self.picked]

    def decision_on(self, text):
        return next(d for d in self.decisions if self.summaries[d.turn_id].user_text == text)


def scored(**failed):
    """A turn's scores, given whether each evaluator failed it."""
    return [
        (Criteria(evaluator=name, judge="test"), Judgement(name, "fail" if fails else "pass", None, ""))
        for name, fails in failed.items()
    ]
