"""An agent's key, and the settings that exclude a turn."""

import re
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from functools import lru_cache

from xxhash import xxh32_hexdigest

from otel_eval_forwarder.settings.declared import agent_names
from otel_eval_forwarder.turns.dialects import Span
from otel_eval_forwarder.turns.dialects.conventions import AGENT, MODEL, WORKFLOW
from otel_eval_forwarder.turns.extraction import TurnSpans
from otel_eval_forwarder.turns.summary import Rules
from otel_eval_forwarder.turns.trace import Trace, resource_of, service_of
from otel_eval_forwarder.turns.values import Attributes, as_text, plain, text_of

UNKNOWN = "(unknown)"
# A key is a metric label, part of an index and a value in Foundry's metadata, which allows 512 characters.
MAX_KEY_LENGTH = 200

_UUID = r"[0-9a-f]{8}(?:-?[0-9a-f]{4}){3}-?[0-9a-f]{12}"
_PLACEHOLDER_ID = re.compile(rf"{_UUID}|agent", re.IGNORECASE)
_VERSION_ATTRIBUTE = re.compile(r" \[[^=\]]*version=([^\]]*)\]")
# A word that is new for each instance, with the separator before it.
_INSTANCE = re.compile(
    rf"""[-_.:/#@ ]? (?<![0-9A-Za-z~]) (?:
        (?i:{_UUID})
      | \d{{4}}-\d\d-\d\d[T ]\d\d:\d\d[\d:.]*Z?                   # A time.
      | (?!20\d{{6}}(?![0-9a-f])) (?:0x)? (?=[a-f]*\d) [0-9a-f]{{8,}}   # Hex or a long number, but no date.
      | (?=(?:[A-Za-z]*\d+[A-Za-z]){{3}}) [0-9A-Za-z]{{16,}}       # A ULID or another random token.
    ) (?![0-9A-Za-z])""",
    re.VERBOSE,
)


def naming_span(trace: Trace, turn_spans: TurnSpans, work: list[Span]) -> Span:
    """The span that names a turn's agent: a named workflow, or else the first with a name, and an
    `invoke_agent` before others."""
    first = turn_spans.agents[0]
    above = [span for span in trace.ancestors(first) if span.workflow_name()] if len(trace.agents) > 1 else []
    if (
        above and above[-1].workflow_name() != first.agent_name()
    ):  # An agent's span has its ID and version too.
        return above[-1]
    if first.agent_name() if first.kind is AGENT else first.workflow_name():
        return first
    # Some libraries take any step with "agent" in its name for one. A real one has a model call below it.
    calls = [span for span in work if span.kind is MODEL]
    callers = {above for call in calls for above in trace.ancestors(call)}
    inner = [
        span for span in work if span.kind is AGENT and (span.invokes_agent or span in callers or not calls)
    ]
    spans = (
        (*turn_spans.agents, *inner, *turn_spans.wrappers)
        if first.kind is AGENT
        else (*turn_spans.wrappers, *turn_spans.agents, *inner)
    )
    named = [span for span in spans if span.kind in (AGENT, WORKFLOW) and span.agent_name()]
    return next((span for span in named if span.invokes_agent), named[0] if named else first)


def versioned_name(span: Span) -> str:
    """The first that is stable of `name:version`, the name alone, the ID and the service's name."""
    name, agent_id, version = span.agent_name(), span.agent_id(), span.agent_version()
    if len(name) + len(agent_id) + len(version) > MAX_KEY_LENGTH:  # The cache below keeps its arguments.
        name, agent_id, version = as_label(name), as_label(agent_id), as_label(version)
    return _declared_name(name, agent_id, version) or service_name(span)


@lru_cache(maxsize=1024)
def _declared_name(name: str, agent_id: str, version: str) -> str:
    if not name:
        return "" if re.search(_UUID, agent_id, re.IGNORECASE) else agent_id
    if not (stable := _stable_name(name)):
        return ""
    prefix, _, in_id = agent_id.rpartition(":")
    version = version or (in_id if prefix == name and not _PLACEHOLDER_ID.fullmatch(in_id) else "")
    return f"{stable.removesuffix(f':{version}')}:{version}" if version else stable


def _stable_name(name: str) -> str:
    """A name without the words that are new for each instance."""
    rest, count = _INSTANCE.subn("", name)
    return re.sub(r"\(\)|\[]|\{}", "", rest).strip("-_.:/#@ ") if count else name


def display_name(span: Span) -> str:
    return _stable_name(as_label(span.agent_name())) or service_name(span)


def stable_id(span: Span) -> str:
    """The span's own agent ID, unless that is missing, new for each instance, or the same for all agents."""
    agent_id = span.agent_id()
    # Foundry's host gives a version, and a UUID that lasts: that of the agent's identity.
    is_stable = span.agent_version() or not _PLACEHOLDER_ID.fullmatch(agent_id)
    return agent_id if is_stable and agent_id else versioned_name(span)


def service_name(span: Span) -> str:
    return service_of(span).name or UNKNOWN


def agent_key(span: Span, rules: Rules) -> str:
    key = versioned_name(span)
    if rules.key_attributes:
        resource = resource_of(span)
        values = ((n, text_of(span.attributes, n) or text_of(resource, n)) for n in rules.key_attributes)
        key += "".join(f" [{name}={value}]" for name, value in values if value)
    return as_label(key)


@lru_cache(maxsize=1024)
def split_version(key: str) -> tuple[str, str]:
    """An agent's key without its version, and the version: from `name:2` or `name [app.version=2]`."""
    _, versioned, name = agent_names(key)
    attributes = key[len(versioned) :]
    parts = [versioned[len(name) + 1 :], *_VERSION_ATTRIBUTE.findall(attributes)]
    return name + _VERSION_ATTRIBUTE.sub("", attributes), "/".join(filter(None, parts))


def as_label(text: str) -> str:
    """A text as one printable line of bounded length. Long texts that differ stay different."""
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


def has_attribute(spans: Iterable[Span], patterns: Iterable[tuple[str, str]]) -> bool:
    """Whether one of these `NAME=PATTERN` pairs matches on one of the spans or their resources."""
    spans = list(spans)
    resources = {id(span.group): span for span in spans}.values()
    return any_matches([*(span.attributes for span in spans), *map(resource_of, resources)], patterns)


def any_matches(sets: Sequence[Attributes], patterns: Iterable[tuple[str, str]]) -> bool:
    return any(
        _matches(text, pattern)
        for key, pattern in patterns
        for attributes in sets
        if key in attributes
        for text in _spellings(plain(attributes[key]))
    )


def _spellings(value: object) -> set[str]:
    """People write the number 0.0 as `0`, and Python's users write false as `False`."""
    text = as_text(value)
    return {text, text.removesuffix(".0"), str(value)} if isinstance(value, int | float) else {text}


def _matches(text: str, pattern: str) -> bool:
    return fnmatchcase(text, pattern.replace("[", "[[]"))  # Brackets are part of keys.
