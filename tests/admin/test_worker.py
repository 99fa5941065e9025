import asyncio
import threading

import pytest

from otel_eval_forwarder.admin.worker import CachingWorker
from otel_eval_forwarder.errors import StoreUnavailableError


def test_those_who_ask_together_share_one_run_off_the_loop():
    async def ask():
        worker, threads = CachingWorker(), []
        await asyncio.gather(
            *(worker.run("page", lambda: threads.append(threading.get_ident())) for _ in range(9))
        )
        return threads

    (thread,) = asyncio.run(ask())
    assert thread != threading.get_ident()


def test_a_failure_is_not_remembered():
    async def ask():
        worker = CachingWorker()
        with pytest.raises(ZeroDivisionError):
            await worker.run("page", lambda: 1 / 0)
        return await worker.run("page", lambda: "ready")

    assert asyncio.run(ask()) == "ready"


def test_a_flood_of_pages_is_refused_and_not_queued():
    async def ask():
        worker, freed = CachingWorker(), threading.Event()
        jobs = [asyncio.ensure_future(worker.run(number, freed.wait)) for number in range(40)]
        await asyncio.sleep(0)
        freed.set()
        return await asyncio.gather(*jobs, return_exceptions=True), await worker.run("later", lambda: "ready")

    flood, later = asyncio.run(ask())
    assert flood[:32] == [True] * 32
    assert {type(refused) for refused in flood[32:]} == {StoreUnavailableError}
    assert later == "ready"
