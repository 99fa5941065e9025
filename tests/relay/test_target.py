"""These check settings only: nothing is sent anywhere."""

import pytest

from otel_eval_forwarder.errors import UsageError
from otel_eval_forwarder.relay.targets import check_settings
from otel_eval_forwarder.settings import Settings

SPELLINGS = [
    "127.0.0.1",
    "LocalHost",
    "localhost.",
    "app.localhost",
    "127.1",
    "2130706433",
    "0x7f.1",
    "0.0.0.0",
]


@pytest.mark.parametrize("host", [*SPELLINGS, "[::ffff:127.0.0.1]"])
@pytest.mark.parametrize("listener", ["127.0.0.1", "0.0.0.0", "localhost"])
def test_the_sidecar_itself_is_refused_however_it_is_spelt(host, listener):
    with pytest.raises(UsageError, match="the sidecar itself"):
        check_settings(
            Settings(relay_endpoint=f"http://{host}:4318/v1/traces", http_address=f"{listener}:4318")
        )


@pytest.mark.parametrize(
    "given",
    [
        {"relay_endpoint": "http://localhost:4317", "relay_protocol": "grpc"},
        {"relay_endpoint": "http://localhost:4319"},
        {"relay_endpoint": "http://localhost", "http_address": "127.0.0.1:80"},
        {"relay_endpoint": "http://127.0.0.2:4318", "http_address": "0.0.0.0:4318"},
    ],
)
def test_each_of_its_ports_and_addresses_counts(given):
    with pytest.raises(UsageError, match="the sidecar itself"):
        check_settings(Settings(**given))


@pytest.mark.parametrize("endpoint", [None, "http://127.0.0.1:14318", "http://127.0.0.2:4318"])
def test_a_neighbour_is_allowed(endpoint):
    assert check_settings(Settings(relay_endpoint=endpoint)) is None


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"relay_endpoint": "localhost:14317"}, "http:// or https://"),
        ({"relay_endpoint": "http://localhost:99999"}, "http:// or https://"),
        ({"relay_endpoint": "http://user:hunter2@localhost"}, "RELAY_HEADERS"),
        ({"relay_endpoint": "http://localhost/otlp", "relay_protocol": "grpc"}, "has a path"),
        ({"relay_headers": "Authorization: Bearer hunter2"}, "NAME=VALUE"),
        ({"relay_headers": "key=hunter2%0D%0Aother:1"}, "NAME=VALUE"),
        ({"relay_endpoint": "http://localhost", "relay_ca_file": __file__}, "must start with https://"),
        ({"relay_ca_file": __file__}, "PEM certificates"),
        ({"relay_cert_file": __file__}, "needs both"),
        ({"relay_cert_file": __file__, "relay_key_file": __file__}, "PEM certificate and its key"),
    ],
)
def test_a_wrong_setting_is_named_and_no_secret_is_shown(given, cause):
    with pytest.raises(UsageError, match=cause) as error:
        check_settings(Settings(**{"relay_endpoint": "https://localhost"} | given))
    assert "hunter2" not in str(error.value)
