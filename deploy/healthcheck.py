"""The image's health check: exits with 0 if the sidecar in this container answers `/healthz`."""

import sys
from http.client import HTTPConnection, HTTPException

from otel_eval_forwarder.settings import load_settings

address = load_settings().admin_address.dialable
connection = HTTPConnection(address.host, address.port, timeout=5)  # Unlike urllib, it ignores HTTP_PROXY.
try:
    connection.request("GET", "/healthz")
    reply = connection.getresponse()
except (OSError, HTTPException) as error:
    sys.exit(f"No answer from {address}: {error}")
if reply.status != 200:
    sys.exit(f"{address} answered {reply.status} {reply.reason}.")
