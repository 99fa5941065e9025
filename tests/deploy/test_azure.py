import json
import re

import pytest

from tests.deploy.files import most_state_bytes, settings_in_image

TRACE_READER = {"logAnalyticsReader", "privilegedMonitoringDataReader"}


@pytest.fixture(scope="module")
def template(tool):
    done = tool("bicep", "build", "--no-restore", "--stdout", "azure/main.bicep")
    assert done.stderr == ""  # A property that Azure does not know is only a warning.
    return json.loads(done.stdout)


def modules(template):
    """Each module's deployment, by the end of its name."""
    deployments = (r for r in template["resources"] if r["type"] == "Microsoft.Resources/deployments")
    return {re.search(r"\{0\}-([\w-]+)", r["name"])[1]: r["properties"] for r in deployments}


def resource(module, kind):
    resources = module["template"]["resources"]
    listed = resources.values() if isinstance(resources, dict) else resources
    (found,) = (r for r in listed if r["type"].endswith(kind))
    return found


def test_the_gateway_is_always_on_with_its_state_on_a_local_disk(template):
    app = resource(modules(template)["gateway"], "/containerApps")["properties"]
    (container,) = app["template"]["containers"]
    settings = settings_in_image(template["variables"]["defaults"])

    assert app["template"]["scale"] == {"minReplicas": 1, "maxReplicas": 1}
    assert [volume["storageType"] for volume in app["template"]["volumes"]] == ["EmptyDir"]
    assert [mount["mountPath"] for mount in container["volumeMounts"]] == [str(settings.state_dir)]
    assert 1.5 * most_state_bytes(settings) < container["resources"]["cpu"] * 4 * 2**30
    assert {probe["httpGet"]["port"] for probe in container["probes"]} == {settings.admin_address.port}
    assert app["configuration"]["ingress"]["targetPort"] == settings.http_address.port


def test_only_otlp_over_https_can_be_public_and_it_needs_a_token(template):
    gateway = modules(template)["gateway"]
    configuration = resource(gateway, "/containerApps")["properties"]["configuration"]
    secrets = {v["name"]: v["secretRef"] for v in gateway["template"]["variables"]["secretVariables"]}

    assert not configuration["ingress"]["allowInsecure"]
    assert not any(port["external"] for port in configuration["ingress"]["additionalPortMappings"])
    assert {"EVAL_FORWARDER_OTLP_TOKEN", "EVAL_FORWARDER_ADMIN_TOKEN"} <= secrets.keys()
    assert set(secrets.values()) == {secret["name"] for secret in configuration["secrets"]}


@pytest.mark.parametrize(
    ("name", "principal", "scope", "roles"),
    [
        ("registry", "userAssignedIdentities", "registries", {"acrPull"}),
        ("foundry", "userAssignedIdentities", "accounts", {"foundryUser"}),
        ("insights", "userAssignedIdentities", "components", {*TRACE_READER, "monitoringMetricsPublisher"}),
        ("workspace", "userAssignedIdentities", "workspaces", TRACE_READER),
        ("project-insights", "projectPrincipalId", "components", {*TRACE_READER, "reader"}),
        ("project-workspace", "projectPrincipalId", "workspaces", TRACE_READER),
    ],
)
def test_each_identity_gets_its_roles(template, name, principal, scope, roles):
    module = modules(template)[name]
    given = json.dumps(module["parameters"])
    given = given.replace("variables('traceReader')", str(template["variables"]["traceReader"]))

    assert set(re.findall(r"variables\('roles'\)\.(\w+)", given)) == roles
    assert principal in module["parameters"]["principalId"]["value"]
    assert f"/{scope}" in resource(module, "/roleAssignments")["scope"]
