"""The normal form that every dialect is read into.

Tool results always stand under the role `tool`. What a library says in the user's name stands under
`context`, or under `passage` if it is material for the answer.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import msgspec

MEDIA = frozenset({"blob", "uri", "file", "image", "audio"})
BACKGROUND_START = "[Background, which the agent had. It is not the user's request.]"
BACKGROUND_END = "[End of the background. The user's request follows.]"
"""These two enclose the user message in which a delivered turn has its history and passages."""
COMPACTION = "compaction"
"""The type of the part that sums up the earlier turns, and replaces them."""


class Text(msgspec.Struct, frozen=True, gc=False):
    content: str


class ToolCall(msgspec.Struct, frozen=True, gc=False):
    id: str
    name: str
    arguments: Any = None
    """The arguments are parsed if they were a JSON string, and None if they weren't recorded."""
    malformed: bool = False
    final: bool = False
    """Whether the tool only carries the agent's answer, in its arguments."""
    recorded: bool = True
    """False if a span shows that the tool ran, and no more than its name."""


class ToolResult(msgspec.Struct, frozen=True, gc=False):
    id: str
    response: Any
    """What the tool returned, or None if it failed and gave nothing."""
    failed: bool = False
    error: str = ""


class Other(msgspec.Struct, frozen=True, gc=False):
    """Reasoning, a picture or any further kind of part, as it was sent. It always has a `type`."""

    fields: dict[str, Any]


Part = Text | ToolCall | ToolResult | Other

WITHHELD = Other({"type": "text"})
"""A text whose content is switched off or redacted."""

APPROVAL_REQUEST = Other({"type": "approval_request"})
"""The agent waits for a person to allow a call."""


class Message(msgspec.Struct, frozen=True, gc=False):
    role: str
    parts: tuple[Part, ...]
    text: str
    """The text parts, joined and stripped."""
    finish_reason: str = ""

    @classmethod
    def of(cls, role: str, parts: Sequence[Part], finish_reason: str = "") -> "Message":
        text = "\n".join([part.content for part in parts if type(part) is Text])
        return cls(role, tuple(parts), text.strip(), finish_reason)

    @property
    def is_reply(self) -> bool:
        """Whether the agent says or shows something in this message."""
        return self.role == "assistant" and (bool(self.text) or self.has_media)

    @property
    def has_media(self) -> bool:
        return any(type(part) is Other and part.fields["type"] in MEDIA for part in self.parts)


class Turn(msgspec.Struct, frozen=True, gc=False):
    """One request of the user's, and all that the agent did about it."""

    history: tuple[Message, ...]
    request: Message
    response: tuple[Message, ...] = ()
    reply: Message | None = None
    """The message of the response that answers the user."""
    tools: tuple[str, ...] = ()
    """The names of the tools called, also of those whose calls weren't recorded."""
    instructions: str = ""
    """The system prompt, with any orders and reminders that came with the request."""
    definitions: tuple[dict[str, Any], ...] = ()
    error: str = ""
    """Why the turn failed, if it did: the error's type and message."""
    passages: tuple[str, ...] = ()
    """What was retrieved for the request, or put into the model's prompt beside it. No tool's result."""
    is_whole: bool = False
    """Whether it stands for a whole conversation, whose earlier turns are its history."""

    @property
    def user_text(self) -> str:
        return self.request.text

    @property
    def answer(self) -> str:
        return self.reply.text if self.reply else ""

    @property
    def asked(self) -> str:
        """The request, or all the requests of a whole conversation, one on each line."""
        return self._said_by("user") if self.is_whole else self.user_text

    @property
    def answered(self) -> str:
        return self._said_by("assistant") if self.is_whole else self.answer

    def _said_by(self, role: str) -> str:
        return "\n".join(message.text for message in self.messages if message.role == role and message.text)

    @property
    def steps(self) -> tuple[Message, ...]:
        """The response without the reply that ends it. A reply that also calls a tool is a step."""
        last = self.response[-1:]
        return self.response[:-1] if last == (self.reply,) and not calls_in(last) else self.response

    @property
    def calls(self) -> list[ToolCall]:
        return calls_in(self.response)

    @property
    def results(self) -> list[ToolResult]:
        return results_in(self.response)

    @property
    def messages(self) -> tuple[Message, ...]:
        return (*self.history, self.request, *self.response)


def calls_in(messages: Iterable[Message]) -> list[ToolCall]:
    return [part for message in messages for part in message.parts if type(part) is ToolCall]


def results_in(messages: Iterable[Message]) -> list[ToolResult]:
    return [part for message in messages for part in message.parts if type(part) is ToolResult]


def last_reply(messages: Sequence[Message]) -> Message | None:
    for message in reversed(messages):
        if message.is_reply:
            return message
    return None
