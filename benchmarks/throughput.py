"""Agent traces for each CPU-second over OTLP/gRPC, beside the textbook receiver in the same run.

Run it from the repository's root: python -m benchmarks.throughput --corpora DIR
It prints a Markdown table, and exits with 1 if a target is missed. docs/benchmarks.md describes the method.
"""

import argparse
import random
import sys
import tempfile
import time
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import grpc
import psutil
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.trace.v1.trace_pb2 import Span

from benchmarks import traffic
from otel_eval_forwarder.otlp.signals import Signal
from tests.support.sidecar import Sidecar, until
from tests.support.traffic import export

BATCH, WINDOW_SECONDS, BUDGET = 128, 10, 25
TARGET_RATIO, TARGET_MIB = 1, 300
IDLE_SECONDS = 10


@dataclass(frozen=True)
class Usage:
    cpu_seconds: float
    peak_mib: float


def exports(corpora: Path, count: int, seed: int = 0) -> Iterator[bytes]:
    """Each trace has four spans, about 5 KB and a text of its own."""
    rng = random.Random(seed)
    groups = [
        group for name in ("banking77", "clinc150") for group in traffic.load_corpus(corpora, name).values()
    ]
    texts = [text for group in groups for text in group]
    for start in range(0, count, BATCH):
        requests = [
            traffic.request(" ".join(rng.sample(texts, 2)), "", rng) for _ in range(min(BATCH, count - start))
        ]
        yield traffic.encode([(one, time.time()) for one in requests], children=True)


def web_span(trace_id: bytes, span_id: bytes, route: str) -> Span:
    now = time.time_ns()
    span = Span(trace_id=trace_id, span_id=span_id, name=f"POST {route}", kind=Span.SPAN_KIND_SERVER)
    span.start_time_unix_nano, span.end_time_unix_nano = now - 10**9, now
    texts = {"http.request.method": "POST", "http.route": route, "url.path": route, "url.scheme": "https"}
    for key, text in texts.items():
        span.attributes.add(key=key).value.string_value = text
    span.attributes.add(key="http.response.status_code").value.int_value = 200
    return span


def as_in_production(wholes: Iterable[bytes]) -> Iterator[bytes]:
    """An agent span comes two exports after its children, with a web server's root and four plain traces."""
    rng, later = random.Random(0), deque[list[Span]]([[], []])
    for whole in wholes:
        spans = ExportTraceServiceRequest.FromString(whole).resource_spans[0].scope_spans[0].spans
        children, ends = [span for span in spans if span.parent_span_id], []
        for agent in [span for span in spans if not span.parent_span_id]:
            agent.parent_span_id = rng.randbytes(8)
            ends += [agent, web_span(agent.trace_id, agent.parent_span_id, "/chat")]
            ends += [web_span(rng.randbytes(16), rng.randbytes(8), "/cart") for _ in range(4)]
        later.append(ends)
        yield export(later.popleft() + children)
    yield from map(export, later)


def measure(bodies: list[bytes], count: int, *, textbook: bool = False, **settings: object) -> Usage:
    """CPU is counted until a window has closed after the last export, so that deferred work counts."""
    with tempfile.TemporaryDirectory() as folder:
        server = Sidecar(folder, window_seconds=WINDOW_SECONDS, settle_seconds=1, budget=BUDGET, **settings)
        if textbook:
            arguments = server.grpc, str(WINDOW_SECONDS), str(BUDGET)
            server.command = [sys.executable, "-m", "benchmarks.textbook", *arguments]
        process = psutil.Process(server.launch().process.pid)
        try:
            with grpc.insecure_channel(server.grpc, [("grpc.enable_http_proxy", 0)]) as channel:
                grpc.channel_ready_future(channel).result(timeout=60)
                time.sleep(2)
                call, before = (
                    channel.unary_unary(f"/{Signal.TRACES.grpc_service}/Export"),
                    cpu_seconds(process),
                )
                with ThreadPoolExecutor(2) as senders:
                    list(senders.map(lambda body: until(lambda: accepted(call, body)), bodies))
            time.sleep(WINDOW_SECONDS + 3)
            if not textbook and (counted := server.metric("traces_total", agent="support:1")) != count:
                sys.exit(f"The sidecar counted {counted:.0f} turns of {count}.")
            return Usage(cpu_seconds(process) - before, server.peak_mib)
        finally:
            server.kill()


def measure_idle() -> str:
    with tempfile.TemporaryDirectory() as folder:
        began = time.monotonic()
        with Sidecar(folder) as server:
            seconds, process = time.monotonic() - began, psutil.Process(server.process.pid)
            at_start = cpu_seconds(process)
            time.sleep(IDLE_SECONDS)
            share = (cpu_seconds(process) - at_start) / IDLE_SECONDS
            return (
                f"An idle sidecar is ready in {seconds:.1f} s ({at_start:.1f} CPU-seconds). It then takes "
                f"{server.peak_mib:.0f} MiB and {share:.1%} of a core."
            )


def cpu_seconds(process: psutil.Process) -> float:
    return sum(process.cpu_times()[:4])


def accepted(call: grpc.UnaryUnaryMultiCallable, body: bytes) -> bool:
    try:
        call(body, timeout=60)
    except grpc.RpcError as error:
        if error.code() != grpc.StatusCode.UNAVAILABLE:
            raise
        return False
    return True


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--corpora", type=Path, required=True, help="see docs/benchmarks.md")
    parser.add_argument("--traces", type=int, default=30_000)
    parser.add_argument("--rounds", type=int, default=3, help="each figure is the median of so many")
    args = parser.parse_args()
    count, wholes = args.traces, list(exports(args.corpora, args.traces))
    shapes = {"Production": list(as_in_production(wholes)), "Whole traces": wholes}
    print("| Shape | Textbook | Sidecar | Ratio (range) | Sidecar's peak MiB |\n|---|---|---|---|---|")
    met = {}
    for shape, bodies in shapes.items():
        runs = [(measure(bodies, count, textbook=True), measure(bodies, count)) for _ in range(args.rounds)]
        ratios = [textbook.cpu_seconds / sidecar.cpu_seconds for textbook, sidecar in runs]
        speeds = (
            f"{median(count / one.cpu_seconds for one in side):,.0f}" for side in zip(*runs, strict=True)
        )
        ratio, peak = (
            f"{median(ratios):.1f} ({min(ratios):.1f}–{max(ratios):.1f})",
            max(s.peak_mib for _, s in runs),
        )
        print(f"| {shape} | {' | '.join(speeds)} | {ratio} | {peak:.0f} |", flush=True)
        met[shape] = median(ratios) >= TARGET_RATIO and peak < TARGET_MIB
    print(f"\n{measure_idle()}")
    return int(not met["Production"])


if __name__ == "__main__":
    sys.exit(main())
