"""Whom or what a purge is about, and which stored turns are theirs."""

import hashlib
import secrets
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from otel_eval_forwarder.errors import UsageError
from otel_eval_forwarder.intake.pools import Owner
from otel_eval_forwarder.ledger.erasures import Erasure
from otel_eval_forwarder.records.v1.sampling_pb2 import Candidate
from otel_eval_forwarder.redaction import Redaction, open_redaction
from otel_eval_forwarder.redaction.placeholders import Placeholders
from otel_eval_forwarder.sampling.aggregation import subject_hash
from otel_eval_forwarder.settings import Settings, agent_names
from otel_eval_forwarder.settings.declared import REDACT_KINDS
from otel_eval_forwarder.turns.agents import as_label
from otel_eval_forwarder.turns.dialects import may_matter
from otel_eval_forwarder.turns.reader import read_turns
from otel_eval_forwarder.turns.stored import conversations_in, users_in
from otel_eval_forwarder.turns.summary import Rules

KINDS = ("trace", "conversation", "user", "agent")


@dataclass(frozen=True)
class PurgeTarget:
    kind: str
    value: str

    def __post_init__(self) -> None:
        if self.kind not in KINDS or not self.value.strip():
            raise UsageError(f"A purge takes a kind ({', '.join(KINDS)}) and a value.")

    @property
    def name(self) -> str:
        value = self.value.strip().encode(errors="replace").decode()
        return as_label(value.lower() if self.kind == "trace" else value)

    def erasure(self, settings: Settings, keys: Collection[str], now: float) -> Erasure:
        """Describe a purge of this target. `keys` are redaction's keys, since the name may be masked."""
        salt = secrets.token_hex(16)
        masked = {redaction.text(self.name) for key in keys for redaction in _redactions(settings, key)}
        return Erasure(
            id=secrets.token_hex(8),
            at=now,
            kind=self.kind,
            salt=salt,
            digest=_digest(salt, self.name),
            masked=sorted(masked - {self.name}),
            short_hash=subject_hash(self.name),
        )

    def is_of(self, erasure: Erasure) -> bool:
        return _digest(erasure.salt, self.name) == erasure.digest


class TargetFilter:
    """Tells which stored turns, agents and learned records belong to one erasure's target."""

    def __init__(self, erasure: Erasure, keys: Collection[str], rules: Rules) -> None:
        self._erasure, self._rules = erasure, rules
        self._placeholders = [Placeholders(key.encode()) for key in keys]

    def turn(self, owner: Owner, bundle: bytes) -> bool:
        trace_id = owner.trace_id
        match self._erasure.kind:
            case "trace":
                names = {trace_id.hex(), owner.turn_id.hex()}
            case "conversation":
                names = {owner.conversation_id, *conversations_in(trace_id, bundle)}
            case "user":
                names = {owner.user_id, *users_in(trace_id, bundle)}
            case _:  # The spans know the agent of a turn that was counted as `(other)`.
                turns = read_turns(trace_id, bundle, self._rules) if may_matter(bundle) else []
                return any(map(self.agent, {owner.agent, *(turn.summary.agent for turn in turns)}))
        return self._is_among(names, trace_id)

    def agent(self, key: str) -> bool:
        return self._erasure.kind == "agent" and self._is_among(agent_names(key), b"")

    def learned(self, turn: Candidate) -> bool:
        hashes = {self._erasure.short_hash, *map(subject_hash, self._masked_in(turn.turn_id))}
        return self._erasure.kind != "agent" and not hashes.isdisjoint(turn.subjects)

    def _is_among(self, names: Iterable[str], trace_id: bytes) -> bool:
        erasure, masked = self._erasure, self._masked_in(trace_id)
        return any(
            name in masked or _digest(erasure.salt, as_label(name)) == erasure.digest for name in names
        )

    def _masked_in(self, trace_id: bytes) -> set[str]:
        forms = self._erasure.masked
        return {*forms, *(one.in_trace(form, trace_id) for one in self._placeholders for form in forms)}


def _redactions(settings: Settings, key: str) -> list[Redaction]:
    """Try every kind too, since the turns may have been stored under other settings than these."""
    choices = (settings, settings.model_copy(update={"redact": REDACT_KINDS}))
    return [open_redaction(one.model_copy(update={"redact_key": None}), key.encode) for one in choices]


def _digest(salt: str, name: str) -> str:
    folded = name.lower() if "@" in name else name  # An e-mail address is the same in either case.
    return hashlib.sha256(f"{salt}{folded}".encode()).hexdigest()
