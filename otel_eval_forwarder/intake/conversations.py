"""The turns of drawn conversations, on their way to the ledger, where each conversation comes together.

The draw is a keyed hash of a conversation's ID. At first all are drawn. Each time that an agent's open
conversations outgrow their room, the ledger halves the share of hashes that it takes.
"""

from collections.abc import Container, Iterable, Mapping
from typing import NamedTuple

import msgspec

from otel_eval_forwarder.intake.file import IntakeFile
from otel_eval_forwarder.intake.pools import ErasureFilter, Owner
from otel_eval_forwarder.intake.settling import ReadTurn
from otel_eval_forwarder.model.outcomes import Hint
from otel_eval_forwarder.otlp.bundles import pack, unpack
from otel_eval_forwarder.sampling.choice import draw
from otel_eval_forwarder.settings import Settings
from otel_eval_forwarder.turns.agents import split_version
from otel_eval_forwarder.turns.conversations import is_in_conversation, obstacle, subject_id

_ROW_BYTES = 300  # What a turn takes without its content.
_SLICE_ROWS = 500


class DrawnTurn(NamedTuple):
    turn_id: bytes
    trace_id: bytes
    agent: str
    conversation_id: str
    user_id: str
    subject_id: bytes
    halvings: int
    """How often the draw had been halved when this turn came."""
    started_at: float
    settled_at: float
    labels: str
    """As JSON."""
    replaces: bytes
    """The joined IDs of the turns that an earlier reading of its spans gave."""
    obstacle: str
    """The `Hint` that says why it has no content, if so."""
    content: bytes


def depth(subject: bytes, seed: int) -> int:
    """How many halvings of the draw a conversation outlasts."""
    return 64 - draw(subject, seed).bit_length()


class DrawnTurns:
    def __init__(self, file: IntakeFile, settings: Settings) -> None:
        self._file, self._settings = file, settings.for_conversations
        if not settings.conversation_budget:
            file.run("DELETE FROM drawn_turns")
        self.size = self._measure()
        self.halvings: Mapping[str, int] = {}
        """By agent family, as last heard from the ledger."""

    def add(self, reads: Iterable[ReadTurn], now: float) -> None:
        """Takes turns that have been counted. Past the bound in bytes, a turn is noted as lost."""
        settings, rows = self._settings, []
        most = min(settings.max_hold_bytes, settings.max_intake_bytes // 4, self._file.room() // 2)
        for read in reads:
            if not is_in_conversation(turn := read.summary):
                continue
            agent, subject = read.decision.disposition.agent or turn.agent, subject_id(turn.conversation_id)
            halvings = self.halvings.get(split_version(agent)[0], 0)
            if halvings and depth(subject, settings.seed) < halvings:
                continue
            why = obstacle(turn) if settings.budget_for(agent) else Hint.EXCLUDED_TURN
            why = why or (Hint.LOST_TURN if self.size >= most else Hint.NONE)
            content = b"" if why else pack(read.bundle)
            self.size += len(content) + _ROW_BYTES
            rows.append(
                DrawnTurn(
                    turn_id=turn.turn_id,
                    trace_id=turn.trace_id,
                    agent=agent,
                    conversation_id="" if why else turn.conversation_id,
                    user_id="" if why else turn.user_id,
                    subject_id=subject,
                    halvings=halvings,
                    started_at=turn.started_at,
                    settled_at=now,
                    labels=msgspec.json.encode(turn.labels).decode(),
                    replaces=b"".join(old.turn_id for old in read.replaces if old.turn_id != turn.turn_id),
                    obstacle=why,
                    content=content,
                )
            )
        self._file.run_each(f"INSERT INTO drawn_turns VALUES (NULL{', ?' * len(DrawnTurn._fields)})", rows)

    def oldest(self, most_bytes: int) -> dict[int, DrawnTurn]:
        """Some of the turns, by their places in the order of settling."""
        query = f"SELECT * FROM drawn_turns ORDER BY id LIMIT {_SLICE_ROWS}"
        return {place: DrawnTurn(*turn) for place, *turn in self._file.first(most_bytes, query)}

    def delete(self, places: list[int]) -> None:
        self.size -= self._file.delete("drawn_turns", "id", places) + _ROW_BYTES * len(places)

    def erase(self, erasure: ErasureFilter, trace_ids: Container[bytes]) -> list[Owner]:
        """Erase the covered turns and all turns of these traces. Their conversations lose them."""
        query = f"SELECT id, {', '.join(Owner._fields)}, content FROM drawn_turns WHERE obstacle = ''"
        stored = ((place, Owner(*owner), content) for place, *owner, content in self._file.run(query))
        found = {
            place: owner
            for place, owner, content in stored
            if owner.trace_id in trace_ids or erasure.turn(owner, unpack(content))
        }
        blank = f"conversation_id = '', user_id = '', content = x'', obstacle = '{Hint.LOST_TURN}'"
        self._file.among(f"UPDATE drawn_turns SET {blank} WHERE id IN ({{}})", found)
        self.size = self._measure()
        return list(found.values())

    def _measure(self) -> int:
        return int(self._file.one(f"SELECT total(length(content) + {_ROW_BYTES}) FROM drawn_turns"))
