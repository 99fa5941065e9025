"""Traces for each CPU-second over OTLP/gRPC, beside the textbook receiver in the same run.

Run it from the repository's root: python -m benchmarks.throughput --corpora DIR
It prints a Markdown table, and exits with 1 if a target is missed. docs/benchmarks.md describes the method.
"""

import argparse
import random
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import grpc
import psutil
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from benchmarks import traffic
from otel_eval_forwarder.otlp.signals import Signal
from tests.support.sidecar import Sidecar, until
from tests.support.traffic import export

BATCH, WINDOW_SECONDS, BUDGET = 128, 10, 25
TARGET_RATIO, TARGET_MIB = 4, 300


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


def in_two_parts(whole: bytes) -> list[bytes]:
    """The children first, and the agent spans in the next export, as when runs outlast an export's delay."""
    spans = ExportTraceServiceRequest.FromString(whole).resource_spans[0].scope_spans[0].spans
    return [export(span for span in spans if bool(span.parent_span_id) == child) for child in (True, False)]


def measure(bodies: list[bytes], count: int, *, textbook: bool = False, **settings: object) -> Usage:
    """CPU is counted until a window has closed after the last export, so that deferred work counts."""
    settings = {"window_seconds": WINDOW_SECONDS, "settle_seconds": 1, "budget": BUDGET} | settings
    with tempfile.TemporaryDirectory() as folder:
        server = Sidecar(folder, **settings)
        if textbook:
            server.command = [
                sys.executable,
                "-m",
                "benchmarks.textbook",
                server.grpc,
                f"{WINDOW_SECONDS}",
                f"{BUDGET}",
            ]
        server.launch()
        try:
            with grpc.insecure_channel(server.grpc, [("grpc.enable_http_proxy", 0)]) as channel:
                grpc.channel_ready_future(channel).result(timeout=60)
                time.sleep(2)
                process, call = (
                    psutil.Process(server.process.pid),
                    channel.unary_unary(f"/{Signal.TRACES.grpc_service}/Export"),
                )
                before = sum(process.cpu_times()[:4])
                with ThreadPoolExecutor(2) as senders:
                    list(senders.map(lambda body: until(lambda: accepted(call, body)), bodies))
            time.sleep(WINDOW_SECONDS + 3)
            if (
                not textbook
                and (
                    counted := server.metric("traces_total", outcome="eligible")
                    + server.metric("traces_total", outcome="duplicate")
                )
                != count
            ):
                sys.exit(f"The sidecar counted {counted:.0f} valid traces of {count}.")
            return Usage(sum(process.cpu_times()[:4]) - before, server.peak_mib)
        finally:
            server.kill()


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
    parser.add_argument("--corpora", type=Path, required=True, help="see docs/sampling.md")
    parser.add_argument("--traces", type=int, default=50_000)
    parser.add_argument("--rounds", type=int, default=3, help="each figure is the median of so many")
    args = parser.parse_args()
    count, bodies = args.traces, list(exports(args.corpora, args.traces))
    parts = [part for whole in bodies for part in in_two_parts(whole)]
    cases = {
        "Textbook receiver": lambda: measure(bodies, count, textbook=True),
        "Sidecar": lambda: measure(bodies, count),
        "Sidecar, each trace in two exports": lambda: measure(parts, count),
        "Sidecar, general reader only": lambda: measure(bodies, count, agent_key_attributes="service.name"),
    }
    rounds = [{name: case() for name, case in cases.items()} for _ in range(args.rounds)]

    print("| Receiver | Traces for each CPU-second | Ratio (range) | Peak MiB |\n|---|---|---|---|")
    met = {}
    for name in cases:
        ratios = [one["Textbook receiver"].cpu_seconds / one[name].cpu_seconds for one in rounds]
        speed, peak = (
            median(count / one[name].cpu_seconds for one in rounds),
            max(one[name].peak_mib for one in rounds),
        )
        ratio = f"{median(ratios):.1f} ({min(ratios):.1f}–{max(ratios):.1f})"
        print(f"| {name} | {speed:,.0f} | {ratio} | {peak:.0f} |")
        met[name] = median(ratios) >= TARGET_RATIO and peak < TARGET_MIB

    few, many = (measure(list(exports(args.corpora, size)), size) for size in (count // 2, 5 * count))
    print(
        f"\n{5 * count:,} traces cost {many.cpu_seconds / few.cpu_seconds:.1f} times the CPU of "
        f"{count // 2:,}, and {many.peak_mib:.0f} MiB against {few.peak_mib:.0f}."
    )
    return int(not met["Sidecar"])


if __name__ == "__main__":
    sys.exit(main())
