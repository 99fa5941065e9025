"""Failures that a user can act on. Their messages name the cause and never quote a prompt or a secret."""

import traceback
from pathlib import Path


class ForwarderError(Exception):
    """Printed as one message, with no traceback."""

    exit_status = 1


class UsageError(ForwarderError):
    """A wrong call or setting."""

    exit_status = 2


class FailedCheckError(ForwarderError):
    """The command worked, and what it judged did not meet the bar."""

    exit_status = 3


class StoreUnavailableError(ForwarderError):
    """The disk is full or the database is away. The same call may succeed later."""


def describe(error: BaseException) -> str:
    """Of an error that is not the project's own, the message may quote a prompt. Its place does not."""
    if isinstance(error, ForwarderError):
        return str(error)
    frames = traceback.extract_tb(error.__traceback__)[-6:]
    places = " > ".join(f"{Path(frame.filename).name}:{frame.lineno}" for frame in frames)
    return f"Unexpected {type(error).__name__} at {places}."
