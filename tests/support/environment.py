"""The variables that keep Azure's libraries, and every Python child process, on loopback."""

import socket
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


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
