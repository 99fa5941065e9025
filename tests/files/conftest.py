from collections import defaultdict
from dataclasses import dataclass

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from otel_eval_forwarder.files.loader import read_files
from otel_eval_forwarder.turns.reader import read_turns
from otel_eval_forwarder.turns.summary import Rules


@dataclass
class Read:
    bundles: dict
    warnings: list

    @property
    def summaries(self):
        return [
            turn.summary
            for id_, bundle in self.bundles.items()
            for turn in read_turns(id_, bundle, Rules(delivering=True))
        ]

    @property
    def texts(self):
        return [summary.user_text for summary in self.summaries]

    @property
    def spans(self):
        export = ExportTraceServiceRequest.FromString(b"".join(self.bundles.values()))
        return [
            span for group in export.resource_spans for scope in group.scope_spans for span in scope.spans
        ]


@pytest.fixture
def read(tmp_path):
    """Reads files with these contents."""

    def read(*contents):
        paths = [tmp_path / f"{number}.dat" for number in range(len(contents))]
        for path, content in zip(paths, contents, strict=True):
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
        found = Read(defaultdict(bytes), [])

        def add(fragments, rejections):
            for fragment in fragments:
                found.bundles[fragment.trace_id] += fragment.bundle

        read_files(paths, add, found.warnings.append)
        return found

    return read
