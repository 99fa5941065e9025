"""The variables that keep Azure's libraries, and every Python child process, on loopback."""

import random
import socket
from contextlib import suppress
from pathlib import Path

OFFLINE = {
    # A credential that fails without a request. A stand-in's own variables replace it.
    "AZURE_TOKEN_CREDENTIALS": "EnvironmentCredential",
    "APPLICATIONINSIGHTS_STATSBEAT_DISABLED_ALL": "true",
    "APPLICATIONINSIGHTS_CONTROLPLANE_DISABLED": "true",
    "APPLICATIONINSIGHTS_SDKSTATS_DISABLED": "true",
    "APPLICATIONINSIGHTS_OPENTELEMETRY_RESOURCE_METRIC_DISABLED": "true",
    "PYTHONPATH": str(Path(__file__).with_name("loopback_only")),
}

# Below the range that the system hands out, so no client takes a port while its server restarts.
_PORTS = random.SystemRandom().sample(range(10_000, 32_000), 5_000)


def free_port():
    while True:
        with suppress(OSError), socket.create_server(("127.0.0.1", _PORTS.pop())) as probe:
            return probe.getsockname()[1]
