"""How a command reaches the running sidecar."""

import json
from collections.abc import Mapping
from contextlib import closing
from typing import Any

from otel_eval_forwarder.errors import ForwarderError
from otel_eval_forwarder.http_client import HttpClient, NoReplyError
from otel_eval_forwarder.settings import PREFIX, Settings

_TIMEOUT_SECONDS = 600  # A flush chooses for every agent before it answers.


def post(settings: Settings, route: str, body: Mapping[str, object] | None = None) -> dict[str, Any]:
    address = settings.admin_address.dialable
    token = settings.admin_token
    headers = {"Authorization": f"Bearer {token.get_secret_value()}"} if token else {}
    try:
        with closing(HttpClient(f"http://{address}", proxies=False)) as client:
            reply = client.request(route, json.dumps(body or {}).encode(), headers, seconds=_TIMEOUT_SECONDS)
        answer = dict(json.loads(reply.body))
        if not reply.ok:
            raise ForwarderError(f"The sidecar at {address} refused: {answer['error']}")
        return answer
    except (NoReplyError, ValueError, KeyError, TypeError):
        raise ForwarderError(
            f"No sidecar answers at {address}. Start `otel-eval-forwarder serve`, or set "
            f"{PREFIX}ADMIN_ADDRESS to its admin port."
        ) from None
