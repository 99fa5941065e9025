"""An agent's versions are one family: what is learned of one version carries over to the next."""


def split_version(key: str) -> tuple[str, str]:
    """`name:version [attribute=value]` as the family `name [attribute=value]` and the version."""
    versioned, bracket, attributes = key.partition(" [")
    name, _, version = versioned.rpartition(":")
    return (name + bracket + attributes, version) if name else (key, "")
