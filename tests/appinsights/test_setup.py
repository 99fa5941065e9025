import pytest

from otel_eval_forwarder.appinsights.connection import check_settings, connection, resource_id, setup_warnings
from otel_eval_forwarder.appinsights.ingestion import Deliverer
from otel_eval_forwarder.errors import UsageError
from otel_eval_forwarder.settings import Settings, load_settings
from tests.appinsights.spans import trace

KEY = "InstrumentationKey=00000000-0000-4000-8000-00000000c0de"
RESOURCE = "/subscriptions/1f/resourceGroups/my.group/providers/microsoft.insights/components/app"


@pytest.mark.parametrize("typed", ["{};", '"{}"', "{}\r", " {} ; ApplicationId=x ;", "upper"])
def test_a_connection_string_works_as_people_save_it(insights, monkeypatch, typed):
    clean = insights.connection_string
    text = clean.replace(KEY, KEY.upper()) if typed == "upper" else typed.format(clean)
    monkeypatch.setenv("APPLICATIONINSIGHTS_CONNECTION_STRING", text)
    Deliverer(load_settings(), None).deliver(trace(1))
    assert len(insights.rows()) == 2


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (None, "needs APPLICATIONINSIGHTS_CONNECTION_STRING"),
        ("InstrumentationKey=c0de", "lacks InstrumentationKey"),
        (KEY, "unless it is quoted"),
        (f"{KEY};IngestionEndpoint=http://ingest.example", "loopback only"),
    ],
)
def test_a_wrong_connection_string_is_named_but_not_shown(text, cause):
    with pytest.raises(UsageError, match=cause) as error:
        check_settings(Settings(deliver="chosen", appinsights_connection_string=text))
    assert "c0de" not in str(error.value)


def test_a_sovereign_cloud_gets_its_endpoint_and_audience():
    text = f"{KEY};EndpointSuffix=ai.example;Location=east;AADAudience=https://monitor.example/"
    found = connection(Settings(appinsights_connection_string=text))
    assert found.text == f"{KEY};IngestionEndpoint=https://east.dc.ai.example"
    assert found.scope == "https://monitor.example//.default"


@pytest.mark.parametrize(
    "typed",
    [RESOURCE, RESOURCE[1:], f"{RESOURCE}/", f"https://portal.example/#@tenant/resource{RESOURCE}/overview"],
)
def test_a_resource_id_works_as_people_paste_it(typed):
    assert resource_id(Settings(appinsights_resource_id=typed)) == RESOURCE


def test_another_kind_of_id_is_refused():
    with pytest.raises(UsageError, match="Properties page"):
        check_settings(Settings(appinsights_resource_id="00000000-0000-4000-8000-00000000c0de"))


def test_only_repairs_does_not_go_with_all(azure):
    with pytest.raises(UsageError, match="DELIVER=chosen"):
        check_settings(Settings(deliver="all", deliver_only_repairs=True, **azure))


def test_it_warns_only_with_neither_delivery_nor_confirmation():
    assert "Neither delivery nor confirmation" in setup_warnings(Settings())[0]
    assert not setup_warnings(Settings(deliver="chosen"))
    assert not setup_warnings(Settings(appinsights_resource_id=RESOURCE))
