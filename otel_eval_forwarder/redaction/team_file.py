"""Reads `REDACT_FILE`: a team's own patterns, and the attributes to drop."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import re2
import yaml

from otel_eval_forwarder.redaction.detector import Detector, Match, compile_re2, matches_of
from otel_eval_forwarder.settings.yaml_file import LineError, entries, names, read_yaml, scalar

_NAME = re.compile(r"[a-z][a-z0-9_]{0,39}")
_SECTIONS = "The file takes `patterns:` and `drop_attributes:`."
_EXAMPLE = r"Each pattern is a name and a regular expression, as in `patient_id: 'MRN-\d{7}'`."
_QUOTE_IT = "Put the pattern in single quotes."
_MAX_PROGRAM_SIZE = 10_000  # At worst, RE2 takes a step for each instruction and each byte.
# Anchors are the last alternative. The others pass over what only looks like one.
_ANCHOR = re.compile(
    r"\\Q.*?(?:\\E|$)|\\[pP]\{.*?\}|\[\^?\]?(?:\[:\^?\w+:\]|\\.|[^\]])*\]|\\[^bBAz]|(\\.|[$^])"
)


@dataclass
class TeamRules:
    detectors: list[Detector] = field(default_factory=list)
    dropped: tuple[str, ...] = ()


def load_team_rules(path: Path | None) -> TeamRules:
    """Raises UsageError."""
    return read_yaml("REDACT_FILE", path, _rules) if path else TeamRules()


def _rules(root: yaml.Node | None, text: str) -> TeamRules:
    rules = TeamRules()
    for section, key, body in entries(root, _SECTIONS) if root else ():
        if section == "drop_attributes":
            rules.dropped = names(body)
        elif section != "patterns":
            raise LineError(key, _SECTIONS)
        elif body.value:
            rules.detectors = [_detector(*entry, text) for entry in entries(body, _EXAMPLE)]
    return rules


def _detector(name: str, key: yaml.Node, body: yaml.Node, text: str) -> Detector:
    if not _NAME.fullmatch(name):
        raise LineError(key, f"A name is up to 40 of a to z, digits and underscores. {_EXAMPLE}")
    if "\b" in (pattern := scalar(body)):
        raise LineError(body, rf"Between double quotes, YAML reads `\b` as a backspace. {_QUOTE_IT}")
    if text[body.end_mark.index - 1] not in "'\"" and re.match(r" +#\S", text[body.end_mark.index :]):
        raise LineError(body, f"YAML drops a `#` and all that follows it. {_QUOTE_IT}")
    try:
        regex = compile_re2(pattern)
    except re2.error as error:
        cause = error.args[0].decode(errors="replace")
        raise LineError(body, f"{cause}. Patterns are RE2's, with no look-around or backreference.") from None
    if regex.programsize > _MAX_PROGRAM_SIZE:
        raise LineError(body, "The pattern is too large to run on every export. Use lower counts.")
    # In an export's bytes, a text has neither a start nor an end.
    sign = _ANCHOR.sub(lambda match: "(?:)" if match[1] else match[0], pattern)
    if compile_re2(sign).search(""):
        raise LineError(body, f"The pattern matches an empty text. {_EXAMPLE}")

    def find(text: str, label: str) -> Iterator[Match]:
        return matches_of(regex, text, name)

    return Detector(name, sign, find)
