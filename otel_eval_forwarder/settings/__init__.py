"""The settings: their declaration, and how they are read from the environment."""

from otel_eval_forwarder.settings.declared import JUDGE_KINDS, Settings, agent_names
from otel_eval_forwarder.settings.environment import load_settings
from otel_eval_forwarder.settings.types import PREFIX

__all__ = ["JUDGE_KINDS", "PREFIX", "Settings", "agent_names", "load_settings"]
