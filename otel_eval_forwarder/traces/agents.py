"""An agent's key, and the settings that exclude a trace."""

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from functools import lru_cache

from xxhash import xxh32_hexdigest

from otel_eval_forwarder.settings.declared import agent_names
from otel_eval_forwarder.traces.summary import Rules
from otel_eval_forwarder.traces.trace import AGENT_NAME, Span, Trace, resource_of
from otel_eval_forwarder.traces.values import Attributes, text_of

AGENT_ID = "gen_ai.agent.id"
AGENT_VERSION = "gen_ai.agent.version"
UNKNOWN = "(unknown)"
# A key is a metric label, part of an index and a value in a run's metadata, which allows 512 characters.
MAX_KEY_LENGTH = 200

_INSTANCE_ID = re.compile(r"[0-9a-f]{8}(-?[0-9a-f]{4}){3}-?[0-9a-f]{12}|agent", re.IGNORECASE)


def versioned_name(span: Span) -> str:
    """`name:version`, the name alone, the ID, or the service's name: the first that the span has."""
    return declared_name(span.attributes) or service_name(span)


def declared_name(attributes: Attributes) -> str:
    name, agent_id = text_of(attributes, AGENT_NAME).strip(), text_of(attributes, AGENT_ID).strip()
    if not name:
        return agent_id
    if version := text_of(attributes, AGENT_VERSION).strip():
        return name if name.endswith(f":{version}") else f"{name}:{version}"
    prefix, _, version = agent_id.rpartition(":")
    return agent_id if prefix == name and version and not _INSTANCE_ID.fullmatch(version) else name


def stable_id(span: Span) -> str:
    """The span's own agent ID, unless that is missing, new for each instance, or the same for all agents."""
    agent_id = text_of(span.attributes, AGENT_ID)
    # Foundry's host gives a version, and a UUID that lasts: that of the agent's identity.
    lasts = AGENT_VERSION in span.attributes or not _INSTANCE_ID.fullmatch(agent_id)
    return agent_id if lasts and agent_id.strip() else versioned_name(span)


def service_name(span: Span) -> str:
    return text_of(resource_of(span.group), "service.name").strip() or UNKNOWN


def agent_key(span: Span, rules: Rules) -> str:
    key = versioned_name(span)
    if rules.key_attributes:
        resource = resource_of(span.group)
        values = ((n, text_of(span.attributes, n) or text_of(resource, n)) for n in rules.key_attributes)
        key += "".join(f" [{name}={value}]" for name, value in values if value)
    return label(key)


def label(text: str) -> str:
    """One printable line of bounded length. Long texts that differ stay different."""
    if len(text) > MAX_KEY_LENGTH:
        text = f"{text[: MAX_KEY_LENGTH - 9]}~{xxh32_hexdigest(text.encode())}"
    return text if text.isprintable() else "".join(c if c.isprintable() else "\ufffd" for c in text)


@lru_cache(maxsize=1024)
def excluding_list(key: str, allow: tuple[str, ...], deny: tuple[str, ...]) -> str:
    """The setting that excludes this agent, if one does."""
    names = agent_names(key)
    if any(_matches(name, pattern) for pattern in deny for name in names):
        return "DENY_AGENTS"
    if allow and not any(_matches(name, pattern) for pattern in allow for name in names):
        return "ALLOW_AGENTS"
    return ""


def has_excluded_attribute(trace: Trace, rules: Rules) -> bool:
    sets = [span.attributes for span in trace.spans.values()] + [resource_of(g) for g in trace.bundle.spans]
    return excludes(sets, rules)


def excludes(sets: Sequence[Attributes], rules: Rules) -> bool:
    return any(
        key in attributes and _matches(text_of(attributes, key), pattern)
        for key, pattern in rules.exclude_attributes
        for attributes in sets
    )


def _matches(text: str, pattern: str) -> bool:
    return fnmatchcase(text, pattern.replace("[", "[[]"))  # Brackets are part of keys.
