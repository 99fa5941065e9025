"""The settings for redaction, and for how long content is kept."""

from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, SecretStr

from otel_eval_forwarder.settings.group import Group, setting
from otel_eval_forwarder.settings.types import Items

REDACT_KINDS = ("email", "phone", "card", "iban", "ssn", "ip", "secret")


def _kinds(given: tuple[str, ...]) -> tuple[str, ...]:
    names = set(" ".join(given).lower().split())
    if not names <= {*REDACT_KINDS, "all"}:
        raise ValueError("it names a kind that is not known")
    return tuple(kind for kind in REDACT_KINDS if names & {kind, "all"})


class Redacting(Group):
    """Privacy"""

    redact: Annotated[Items, AfterValidator(_kinds)] = setting(
        (),
        "What to mask before anything is stored or sent on: any of `email`, `phone`, `card`, `iban`, `ssn`, "
        "`ip` and `secret`, or `all`.",
    )
    redact_file: Path | None = setting(None, "A YAML file of your own `patterns` and `drop_attributes`.")
    redact_phone_regions: Items = setting(
        ("US", "GB", "DE", "FR", "JP"), "Countries whose phone numbers are known without a `+` or a label."
    )
    redact_key: SecretStr | None = setting(
        None, "The secret from which placeholders are made. Unset, one is made and stored.", min_length=16
    )
    content_retention_days: float | None = setting(
        None,
        "How long picks' messages, judges' reasons and reviewers' notes are kept, if less long than scores.",
        gt=0,
        le=36_500,
    )

    @property
    def redacting(self) -> bool:
        return bool(self.redact or self.redact_file)
