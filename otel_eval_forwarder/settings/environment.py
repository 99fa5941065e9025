"""Reads the settings from environment variables."""

import logging
import os
from collections.abc import Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import get_args

from pydantic import SecretStr, ValidationError
from pydantic_core import ErrorDetails

from otel_eval_forwarder.errors import UsageError
from otel_eval_forwarder.settings.declared import Settings
from otel_eval_forwarder.settings.types import PREFIX, variables

log = logging.getLogger(__name__)

SECRETS = frozenset(
    n for n, field in Settings.model_fields.items() if SecretStr in get_args(field.annotation)
)
KNOWN = frozenset(
    name + suffix
    for field in Settings.model_fields
    for name in variables(field)
    for suffix in (("", "_FILE") if field in SECRETS else ("",))
)


def load_settings(environ: Mapping[str, str] = os.environ) -> Settings:
    """An empty variable counts as unset. A secret may come from the file that `NAME_FILE` names."""
    _warn_of_misspellings(environ)
    given = {field: found for field in Settings.model_fields if (found := _find(field, environ))}
    try:
        return Settings.model_validate({field: value for field, (_, value) in given.items()})
    except ValidationError as error:
        raise UsageError(_describe(error.errors()[0], given)) from None


def _tidy(value: str) -> str:
    """Drop what env files leave behind: spaces, a carriage return, a pair of quotes."""
    value = value.strip()
    quote = value[:1]
    if quote in ("'", '"') and value.endswith(quote) and quote not in value[1:-1]:
        return value[1:-1].strip()
    return value


def _find(field: str, environ: Mapping[str, str]) -> tuple[str, str] | None:
    for name in variables(field):
        value = _tidy(environ.get(name, ""))
        path = _tidy(environ.get(f"{name}_FILE", "")) if field in SECRETS else ""
        if value and path:
            raise UsageError(f"Both {name} and {name}_FILE are set. Keep one.")
        if path:
            return name, _read_secret(f"{name}_FILE", Path(path))
        if value:
            return name, value
    return None


def _read_secret(name: str, path: Path) -> str:
    try:
        secret = _tidy(path.expanduser().read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise UsageError(f"{name}: cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise UsageError(f"{name}: {path} is not UTF-8 text.") from None
    if not secret:
        raise UsageError(f"{name}: {path} is empty.")
    return secret


def _describe(error: ErrorDetails, given: Mapping[str, tuple[str, str]]) -> str:
    problem = error["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    problem = problem.replace("a valid boolean, unable to interpret input", "true or false")
    problem = problem.partition(", unable to parse")[0]
    if not error["loc"]:
        return f"{problem}."
    field = str(error["loc"][0])
    name, value = given[field]
    shown = name if field in SECRETS else f"{name}={value[:200]!r}"
    return f"{shown} is wrong: {problem}. ({Settings.model_fields[field].description})"


def _warn_of_misspellings(environ: Mapping[str, str]) -> None:
    by_stem = {name.removeprefix(PREFIX): name for name in KNOWN}
    for name in sorted(environ):
        if name.upper().startswith(PREFIX) and name not in KNOWN:
            nearest = get_close_matches(name.upper().removeprefix(PREFIX), by_stem, n=1, cutoff=0.7)
            advice = f"Did you mean {by_stem[nearest[0]]}?" if nearest else "docs/settings.md lists them all."
            log.warning("%r is not a setting and is ignored. %s", name, advice)
