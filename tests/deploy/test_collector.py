import pytest
import yaml

from tests.deploy.files import DEPLOY


def load(name):
    return yaml.safe_load((DEPLOY / "collector" / name).read_text())


@pytest.mark.parametrize("name", ["fan-out.yaml", "load-balancing.yaml"])
def test_the_pipelines_use_exactly_the_components_that_are_defined(name):
    config = load(name)
    for kind in ("receivers", "processors", "exporters"):
        used = {part for pipeline in config["service"]["pipelines"].values() for part in pipeline[kind]}
        assert used == config[kind].keys()


@pytest.mark.parametrize("signal", ["traces", "logs"])
def test_spans_and_log_records_take_the_same_way(signal):
    fan_out, balancing = load("fan-out.yaml"), load("load-balancing.yaml")
    assert "otlp_grpc/forwarder" in fan_out["service"]["pipelines"][signal]["exporters"]
    (exporter,) = balancing["service"]["pipelines"][signal]["exporters"]
    assert balancing["exporters"][exporter]["routing_key"] == "traceID"
