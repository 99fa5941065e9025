import json
import shutil
from urllib.parse import urlsplit

import pytest

from tests.deploy.files import DEPLOY, settings_in_image


@pytest.fixture
def services(tool, tmp_path):
    """Resolves a copy, so that a developer's own local.env plays no part."""
    folder = tmp_path / "deploy/compose"
    shutil.copytree(DEPLOY / "compose", folder, ignore=shutil.ignore_patterns("local.env"))

    def resolve(local_env=None):
        if local_env:
            (folder / "local.env").write_text(local_env)
        done = tool("docker-compose", "--file", folder / "compose.yaml", "config", "--format=json")
        assert done.stderr == ""
        return json.loads(done.stdout)["services"]

    return resolve


def test_the_services_find_one_another(services, tmp_path):
    found = services()
    agent, forwarder, postgres = found["agent"], found["forwarder"], found["postgres"]
    settings = settings_in_image(forwarder["environment"])
    database = urlsplit(settings.database_url.get_secret_value())

    assert forwarder["build"] == {"context": str(tmp_path), "dockerfile": "deploy/Dockerfile"}
    assert (
        agent["environment"]["OTEL_EXPORTER_OTLP_ENDPOINT"]
        == f"http://forwarder:{settings.grpc_address.port}"
    )
    assert (database.hostname, database.username) == ("postgres", postgres["environment"]["POSTGRES_USER"])
    assert forwarder["environment"]["PGPASSWORD"] == postgres["environment"]["POSTGRES_PASSWORD"]
    assert [volume["target"] for volume in forwarder["volumes"]] == [str(settings.state_dir)]
    assert {port["host_ip"] for service in found.values() for port in service.get("ports", [])} == {
        "127.0.0.1"
    }


@pytest.mark.parametrize(("more", "sending"), [("", False), ("EVAL_FORWARDER_DRY_RUN=false\n", True)])
def test_an_endpoint_alone_does_not_start_billing_for_the_sample_agent(services, more, sending):
    local = "FOUNDRY_PROJECT_ENDPOINT=https://account.services.ai.azure.com/api/projects/project\n" + more
    assert settings_in_image(services(local)["forwarder"]["environment"]).sending is sending
