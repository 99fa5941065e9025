"""The settings for findings and alerts."""

from pydantic import (
    SecretStr,
)

from otel_eval_forwarder.settings.group import Group, setting


class Alerting(Group):
    """Findings and alerts"""

    webhook_url: SecretStr | None = setting(None, "A Slack or Teams incoming webhook that gets each alert.")
