import pytest

from otel_eval_forwarder.errors import UsageError
from otel_eval_forwarder.settings import load_settings


def load(**named):
    return load_settings({f"EVAL_FORWARDER_{name}": value for name, value in named.items()})


def test_the_defaults_are_those_of_the_public_interface():
    defaults = load()
    assert [str(defaults.grpc_address), str(defaults.admin_address)] == ["127.0.0.1:4317", "127.0.0.1:4319"]
    assert (defaults.window_seconds, defaults.budget, defaults.daily_limit) == (3600, 25, 1000)
    assert (defaults.baseline_share, defaults.deliver, defaults.sending) == (0.2, "off", False)


@pytest.mark.parametrize(
    ("name", "typed", "clean"),
    [
        ("BUDGET", " 10\r", "10"),
        ("BUDGET", '"10"', "10"),
        ("BUDGET", "", "25"),
        ("DRY_RUN", "Yes", "true"),
        ("DELIVER", "Chosen", "chosen"),
        ("BASELINE_SHARE", "30%", "0.3"),
        ("EVALUATORS", " coherence, fluency,", "coherence,fluency"),
        ("EVALUATORS", '["coherence", "fluency"]', "coherence,fluency"),
        ("HTTP_ADDRESS", "http://localhost:4000/", "localhost:4000"),
        ("HTTP_ADDRESS", ":4000", "0.0.0.0:4000"),
        ("MAX_REQUEST_BYTES", "1 MiB", "1048576"),
    ],
)
def test_a_value_as_people_type_it(name, typed, clean):
    assert load(**{name: typed}) == load(**{name: clean})


@pytest.mark.parametrize(
    ("name", "value", "accepts"),
    [
        ("BUDGET", "-1", "greater than or equal to 0"),
        ("BUDGET", "2.5", "integer"),
        ("DAILY_LIMIT", "1,000", "integer"),
        ("BASELINE_SHARE", "20", "less than or equal to 1"),
        ("SETTLE_SECONDS", "nan", "finite"),
        ("WINDOW_SECONDS", "1h", "integer"),
        ("DRY_RUN", "ture", "true or false"),
        ("DELIVER", "on", "'off', 'chosen' or 'all'"),
        ("GRPC_ADDRESS", "4317", "HOST:PORT"),
        ("AGENT_BUDGETS", "support", "NAME=VALUE"),
        ("TLS_CERT_FILE", "absent.pem", "file"),
    ],
)
def test_a_wrong_value_names_the_variable_and_what_it_accepts(name, value, accepts):
    with pytest.raises(UsageError, match=f"EVAL_FORWARDER_{name}") as raised:
        load(**{name: value})
    assert accepts in str(raised.value)


def test_a_misspelt_name_gets_the_nearest(caplog):
    assert load(BUGDET="5").budget == 25
    assert "Did you mean EVAL_FORWARDER_BUDGET?" in caplog.text


def test_azure_s_names_keep_both_spellings_and_plain_http_stays_on_loopback():
    assert load_settings({"AZURE_AI_PROJECT_ENDPOINT": "http://127.0.0.1:9/p/"}).foundry_endpoint.endswith(
        "/p"
    )
    with pytest.raises(UsageError, match=r"FOUNDRY_PROJECT_ENDPOINT.*loopback"):
        load_settings({"FOUNDRY_PROJECT_ENDPOINT": "http://foundry.example/p"})


def test_a_secret_comes_from_a_file_and_is_never_shown(tmp_path):
    (tmp_path / "url").write_text("\ufeffmysql://user:hunter2@db/x\n")
    with pytest.raises(UsageError, match="DATABASE_URL") as raised:
        load(DATABASE_URL_FILE=str(tmp_path / "url"))
    settings = load(OTLP_TOKEN_FILE=str(tmp_path / "url"))
    assert settings.otlp_token.get_secret_value() == "mysql://user:hunter2@db/x"
    assert "hunter2" not in f"{raised.value} {settings!r}"


def test_an_agent_s_own_budget_covers_its_versions():
    settings = load(AGENT_BUDGETS="support=5, support:2=7")
    assert [settings.budget_for(a) for a in ("support:1", "support:2 [env=eu]", "sales")] == [5, 7, 25]
