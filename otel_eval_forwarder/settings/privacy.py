"""The settings for redaction and erasure."""

from otel_eval_forwarder.settings.group import Group


class Redacting(Group):
    """Privacy"""
