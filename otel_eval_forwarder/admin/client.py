"""How a command reaches the running sidecar."""

import json
import urllib.error
import urllib.request
from collections.abc import Mapping
from http.client import HTTPException
from typing import Any

from otel_eval_forwarder.errors import ForwarderError
from otel_eval_forwarder.settings import PREFIX, Settings

_TIMEOUT_SECONDS = 600  # A flush chooses for every agent before it answers.


def post(settings: Settings, route: str, body: Mapping[str, object] | None = None) -> dict[str, Any]:
    address = settings.admin_address.dialable
    request = urllib.request.Request(f"http://{address}{route}", json.dumps(body or {}).encode())
    if settings.admin_token:
        token = settings.admin_token.get_secret_value().encode(errors="surrogateescape")
        # The header goes out as Latin-1, and the sidecar compares UTF-8.
        request.add_header("Authorization", f"Bearer {token.decode('latin-1')}")
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        try:
            with direct.open(request, timeout=_TIMEOUT_SECONDS) as reply:
                return dict(json.load(reply))
        except urllib.error.HTTPError as refusal:
            raise ForwarderError(f"The sidecar at {address} refused: {json.load(refusal)['error']}") from None
    except (OSError, HTTPException, ValueError, KeyError, TypeError):
        raise ForwarderError(
            f"No sidecar answers at {address}. Start `otel-eval-forwarder serve`, or set "
            f"{PREFIX}ADMIN_ADDRESS to its admin port."
        ) from None
