"""What the outbox asks of a judge.

    prepare, weigh --> (the outbox stores the job) --> submit --> poll ... until the report is final
                                                          '--(no answer, or a crash)--> find

Only `submit` and `poll` may spend. `submit` is called at most once for a job's key, and any process may
`find` or `poll` a job that another began. No call may wait for a model, since one thread makes them all.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Literal, Protocol

from otel_eval_forwarder.errors import ForwarderError
from otel_eval_forwarder.ledger.judgements import Criteria, Judgement, Usage

REMOVED = "Its content was removed before it could be judged."


class Cause(Enum):
    UNREACHABLE = auto()
    THROTTLED = auto()
    DENIED = auto()
    NOT_FOUND = auto()
    """The criteria or the run are gone. Whoever asks again gets new criteria."""
    REJECTED = auto()
    """The only cause for which trying again is no use."""
    UNCLEAR = auto()
    """The only cause after which the request may have taken effect."""


class JudgeError(ForwarderError):
    """A server's own words may quote a prompt. They travel apart, as `detail`, and are never logged."""

    def __init__(self, cause: Cause, message: str, *, detail: str = "", retry_after: float = 0) -> None:
        super().__init__(message)
        self.cause, self.detail, self.retry_after = cause, detail, retry_after

    @property
    def in_full(self) -> str:
        """With the server's words: for the ledger and the user's own terminal."""
        return f"{self} The server said: {self.detail}" if self.detail else str(self)


@dataclass(frozen=True)
class Capacity:
    turns: int
    """In one run."""
    request_bytes: int = 0
    """In one run, as `weigh` counts them."""
    open_runs: int | None = None
    """At one time. Further picks stay `waiting`, where they cost nothing."""
    request_seconds: float = 0
    """How long `submit`'s request can be on its way."""


@dataclass(frozen=True)
class Case:
    """A turn to judge."""

    turn_id: str
    trace_id: str
    """The original trace."""
    delivered_id: str
    """The trace ID under which Application Insights has it."""
    started_at: float
    content: Callable[[], bytes | None]
    """Loads its packed bundle. None once it is erased, or its agent is denied."""


class Journal(Protocol):
    """The memory of a judge that has no server to ask afterwards. Any thread may use it."""

    def begin(self, turn_id: str, evaluator: str, seconds: float) -> bool:
        """Whether the call may be made: not if it was ever begun, the job has ended or spending is paused.

        With no `finish` within `seconds`, or after a restart, the call reads as `errored`.
        """

    def finish(self, turn_id: str, judgement: Judgement) -> None: ...

    def cancel(self, turn_id: str, evaluator: str) -> None:
        """The call was certainly not billed, so it may be begun again."""

    def read(self) -> Mapping[tuple[str, str], Judgement | None]:
        """By turn ID and evaluator, every call that was begun. None is one that is still on its way."""


@dataclass(frozen=True)
class Job:
    """One attempt to have some of an agent's turns judged."""

    key: str
    agent: str
    criteria: Criteria
    cases: Sequence[Case]
    created_at: float
    journal: Journal
    labels: Mapping[str, str] = field(default_factory=dict)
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
    """By turn ID."""
    rest: Literal["missing", "failed", "expired"] = "failed"
    """The state of the other turns. Only one that was certainly not billed is missing, and is tried again."""
    note: str = ""
    """Why they have no scores. Like the advice it is logged, so it quotes no server."""
    advice: Mapping[str, str] = field(default_factory=dict)
    """By turn ID, the fix for its errored scores."""
    provisional: bool = False
    """Whether a later poll may yet show more. The outbox waits a while for that."""


@dataclass(frozen=True)
class Report:
    usage: Usage
    """Of the whole run so far."""
    ending: Ending | None = None
    """None while the run goes on. The judge itself gives up on one that is stuck."""
    report_url: str = ""


class Judge(Protocol):
    """Each method may raise JudgeError, after which the outbox backs off and asks again."""

    name: str
    """Its value of the JUDGE setting."""
    reads_insights: bool
    """Whether it fetches the turns from Application Insights, where they must first arrive."""
    poll_seconds: float

    @property
    def capacity(self) -> Capacity: ...

    def prepare(self, agent: str) -> Criteria:
        """Do all that is free, so that `submit` has nothing to do but send."""

    def weigh(self, case: Case) -> int:
        """The bytes that it adds to a request. Raises REJECTED for a turn that can never be judged."""

    def submit(self, job: Job) -> Started:
        """Sends at most one request."""

    def find(self, eval_id: str, keys: Sequence[str]) -> Iterator[Sequence[Started]]:
        """Pages of the runs that have these keys. To end without an error says that there are no others."""

    def poll(self, job: Job, run_id: str) -> Report: ...

    def close(self) -> None: ...
