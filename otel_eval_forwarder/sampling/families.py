"""An agent's versions are one family: what is learned of one version carries over to the next."""

import re

from otel_eval_forwarder.settings import agent_names

_VERSION_ATTRIBUTE = re.compile(r" \[[^=\]]*version=([^\]]*)\]")


def split_version(key: str) -> tuple[str, str]:
    """The family, which is the key without its version, and that: from `name:2` or `name [app.version=2]`."""
    _, versioned, name = agent_names(key)
    attributes = key[len(versioned) :]
    parts = [versioned[len(name) + 1 :], *_VERSION_ATTRIBUTE.findall(attributes)]
    return name + _VERSION_ATTRIBUTE.sub("", attributes), "/".join(filter(None, parts))
