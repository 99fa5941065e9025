"""Loads the PEM files that the settings name, and says which setting is at fault."""

import ssl
from pathlib import Path

from otel_eval_forwarder.errors import UsageError
from otel_eval_forwarder.settings import PREFIX


def load_identity(context: ssl.SSLContext, stem: str, certificate: Path, key: Path | None) -> None:
    """The settings `STEM_CERT_FILE` and `STEM_KEY_FILE`."""
    try:
        context.load_cert_chain(certificate, key, password="")
    except OSError:
        raise UsageError(
            f"{PREFIX}{stem}_CERT_FILE and {PREFIX}{stem}_KEY_FILE must be a readable PEM certificate and "
            "its key, with no passphrase."
        ) from None


def load_authorities(context: ssl.SSLContext, stem: str, authorities: Path) -> None:
    """The setting `STEM_CA_FILE`."""
    try:
        context.load_verify_locations(authorities)
    except OSError:
        raise UsageError(f"{PREFIX}{stem}_CA_FILE must hold readable PEM certificates.") from None
