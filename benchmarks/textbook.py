"""The job done the obvious way, in memory and with no durability: the reference for speed and for topics.

As a receiver: python -m benchmarks.textbook ADDRESS WINDOW_SECONDS BUDGET
"""

import json
import re
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
from datasketch import MinHash
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc


def words(text: str) -> list[bytes]:
    return [word.encode() for word in re.findall(r"\w+", text.lower())]


def farthest_first(signatures: np.ndarray, budget: int) -> list[int]:
    agreement, picks = np.zeros(len(signatures)), []
    for _ in range(min(budget, len(signatures))):
        picks.append(int(agreement.argmin()))
        agreement = np.maximum(agreement, (signatures == signatures[picks[-1]]).sum(axis=1))
    return picks


class Receiver(trace_service_pb2_grpc.TraceServiceServicer):
    def __init__(self) -> None:
        self.pool: dict[str, np.ndarray] = {}

    def Export(self, request, context):  # noqa: N802 (gRPC's spelling)
        for span in (
            s for group in request.resource_spans for scope in group.scope_spans for s in scope.spans
        ):
            attributes = {attribute.key: attribute.value.string_value for attribute in span.attributes}
            if attributes.get("gen_ai.operation.name") == "invoke_agent":
                self.add(attributes)
        return trace_service_pb2.ExportTraceServiceResponse()

    def add(self, attributes: dict[str, str]) -> None:
        _, given = (json.loads(attributes[f"gen_ai.{side}.messages"]) for side in ("output", "input"))
        text = " ".join(part["content"] for one in given if one["role"] == "user" for part in one["parts"])
        if text not in self.pool:
            signature = MinHash(num_perm=128)
            signature.update_batch(words(text))
            self.pool[text] = signature.hashvalues


def serve(address: str, window_seconds: float, budget: int) -> None:
    receiver, server = Receiver(), grpc.server(ThreadPoolExecutor(1))  # A second only contends for the lock.
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(receiver, server)
    server.add_insecure_port(address)
    server.start()
    while True:
        time.sleep(window_seconds)
        pool, receiver.pool = receiver.pool, {}
        if pool:
            farthest_first(np.array(list(pool.values())), budget)


if __name__ == "__main__":
    serve(sys.argv[1], float(sys.argv[2]), int(sys.argv[3]))
