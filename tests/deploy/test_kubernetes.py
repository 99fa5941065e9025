import shutil

import pytest
import yaml
from pydantic import ByteSize, TypeAdapter

from tests.deploy.files import DEPLOY, instructions, most_state_bytes, settings_in_image

SECRET = {"EVAL_FORWARDER_DATABASE_URL": "postgresql://user:password@host/database"}


def render(tool, folder):
    done = tool("kubectl", "kustomize", folder)
    assert done.stderr == ""
    return list(yaml.safe_load_all(done.stdout))


def named(objects, kind, name):
    (found,) = (o for o in objects if o["kind"] == kind and o["metadata"]["name"] == name)
    return found


def quantity(text):
    return TypeAdapter(ByteSize).validate_python(text + "B")


class Forwarder:
    """The forwarder's container in a rendered overlay, and the settings that it would start with."""

    def __init__(self, objects, kind, name):
        self.objects, self.spec = objects, named(objects, kind, name)["spec"]
        self.labels, self.pod = self.spec["template"]["metadata"]["labels"], self.spec["template"]["spec"]
        containers = self.pod.get("initContainers", []) + self.pod["containers"]
        (self.container,) = (c for c in containers if c["name"] == "otel-eval-forwarder")
        shared = named(objects, "ConfigMap", self.container["envFrom"][0]["configMapRef"]["name"])["data"]
        own = {
            variable["name"]: variable.get("value") or SECRET[variable["valueFrom"]["secretKeyRef"]["key"]]
            for variable in self.container["env"]
        }
        self.settings = settings_in_image(shared | own)


@pytest.fixture(scope="module")
def sidecar(tool):
    return Forwarder(render(tool, "kubernetes/sidecar-example"), "Deployment", "sample-agent")


@pytest.fixture(scope="module")
def gateway(tool):
    return Forwarder(render(tool, "kubernetes/gateway"), "StatefulSet", "otel-eval-forwarder")


@pytest.fixture(params=["sidecar", "gateway"])
def forwarder(request):
    return request.getfixturevalue(request.param)


def test_replicas_share_a_budget_and_spend_nothing_until_told(forwarder):
    assert forwarder.settings.database_url
    assert not forwarder.settings.sending


def test_the_kubelet_can_reach_the_probes(forwarder):
    probes = [value["httpGet"] for key, value in forwarder.container.items() if key.endswith("Probe")]
    assert forwarder.settings.admin_address.host == "0.0.0.0"
    assert {probe["port"] for probe in probes} == {forwarder.settings.admin_address.port}
    assert {probe["path"] for probe in probes} <= {"/healthz", "/readyz"}


def test_it_runs_as_the_images_user_and_writes_only_to_its_volume(forwarder):
    security = forwarder.pod["securityContext"] | forwarder.container["securityContext"]
    assert [f"{security['runAsUser']}:{security['runAsGroup']}"] == instructions("USER")
    assert security["readOnlyRootFilesystem"]
    assert [m["mountPath"] for m in forwarder.container["volumeMounts"]] == [
        str(forwarder.settings.state_dir)
    ]


def test_it_has_an_identity_and_time_to_stop(forwarder):
    account = named(forwarder.objects, "ServiceAccount", forwarder.pod["serviceAccountName"])
    assert "azure.workload.identity/client-id" in account["metadata"]["annotations"]
    assert forwarder.labels["azure.workload.identity/use"] == "true"
    assert forwarder.pod["terminationGracePeriodSeconds"] >= 30


def test_the_limits_leave_room_on_the_volumes(sidecar, gateway):
    (scratch,) = (volume["emptyDir"] for volume in sidecar.pod["volumes"] if "emptyDir" in volume)
    (claim,) = gateway.spec["volumeClaimTemplates"]
    assert 1.5 * most_state_bytes(sidecar.settings) < quantity(scratch["sizeLimit"])
    assert 1.5 * most_state_bytes(gateway.settings) < quantity(
        claim["spec"]["resources"]["requests"]["storage"]
    )


def test_the_sidecar_is_native_and_hears_only_its_own_pod(sidecar):
    assert sidecar.container in sidecar.pod["initContainers"]
    assert sidecar.container["restartPolicy"] == "Always"
    assert sidecar.settings.grpc_address.host == sidecar.settings.http_address.host == "127.0.0.1"
    endpoint = {"name": "OTEL_EXPORTER_OTLP_ENDPOINT", "value": f"http://{sidecar.settings.grpc_address}"}
    assert endpoint in sidecar.pod["containers"][0]["env"]


def test_the_component_adds_to_labelled_deployments_only_and_keeps_what_they_had(tool, tmp_path):
    shutil.copytree(DEPLOY / "kubernetes", tmp_path / "kubernetes")
    pod = {
        "serviceAccountName": "mine",
        "initContainers": [{"name": "migrate"}],
        "containers": [{"name": "a"}],
    }
    for name, labels in (("agent", {"otel-eval-forwarder/sidecar": "true"}), ("web", {})):
        deployment = {"apiVersion": "apps/v1", "kind": "Deployment", "spec": {"template": {"spec": pod}}}
        (tmp_path / name).write_text(yaml.dump(deployment | {"metadata": {"name": name, "labels": labels}}))
    overlay = {"resources": ["agent", "web"], "components": ["kubernetes/sidecar"]}
    (tmp_path / "kustomization.yaml").write_text(yaml.dump(overlay))

    objects = render(tool, tmp_path)

    assert named(objects, "Deployment", "web")["spec"]["template"]["spec"] == pod
    patched = Forwarder(objects, "Deployment", "agent").pod
    assert patched["serviceAccountName"] == "mine"
    assert {container["name"] for container in patched["initContainers"]} == {
        "migrate",
        "otel-eval-forwarder",
    }


def test_the_collectors_find_every_replica_of_the_gateway(gateway):
    pod = named(gateway.objects, "Deployment", "otel-eval-gateway")["spec"]["template"]["spec"]
    (collector,) = pod["containers"]
    files = named(gateway.objects, "ConfigMap", pod["volumes"][0]["configMap"]["name"])["data"]
    config = yaml.safe_load(files[collector["args"][0].rpartition("/")[2]])
    dns = config["exporters"]["load_balancing"]["resolver"]["dns"]
    host = {f"${{env:{v['name']}}}": v.get("value") for v in collector["env"]}[dns["hostname"]]

    service = named(gateway.objects, "Service", host.partition(".")[0])["spec"]
    assert service["clusterIP"] == "None"
    assert service["selector"].items() <= gateway.labels.items()
    assert str(gateway.settings.grpc_address) == f"0.0.0.0:{dns['port']}"
