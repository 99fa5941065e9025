"""What `evaluate` can learn, before it buys a run, of whether Application Insights has what it names."""

import time
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace

from otel_eval_forwarder.appinsights.queries import Logs, QueryError
from otel_eval_forwarder.errors import ForwarderError
from otel_eval_forwarder.judging.foundry.credential import Credential
from otel_eval_forwarder.judging.foundry.definitions import HOUR_SECONDS, Material, Source
from otel_eval_forwarder.ledger import arrivals, picks
from otel_eval_forwarder.ledger.database import Ledger
from otel_eval_forwarder.results.formatting import counted
from otel_eval_forwarder.settings import PREFIX, Settings
from otel_eval_forwarder.state import chunks

_SHOWN_IDS = 5
_ONLY_PICKS = f"With {PREFIX}DELIVER=chosen, the sidecar delivers only its picks"


class Presence:
    def __init__(
        self, settings: Settings, ledger: Ledger, credential: Credential, tell: Callable[[str], None]
    ) -> None:
        self._settings, self._ledger, self._credential, self._tell = settings, ledger, credential, tell
        self._only_picks = settings.deliver == "chosen" and not settings.deliver_only_repairs

    def checked(self, source: Source) -> Source:
        """The source to send. Says what a run will not find, and raises if that is all of it."""
        if source.material is Material.CONVERSATIONS:
            self._warn_of_gaps(source.ids)
        elif source.material is Material.TRACES and source.ids:
            ids = self._findable(source.ids, source.data["lookback_hours"])
            return replace(source, ids=tuple(ids), data={**source.data, "trace_ids": ids})
        return source

    def _findable(self, given: Sequence[str], hours: int) -> list[str]:
        with self._ledger.read() as db:
            turns = picks.separate_turns(db, given)
        ids = list(dict.fromkeys([*given, *(turn.delivered_id for turn in turns)]))
        absent, why = self._absent(ids, hours)
        if found := [turn for turn in turns if turn.delivered_id not in absent]:
            self._tell(
                f"{counted(len(found), 'turn')} of many-turn traces went to Application Insights under IDs "
                "of their own, which the run names."
            )
        needless = absent & {*(turn.trace_id for turn in found), *(set(ids) - set(given))}
        ids = [id_ for id_ in ids if id_ not in needless]
        if lost := [id_ for id_ in ids if id_ in absent]:
            shown = ", ".join(lost[:_SHOWN_IDS]) + (" and more" if len(lost) > _SHOWN_IDS else "")
            problem = f"Foundry will not find {len(lost):,} of {counted(len(ids), 'trace')}: {shown}. {why}"
            if lost == ids:
                raise ForwarderError(f"{problem} No run was created; --force creates it all the same.")
            self._tell(problem)
        return ids

    def _absent(self, ids: Sequence[str], hours: int) -> tuple[set[str], str]:
        if self._settings.appinsights_resource_id:
            try:
                with closing(Logs(self._settings, self._credential)) as logs:
                    answers = [logs.arrived(some, time.time() - hours * HOUR_SECONDS) for some in chunks(ids)]
                if all(answer.complete for answer in answers):
                    cause = f"{_ONLY_PICKS}." if self._only_picks else "New ones may yet arrive."
                    why = f"They were never delivered, or are over {hours} hours old. {cause}"
                    return set(ids).difference(*(answer.found for answer in answers)), why
            except QueryError as error:
                self._tell(f"Cannot tell whether the traces have arrived. {error}")
        if not self._only_picks:
            return set(), ""
        with self._ledger.read() as db:
            if picks.has_sampled(db):
                why = f"They were never delivered. {_ONLY_PICKS}; `judge TRACE_ID` makes a held turn one."
                return arrivals.never_delivered(db, ids), why
        self._tell(f"{_ONLY_PICKS}. This state has none, so the traces may never have been delivered.")
        return set(), ""

    def _warn_of_gaps(self, conversation_ids: Sequence[str]) -> None:
        if self._only_picks:
            with self._ledger.read() as db:
                picked = picks.picks_in_conversations(db, conversation_ids)
            self._tell(
                f"Only some turns may have been delivered. {_ONLY_PICKS}: {counted(picked, 'turn')} of these "
                "conversations, as far as this state knows. Unless the application exports the others, "
                f"Foundry judges a conversation with gaps. {PREFIX}DELIVER=all delivers every turn."
            )
