"""Promise 5: whatever arrives, memory is bounded and the probes are answered."""

import asyncio
import gzip
import itertools
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import aiohttp
import pytest
import zstandard

from tests.support.sidecar import Sidecar, until
from tests.support.traffic import agent_span, child_span, export, sentence

BATCH, MIB = 256, 2**20
USUAL_MIB, MOST_MIB = 300, 512
MARK = b"\xab" * 8


def exports():
    """Endless exports of new traces, at the cost of one copy each."""
    spans = [
        agent_span(n, text=f"{sentence(n)} {MARK.hex()}", answer=sentence(-n) * 10) for n in range(BATCH)
    ]
    for span in spans:
        span.trace_id = MARK + span.trace_id[:8]
    template = export(spans)
    for number in itertools.count(1):
        mark = number.to_bytes(8)
        yield template.replace(MARK, mark).replace(MARK.hex().encode(), mark.hex().encode())


async def flood(sidecar, bodies, per_second, enough):
    """Sends at that rate whatever the replies are. With no rate, sends one after another."""
    replies, probes, tasks = Counter(), Counter(), []
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as client:

        async def send():
            headers = {"Content-Type": "application/x-protobuf"}
            async with client.post(
                f"http://{sidecar.http}/v1/traces", data=next(bodies), headers=headers
            ) as r:
                replies[r.status, r.headers.get("Retry-After")] += 1

        async def probe():
            async with client.get(f"http://{sidecar.admin}/healthz") as reply:
                probes[reply.status] += 1

        began = time.monotonic()
        while not enough(elapsed := time.monotonic() - began, replies):
            while per_second and len(tasks) < elapsed * per_second:
                tasks.append(asyncio.create_task(send()))
            await (asyncio.gather(probe(), asyncio.sleep(0.02)) if per_second else send())
        await asyncio.gather(*tasks)
    return replies, probes


def test_three_times_its_capacity_is_pushed_back(tmp_path, long):
    bodies, accepted, refused = exports(), (200, None), (503, "1")
    with Sidecar(tmp_path) as sidecar:
        began = time.monotonic()
        warm, _ = asyncio.run(flood(sidecar, bodies, None, lambda seconds, _: seconds > (10 if long else 1)))
        sidecar.settled(warm[accepted] * BATCH)
        capacity = warm[accepted] / (time.monotonic() - began)

        def enough(seconds, replies):
            return seconds > 60 or (replies[refused] > 20 and not long)

        replies, probes = asyncio.run(flood(sidecar, bodies, 3 * capacity, enough))
        assert replies.keys() == {accepted, refused}
        assert probes.keys() == {200}
        until(lambda: not sidecar.metric("open_traces"))
        sidecar.settled(total := (warm + replies)[accepted] * BATCH)
        assert sidecar.metric("traces_total") == total
        assert sidecar.peak_mib < USUAL_MIB
        print(
            f"\nCapacity {capacity * BATCH:.0f} traces/s; at 3x: {dict(replies)}; {sidecar.peak_mib:.0f} MiB"
        )


@pytest.mark.parametrize("encoding", ["gzip", "zstd"])
def test_bodies_that_unpack_to_a_gigabyte_are_refused(tmp_path, long, encoding):
    bomb = {"gzip": gzip.compress, "zstd": zstandard.compress}[encoding](bytes(8 * MIB)) * 128
    with Sidecar(tmp_path) as sidecar, ThreadPoolExecutor(8) as clients:
        statuses = set(clients.map(lambda _: sidecar.post(bomb, Content_Encoding=encoding)[0], range(8)))
        assert statuses - {503} == {413}
        assert sidecar.peak_mib < MOST_MIB


def test_the_most_open_traces_and_agents(tmp_path, long):
    if not long:
        pytest.skip("Only in `make soak`")
    with Sidecar(tmp_path, daily_limit=10**6) as sidecar:
        for start in range(0, 300_000, 1_000):
            numbers = range(start, start + 1_000)
            sidecar.send(export(agent_span(n, f"agent{n // 20 % 600}") for n in numbers))
        sidecar.settled(300_000)
        for start in range(10**6, 10**6 + 100_000, 5_000):
            sidecar.send(export(map(child_span, range(start, start + 5_000))))
        assert sidecar.post(export([agent_span(-1)]))[0] == 503
        until(lambda: sidecar.run("flush").returncode == 0 and sidecar.metric("chosen_total") == 501 * 25)
        assert sidecar.peak_mib < MOST_MIB
        print(f"\n600 agents, 100,000 open traces and a choice: {sidecar.peak_mib:.0f} MiB")
