"""The rules by which a trace is read, and the summary that reading gives of each turn."""

from dataclasses import dataclass

import msgspec
from xxhash import xxh3_128_digest

from otel_eval_forwarder.model.labels import Labels
from otel_eval_forwarder.model.outcomes import Hint, Outcome
from otel_eval_forwarder.settings import Settings
from otel_eval_forwarder.turns.hints import hint_text
from otel_eval_forwarder.turns.values import MAX_CONTENT


@dataclass(frozen=True)
class Rules:
    """The settings that bear on a turn's agent key, labels and outcome. Patterns may hold `*` and `?`."""

    key_attributes: tuple[str, ...] = ()
    label_attributes: tuple[str, ...] = ()
    allow_agents: tuple[str, ...] = ()
    deny_agents: tuple[str, ...] = ()
    exclude_attributes: tuple[tuple[str, str], ...] = ()
    model_calls_as_turns: bool = False
    max_content: int = MAX_CONTENT
    delivering: bool = False
    """Whether the judge gets a copy that the sidecar writes, by any road, and not the spans as sent."""
    groundedness: bool = False
    """Whether some agent is judged for groundedness."""


def rules_from(settings: Settings) -> Rules:
    return Rules(
        key_attributes=settings.agent_key_attributes,
        label_attributes=settings.label_attributes,
        allow_agents=settings.allow_agents,
        deny_agents=settings.deny_agents,
        exclude_attributes=settings.exclude_attributes,
        model_calls_as_turns=settings.model_calls_as_turns,
        max_content=settings.max_content_characters,
        delivering=not _is_judged_as_sent(settings),
        groundedness="groundedness"
        in " ".join([*settings.evaluators, *settings.agent_evaluators.values()]).lower(),
    )


def _is_judged_as_sent(settings: Settings) -> bool:
    """A first try with no judge named shows every readable turn: any of the three judges may follow."""
    named = settings.foundry_endpoint is not None or {"judge", "deliver"} & settings.model_fields_set
    return bool(named) and settings.judge_kind.reads_insights and settings.deliver == "off"


class Summary(msgspec.Struct, frozen=True, kw_only=True, gc=False):
    """What counting and sampling need of one turn. Only a pool can give the outcome `duplicate`."""

    turn_id: bytes
    """The trace ID for a trace's first turn, and `own_trace_id` for each later one."""
    trace_id: bytes
    agent: str
    outcome: Outcome
    hint_code: Hint = Hint.NONE
    hint_detail: str = ""
    """Turns are counted by this detail, so it has few values and never holds content."""
    user_text: str = ""
    earlier_text: str = ""
    """The end of the conversation before this turn, a few thousand characters at most."""
    earlier_requests: str = ""
    """The user's own messages in that part of the conversation, one on each line."""
    answer: str = ""
    """Both ends of the answer, a few thousand characters at most."""
    tools: tuple[str, ...] = ()
    """The names of this turn's tool calls, in order."""
    tool_error: bool = False
    failed_tools: tuple[str, ...] = ()
    """The names of the tools that failed, each once, as far as they were recorded."""
    steps: int = 0
    """How many model calls and tool calls the turn took."""
    loops: int = 0
    """How many tool calls repeat an earlier one of the turn, arguments and all."""
    cut_off: bool = False
    """Whether the model stopped at its output limit."""
    repeated: float = 0.0
    """How much the request repeats the user's previous one, from 0 to 1."""
    error: str = ""
    """The type of the error that left the turn unanswered."""
    started_at: float = 0.0
    ended_at: float = 0.0
    service: str = ""
    conversation_id: str = ""
    user_id: str = ""
    labels: Labels = ()
    input_tokens: int = 0
    output_tokens: int = 0
    """The two counts cover all of the turn's model calls, and are 0 where none was recorded."""
    weight: float = 1.0
    """How many turns this one stands for. It is above 1 if the application sampled its traces."""
    agent_span_id: bytes = b""
    many_turns: bool = False
    """Whether the turn's trace is known to hold other turns."""
    needs_copy: bool = False
    """Whether a trace run could score the turn only from a copy that the sidecar delivers."""
    signs: tuple[str, ...] = ()
    """Of a whole conversation: what plainly suggests that it went wrong, as values of `Feature`."""

    @property
    def hint(self) -> str:
        """How to fix the refusal, in words. Empty for a valid turn."""
        return hint_text(self.outcome, self.hint_code, self.hint_detail)

    @property
    def latency(self) -> float:
        """The turn's duration in seconds."""
        return max(0.0, self.ended_at - self.started_at)


def own_trace_id(trace_id: bytes, span_id: bytes) -> bytes:
    """The ID under which a turn of a many-turn trace is delivered, since a trace run selects by trace ID."""
    return xxh3_128_digest(trace_id + span_id)
