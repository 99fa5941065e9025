"""The settings that name another OTLP back end, read as people type them."""

import re
from urllib.parse import SplitResult, unquote, urlsplit

from pydantic import SecretStr

from otel_eval_forwarder.errors import UsageError
from otel_eval_forwarder.otlp.signals import Signal
from otel_eval_forwarder.settings import PREFIX

_HEADER = re.compile(r"\s*([\w.-]+)\s*=\s*([ -~]*?)\s*", re.ASCII)
_SIGNAL_PATH = re.compile(f"({'|'.join(signal.http_path for signal in Signal)})?/*$")


def base_url(stem: str, endpoint: str) -> SplitResult:
    """The setting `STEM_ENDPOINT`, less a signal's own path."""
    try:
        url = urlsplit(endpoint)
        usable = url.scheme in ("http", "https") and url.port != 0 and "@" not in url.netloc
        usable = usable and bool((url.hostname or "").encode("idna"))
    except ValueError:
        usable = False
    if not usable or not re.fullmatch(r"[!-~]+", endpoint):
        raise UsageError(
            f"{PREFIX}{stem}_ENDPOINT takes an http:// or https:// base URL, such as http://collector:4318. "
            f"Credentials go in {PREFIX}{stem}_HEADERS."
        )
    return url._replace(path=_SIGNAL_PATH.sub("", url.path), fragment="")


def headers(stem: str, secret: SecretStr | None) -> dict[str, str]:
    """The setting `STEM_HEADERS`, whose values may be percent-encoded."""
    text = secret.get_secret_value() if secret else ""
    pairs = [_HEADER.fullmatch(unquote(item)) for item in re.split(r"[,\n]", text) if item.strip()]
    if not all(pairs):
        raise UsageError(f"{PREFIX}{stem}_HEADERS takes ASCII NAME=VALUE pairs with commas between them.")
    return {pair[1].lower(): pair[2] for pair in pairs if pair}
