"""Failures that a user can act on. Their messages name the cause and never quote a prompt or a secret."""


class ForwarderError(Exception):
    """Printed as one message, with no traceback."""

    exit_status = 1


class UsageError(ForwarderError):
    """A wrong call or setting."""

    exit_status = 2


class StoreUnavailableError(ForwarderError):
    """The disk is full or the database is away. The same call may succeed later."""
