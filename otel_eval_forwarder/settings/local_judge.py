"""The settings for the local judge."""

from otel_eval_forwarder.settings.group import Group


class LocalJudging(Group):
    """The local judge"""
