"""The recorded traces of libraries that have conventions of their own, or no agent span."""

import json

from otel_eval_forwarder.otlp.bundles import Rejections
from otel_eval_forwarder.otlp.json_encoding import to_protobuf
from tests.turns import captures

FOLDER = captures.FOLDER.with_name("instrumentations")


class Recording(captures.Capture):
    def export(self, signal):
        path = next((FOLDER / self.framework).glob(f"{self.scenario}.{signal}.*"), None)
        data = path.read_bytes() if path else b""
        return to_protobuf(signal, data, Rejections()) if path and path.suffix == ".json" else data

    @property
    def summary(self):
        return self.read(delivering=True, model_calls_as_turns=True).summary


RECORDINGS = {
    str(recording): recording
    for path in sorted(FOLDER.glob("*/expected.json"))
    for scenario, expected in json.loads(path.read_text(encoding="utf-8"))["scenarios"].items()
    for recording in [Recording(path.parent.name, scenario, expected)]
}
