"""Gets a candidate agent's answer to each case, from a command or from an OpenAI-compatible endpoint.

A candidate is given the request and its history, and never the recorded answer, its scores or the right one.
"""

import asyncio
import json
import os
import shlex
import shutil
import signal
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar
from urllib.parse import urlsplit

import msgspec

from otel_eval_forwarder.errors import ForwarderError, UsageError
from otel_eval_forwarder.http_client import HttpClient, NoReplyError
from otel_eval_forwarder.model.labels import TOOL
from otel_eval_forwarder.replay.cases import Case
from otel_eval_forwarder.settings import PREFIX
from otel_eval_forwarder.turns.dialects.chat_formats import is_message, messages_in
from otel_eval_forwarder.turns.messages import Message, Text, Turn
from otel_eval_forwarder.turns.row_formats import Row, agent_row, chat_row, without_envelope
from otel_eval_forwarder.turns.trace import REPLAY_ATTRIBUTE, REPLAY_STATE
from otel_eval_forwarder.turns.values import UnreadableError

T = TypeVar("T")

_MAX_OUTPUT_BYTES = 4 * 2**20
_STDERR_BYTES = 2_000  # The end of it, which is where a crash says why.


class NoAnswerError(ForwarderError):
    """Why the candidate gave no answer to one case."""


@dataclass(frozen=True)
class Attempt:
    """One case on its way to the candidate, under a new trace ID."""

    case: Case
    trace_id: bytes
    span_id: bytes
    with_instructions: bool
    seconds: float

    @property
    def trace_headers(self) -> dict[str, str]:
        return {
            "traceparent": f"00-{self.trace_id.hex()}-{self.span_id.hex()}-01",
            "tracestate": REPLAY_STATE,
        }

    @property
    def asked(self) -> Turn:
        """All that the candidate may see of the turn."""
        turn = msgspec.structs.replace(self.case.turn, response=(), reply=None, tools=())
        return turn if self.with_instructions else msgspec.structs.replace(turn, instructions="", passages=())

    @property
    def messages(self) -> list[Row]:
        """The history and the request, in the form of Chat Completions."""
        messages: list[Row] = chat_row(self.asked)["messages"]
        return messages

    @property
    def row(self) -> Row:
        """The case as a command gets it. Its `query` is a text or messages, as in the file."""
        case = self.case
        query = case.row.get("query", case.turn.user_text)
        has_messages = isinstance(query, list) and all(map(is_message, query))
        labels = case.row.get("labels")
        return {
            "trace_id": case.trace_id,
            "span_id": case.span_id,
            "agent": case.agent,
            "query": agent_row(self.asked)["query"] if has_messages else query,
            "query_text": case.turn.user_text,
            "messages": self.messages,
            "tool_definitions": case.turn.definitions,
            # The label `tool` names the calls of the recorded answer.
            "labels": {k: v for k, v in labels.items() if k != TOOL} if isinstance(labels, dict) else {},
        } | self.trace_headers


class Candidate(Protocol):
    async def answer(self, attempt: Attempt) -> list[Message]:
        """The messages that follow the request. Raises NoAnswerError."""


class CommandCandidate:
    """A program that is run once for each case, with no shell."""

    def __init__(self, command: str, otlp_endpoint: str, *, grpc: bool) -> None:
        try:
            self._words = shlex.split(command)
        except ValueError as error:
            raise UsageError(f"Cannot read --command: {str(error).lower()}.") from None
        if not self._words or not shutil.which(self._words[0]):
            raise UsageError(
                f"Cannot run --command: {(self._words or [''])[0]!r} is no program. It runs without a shell."
            )
        # The program's spans come here and not to production, and it gets none of the judge's keys.
        self._environment = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith((PREFIX, "OTEL_EXPORTER_OTLP_"))
        } | {
            "OTEL_EXPORTER_OTLP_ENDPOINT": otlp_endpoint,
            "OTEL_EXPORTER_OTLP_PROTOCOL": "grpc" if grpc else "http/protobuf",
        }

    async def answer(self, attempt: Attempt) -> list[Message]:
        given = msgspec.json.encode(attempt.row) + b"\n"
        # Most SDKs ignore TRACEPARENT, but all of them put this attribute on their spans' resource.
        attributes = [
            os.environ.get("OTEL_RESOURCE_ATTRIBUTES"),
            f"{REPLAY_ATTRIBUTE}={attempt.trace_id.hex()}",
        ]
        own = {name.upper(): value for name, value in attempt.trace_headers.items()}
        own["OTEL_RESOURCE_ATTRIBUTES"] = ",".join(filter(None, attributes))
        output = await self._run(given, self._environment | own, attempt.seconds)
        return printed_messages(output.decode("utf-8-sig", errors="replace"))

    async def _run(self, given: bytes, environment: dict[str, str], seconds: float) -> bytes:
        pipe = asyncio.subprocess.PIPE
        try:
            process = await asyncio.create_subprocess_exec(
                *self._words, stdin=pipe, stdout=pipe, stderr=pipe, env=environment, start_new_session=True
            )
        except OSError as error:
            raise NoAnswerError(f"The command cannot be run: {error.strerror}.") from None
        assert process.stdin and process.stdout and process.stderr  # noqa: PT018
        process.stdin.write(given)
        process.stdin.close()
        errors = asyncio.ensure_future(_end_of(process.stderr))
        try:
            async with asyncio.timeout(seconds):
                output = await _all_of(process.stdout)
                status = await process.wait()
                if status:
                    last = (await errors).decode(errors="replace").strip().rpartition("\n")[2]
                    raise NoAnswerError(f"The command ended with status {status}. {last}".strip())
        except TimeoutError:
            raise NoAnswerError(f"The command gave no answer in {seconds:g} s. See --timeout.") from None
        finally:
            errors.cancel()
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # With whatever it has started.
            with suppress(TimeoutError):  # A pipe that is still open must be read to its end.
                await asyncio.wait_for(asyncio.gather(_end_of(process.stdout), process.wait()), 1)
        return output


async def _all_of(stream: asyncio.StreamReader) -> bytes:
    try:
        await stream.readexactly(_MAX_OUTPUT_BYTES + 1)
    except asyncio.IncompleteReadError as ended:
        return ended.partial
    raise NoAnswerError(f"The command printed more than {_MAX_OUTPUT_BYTES // 2**20} MiB.")


async def _end_of(stream: asyncio.StreamReader) -> bytes:
    end = b""
    while chunk := await stream.read(2**16):
        end = (end + chunk)[-_STDERR_BYTES:]
    return end


def printed_messages(text: str) -> list[Message]:
    """Messages in any model API's form. Other JSON is a structured answer, and stays as it was printed."""
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        value = text
    match value:
        case {"messages": list(inner)} | {"choices": list(inner)} | {"response": list(inner)}:
            return _after_request(inner)
        case {"response": str(answer)} | {"answer": str(answer)} if len(value) == 1:
            text = answer
        case str():
            text = value
        case list([_, *_]) if all(map(is_message, value)):
            return _after_request(value)
        case dict() if is_message(value):
            return _after_request([value])
    text = text.strip().encode(errors="replace").decode()
    return [Message.of("assistant", [Text(text)])] if text else []


def _after_request(listed: list[Any]) -> list[Message]:
    """Many agents return the whole conversation, so what precedes the last request is left out."""
    try:
        messages, _ = messages_in(json.dumps([*map(without_envelope, listed)]), "assistant")
    except UnreadableError:
        raise NoAnswerError("The candidate's messages cannot be read.") from None
    start = max((i + 1 for i, message in enumerate(messages) if message.role == "user"), default=0)
    return [message for message in messages[start:] if message.role in ("assistant", "tool")]


class EndpointCandidate:
    """An OpenAI-compatible chat endpoint."""

    def __init__(self, url: str, model: str | None, api_key: str | None) -> None:
        with suppress(ValueError):
            parts = urlsplit(url.strip())
            if parts.scheme in ("http", "https") and parts.hostname:
                base = parts._replace(path=parts.path.rstrip("/").removesuffix("/chat/completions"))
                self._client, self._model = HttpClient(base.geturl()), model
                self._headers = {"content-type": "application/json"}
                self._headers |= {"authorization": f"Bearer {api_key}"} if api_key else {}
                return
        raise UsageError("--url must be a base URL, such as http://localhost:8000/v1.")

    async def answer(self, attempt: Attempt) -> list[Message]:
        body = msgspec.json.encode({"model": self._model or attempt.case.agent, "messages": attempt.messages})
        headers = self._headers | attempt.trace_headers
        try:
            reply = await _on_a_thread(
                lambda: self._client.request("/chat/completions", body, headers, seconds=attempt.seconds)
            )
        except NoReplyError as error:
            raise NoAnswerError(f"The candidate {error}.") from None
        text = reply.body.decode("utf-8-sig", errors="replace")
        if not reply.ok:
            fix = f" Set {PREFIX}CANDIDATE_API_KEY." if reply.status in (401, 403) else ""
            raise NoAnswerError(f"The candidate answered {reply.status}: {text[:300].strip()}{fix}")
        with suppress(ValueError, RecursionError):
            match json.loads(text):
                case {"choices": [{"message": dict()} as choice, *_]}:
                    return _after_request([choice])
        raise NoAnswerError(
            "The candidate's reply is no chat completion. Is --url its base URL, with any /v1?"
        )


async def _on_a_thread(call: Callable[[], T]) -> T:
    """Unlike `asyncio.to_thread`, a call that hangs does not hold up Ctrl-C."""
    done = Future[T]()
    done.set_running_or_notify_cancel()

    def run() -> None:
        try:
            done.set_result(call())
        except Exception as error:  # noqa: BLE001 (whoever awaits it gets the error)
            done.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(done)
