"""The recorded traces, taken through the receiver's own splitting."""

import json
from dataclasses import dataclass
from pathlib import Path

from otel_eval_forwarder.otlp.bundles import Rejections, split
from otel_eval_forwarder.otlp.json_encoding import to_protobuf
from otel_eval_forwarder.otlp.signals import Signal
from otel_eval_forwarder.turns.reader import read_turns
from otel_eval_forwarder.turns.repair import judged_copy
from otel_eval_forwarder.turns.stored import reopen
from otel_eval_forwarder.turns.summary import Rules
from otel_eval_forwarder.turns.trace import load

FOLDER = Path(__file__).parents[1] / "fixtures" / "captures"


@dataclass(frozen=True)
class Capture:
    framework: str
    scenario: str
    expected: dict

    def __str__(self):
        return f"{self.framework}/{self.scenario}"

    def export(self, signal):
        """Binary OTLP. It is empty if the framework sent none of this signal."""
        data = b""
        for path in (FOLDER / self.framework).glob(f"{self.scenario}.{signal}.*"):
            data = path.read_bytes()
            data = to_protobuf(signal, data, Rejections()) if path.suffix == ".json" else data
        return data

    def bundle(self, signal):
        fragments = split(signal, self.export(signal), Rejections())
        return b"".join(f.bundle for f in fragments if f.trace_id == self.trace_id)

    @property
    def trace_id(self):
        return bytes.fromhex(self.expected["trace_id"])

    @property
    def whole(self):
        return self.bundle(Signal.TRACES) + self.bundle(Signal.LOGS)

    @property
    def trace(self):
        return load(self.trace_id, self.whole)

    def read(self, **rules):
        (only,) = read_turns(self.trace_id, self.whole, Rules(**rules))
        return only

    @property
    def turn(self):
        return reopen(self.trace_id, self.whole, model_calls=True).turn()

    @property
    def copy(self):
        return judged_copy(self.trace_id, self.whole, Rules())

    @property
    def has_content(self):
        silent = self.framework == "autogen" or str(self) == "openai-agents-v2/llm_error"
        return not silent and self.scenario != "no_content"

    @property
    def is_valid(self):
        return self.has_content and self.scenario != "truncated" and bool(self.expected["final_answer"])


CAPTURES = {
    str(capture): capture
    for path in sorted(FOLDER.glob("*/expected.json"))
    for scenario, expected in json.loads(path.read_text(encoding="utf-8"))["scenarios"].items()
    for capture in [Capture(path.parent.name, scenario, expected)]
}
VALID = [capture for capture in CAPTURES.values() if capture.is_valid]
