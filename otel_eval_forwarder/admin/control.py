"""What the admin port asks of the running sidecar."""

from collections.abc import Mapping
from typing import Protocol


class Control(Protocol):
    def alive(self) -> bool:
        """False once only a restart can help. Called on the event loop, so it must not block."""

    def unready_reason(self) -> str | None:
        """Why exports should go elsewhere for now. Called on the event loop, so it must not block."""

    def flush(self) -> Mapping[str, object]:
        """Choose now. May block."""

    def judge(self, trace_id: str) -> Mapping[str, object]:
        """Pick a trace's turns now. It takes 32 hex digits. May block."""

    def purge(self, kind: str, value: str) -> Mapping[str, object]:
        """Erase the stored content of a trace, a conversation, a user or an agent. May block."""
