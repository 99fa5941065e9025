"""What the driver asks of a judge.

    prepare, size --> (the driver stores a batch) --> submit --> poll ... until the report has an ending
                                                         '--(no answer, or a crash)--> find

Only `submit` and `poll` may spend. `submit` is called at most once for a batch's key, and any process may
`find` or `poll` a batch that another began. No call may wait for a model, since one thread makes them all.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Literal, Protocol

from otel_eval_forwarder.errors import ForwarderError
from otel_eval_forwarder.ledger.judgements import CriteriaSet, Judgement, Usage
from otel_eval_forwarder.memory import turn_for
from otel_eval_forwarder.model.criteria import Criteria, Level
from otel_eval_forwarder.otlp.bundles import unpacked_size
from otel_eval_forwarder.settings import Settings
from otel_eval_forwarder.turns.row_formats import Row, agent_row, conversation_row
from otel_eval_forwarder.turns.stored import stored_turn

REMOVED = "Its content was removed before it could be judged."
_RIGHT_ANSWER = (
    "[A note for the judge, which the user did not write and the agent did not see. A reviewer gives this as "
    "the right answer, though other words may do as well: {}]"
)
BYTES_A_TOKEN = 4
REPLY_TOKENS = 200
"""A verdict with its reason. These two figures only start an estimate, which real use then corrects."""


class Cause(Enum):
    UNREACHABLE = auto()
    THROTTLED = auto()
    DENIED = auto()
    NOT_FOUND = auto()
    """The eval or the run is gone. Whoever asks again gets a new eval."""
    REJECTED = auto()
    """The only cause that may lie in a subject, and not in the judge."""
    UNCLEAR = auto()
    """The only cause after which the request may have taken effect."""


class JudgeError(ForwarderError):
    """A server's own words may quote a prompt. They travel apart, as `detail`, and are never logged."""

    def __init__(self, cause: Cause, message: str, *, detail: str = "", retry_after: float = 0) -> None:
        super().__init__(message)
        self.cause, self.detail, self.retry_after = cause, detail, retry_after
        self.held_subjects = False
        """Whether the failed request held subjects, which the server's words may then quote."""

    @classmethod
    def of(cls, error: ForwarderError) -> "JudgeError":
        """Any other failure on the way to a judge, such as having no token, denies access to it."""
        return error if isinstance(error, JudgeError) else cls(Cause.DENIED, str(error))

    @property
    def in_full(self) -> str:
        """With the server's words: for the ledger and the user's own terminal."""
        return f"{self} The server said: {self.detail}" if self.detail else str(self)


@dataclass(frozen=True)
class Capacity:
    turns: int
    """In one run."""
    request_bytes: int = 0
    """In one run, as `size` counts them."""
    open_runs: int | None = None
    """At one time. Further jobs stay `waiting`, where they cost nothing."""
    request_seconds: float = 0
    """How long `submit`'s request can be on its way."""
    by_call: bool = False
    """Whether a run is a series of model calls that this process makes, and writes into the journal."""


@dataclass(frozen=True)
class Subject:
    """A turn or a conversation to judge."""

    id: str
    agent: str
    content: Callable[[], bytes | None]
    """Loads its packed bundle. None once it is erased, or its agent is denied."""
    trace_id: str = ""
    level: Level = Level.TURN
    evaluators: str | None = None
    """A list such as `coherence,fluency`, in place of its agent's own."""
    right_answer: str = ""
    """What a person says that the agent should have answered."""
    delivered_id: str = ""
    """The trace ID under which Application Insights has it."""
    started_at: float = 0
    turns: int = 1
    """How many it counts as in the day's figures. More than one only where the judge itself finds them."""

    def row(self) -> Row | None:
        """What a judge that is handed the subject gets to see. None if its content is gone."""
        if not (packed := self.content()):
            return None
        with turn_for(unpacked_size(packed)):
            if not (turn := stored_turn(bytes.fromhex(self.id), packed)):
                return None
            if self.level is Level.CONVERSATION:
                return conversation_row(turn)
            row = agent_row(turn)
        if self.right_answer:  # Microsoft's evaluators have no input for it, but most read the request.
            row["query"][-1]["content"].append(
                {"type": "text", "text": _RIGHT_ANSWER.format(self.right_answer)}
            )
        return row


@dataclass(frozen=True)
class Size:
    request_bytes: int = 0
    """What a subject adds to a request."""
    usage: Mapping[str, Usage] = field(default_factory=dict)
    """By evaluator, the tokens that judging it should take."""
    skipped: Mapping[str, str] = field(default_factory=dict)
    """Why some evaluators must not be asked about it. A run holds only subjects that agree in this."""


class Journal(Protocol):
    """The memory of a judge that has no server to ask afterwards. Any thread may use it."""

    def is_overdrawn(self) -> bool:
        """Whether the run has used far more than was reserved for it. No further subject may begin."""

    def begin(self, turn_id: str, evaluator: str, seconds: float) -> bool:
        """Whether the call may be made: not if it was ever begun, the run has ended or spending is paused.

        With no `finish` within `seconds`, or after a restart, the call reads as `errored`.
        """

    def finish(self, turn_id: str, judgement: Judgement) -> None: ...

    def cancel(self, turn_id: str, evaluator: str) -> None:
        """The call was certainly not billed, so it may be begun again."""

    def read(self) -> Mapping[tuple[str, str], Judgement | None]:
        """By subject's ID and evaluator, every call that was begun. None is one that is still on its way."""


@dataclass(frozen=True)
class Submission:
    """A batch, as a judge is given it."""

    key: str
    agent: str
    criteria: CriteriaSet
    subjects: Sequence[Subject]
    created_at: float
    journal: Journal
    tags: Mapping[str, str] = field(default_factory=dict)
    """For `submit` to name the run by: its `kind` and `window`."""


@dataclass(frozen=True)
class Started:
    """A run that exists."""

    key: str
    run_id: str
    report_url: str = ""


@dataclass(frozen=True)
class Ending:
    judged: Mapping[str, Sequence[Judgement]]
    """By subject's ID."""
    rest: Literal["waiting", "missing", "failed", "expired"] = "failed"
    """What became of the other subjects.

    The judge never began on `waiting` ones, and looked for `missing` ones in vain. Both are unbilled, and
    are sent again; missing ones only a few times. The others may have been billed.
    """
    note: str = ""
    """Why they have no scores. Like the advice it is logged, so it quotes no server."""
    advice: Mapping[str, str] = field(default_factory=dict)
    """By subject's ID, the fix for its errored scores."""
    provisional: bool = False
    """Whether a later poll may yet show more. The driver waits a while for that."""
    refusal: JudgeError | None = None
    """Set if the whole run failed unbilled. The driver then finds out whether a subject was the cause."""
    turns: int | None = None
    """How many turns were billed, if the judge found them itself."""


@dataclass(frozen=True)
class Report:
    usage: Usage
    """What the judge has reported for the whole run so far."""
    ending: Ending | None = None
    """None while the run goes on. The judge itself gives up on one that is stuck."""
    report_url: str = ""


Status = Literal["ok", "warning", "skipped", "failed"]
Check = tuple[str, Callable[[], tuple[Status, str]], tuple[str, ...]]
"""A line of `check`: its name, what finds its status and message, and the lines that it needs."""


class Judge(Protocol):
    """Each method may raise JudgeError, after which the driver backs off and asks again."""

    name: str
    """Its value of the JUDGE setting."""
    poll_seconds: float

    @staticmethod
    def check_settings(settings: Settings) -> list[str]:
        """Returns the evaluators that it would run. Raises UsageError."""

    @staticmethod
    def checks(settings: Settings) -> list[Check]:
        """The lines of `check` that test it, with no turn's text. The last is called `judge`."""

    @property
    def capacity(self) -> Capacity: ...

    def authenticate(self) -> None:
        """Raises if it needs a token and can get none."""

    def criteria(self, agent: str, level: Level, evaluators: str | None = None) -> list[Criteria]:
        """What such a subject is judged by under the current settings. Makes no request."""

    def most_tokens(self, subject: Subject) -> list[Usage] | None:
        """A bound for each call that the subject needs. None if the judge's server decides."""

    def prepare(self, agent: str, level: Level, evaluators: str | None = None) -> CriteriaSet:
        """Do all that is free, so that `submit` has nothing to do but send."""

    def size(self, subject: Subject, criteria: CriteriaSet) -> Size:
        """Raises REJECTED for a subject that can never be judged."""

    def without(self, criteria: CriteriaSet, skipped: Mapping[str, str]) -> CriteriaSet:
        """The criteria of a run whose subjects skip these evaluators. It is as free as `prepare`."""

    def submit(self, submission: Submission) -> Started:
        """Sends at most one request."""

    def find(self, eval_id: str, keys: Sequence[str]) -> Iterator[Sequence[Started]]:
        """Pages of the runs that have these keys. To end without an error says that there are no others."""

    def poll(self, submission: Submission, run_id: str) -> Report: ...

    def close(self) -> None: ...
