"""Ends this replica's round: each agent's pool and counts become a publication."""

import uuid
from collections.abc import Iterable

from otel_eval_forwarder.intake.local import Local
from otel_eval_forwarder.intake.store import PUBLISHED
from otel_eval_forwarder.intake.tallies import count
from otel_eval_forwarder.intake.windows import Window
from otel_eval_forwarder.records.v1.shortlist_pb2 import Shortlist
from otel_eval_forwarder.sampling.reasons import Reason
from otel_eval_forwarder.traces.outcomes import VALID


def follow_clock(local: Local) -> None:
    """Move on to the clock's window, unless that has been open before: the clock may have stepped."""
    window = Window.at(local.clock.now(), local.settings.window_seconds)
    if window == local.window:
        return
    with local.changing() as intake:
        if not intake.round.was_opened(window):
            _end_round(local, flushed=False)
            intake.round.open(window)
            local.window = window


def end_round_early(local: Local, *, flushed: bool) -> int:
    """For a flush or a stop. Returns how many valid traces the round had."""
    with local.changing():
        return _end_round(local, flushed=flushed)


def save_learned(local: Local) -> None:
    with local.changing():
        _save_learned(local, local.pools.take_changed())


def _end_round(local: Local, *, flushed: bool) -> int:
    intake, window, valid = local.intake, local.window, 0
    if window is None:
        return valid
    for agent in intake.round.agents():
        shortlist = local.pools.sampler.drain(agent, shortlist=local.settings.database_url is not None)
        listed = {candidate.turn_id for candidate in shortlist.candidates}
        left = [trace_id for trace_id in intake.candidates.pool(agent) if trace_id not in listed]
        intake.decisions.set_reason(list(listed), PUBLISHED)
        intake.decisions.set_reason(left, Reason.NOT_SHORTLISTED)
        intake.candidates.delete(left)
        publication = Shortlist(
            id=uuid.uuid4().hex,
            agent=agent,
            window_start=window.start,
            window_end=window.end,
            flushed=flushed,
            tallies=intake.round.take_tallies(agent),
            pool=shortlist,
        )
        intake.candidates.add_publication(publication)
        valid += count(publication.tallies, VALID)
    _save_learned(local, local.pools.take_changed() | local.pools.agents)
    local.pools.end_selection()
    local.metrics.trim_agents(local.settings.max_agents + 1)
    return valid


def _save_learned(local: Local, agents: Iterable[str]) -> None:
    for agent in agents:
        if learned := local.pools.sampler.learned(agent):
            local.intake.round.save_learned(agent, learned, local.clock.now())
