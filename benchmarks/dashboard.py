"""What each page costs with days of hourly windows from 200 agents.

Run it from the repository's root: python -m benchmarks.dashboard [--days N] [--database-url URL]
"""

import argparse
import random
import statistics
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

from otel_eval_forwarder.ledger import tables
from otel_eval_forwarder.ledger.criteria import use_criteria
from otel_eval_forwarder.ledger.database import Ledger
from otel_eval_forwarder.model.criteria import Criteria
from otel_eval_forwarder.model.labels import Figures
from otel_eval_forwarder.otlp.bundles import pack
from otel_eval_forwarder.records.v1.sampling_pb2 import Decision
from otel_eval_forwarder.settings import Settings
from tests.admin.server import serving
from tests.results.history import HOUR, NOON, export_request

AGENTS = 200
CRITERIA = [Criteria(evaluator=name, judge="traces") for name in ("coherence", "relevance", "violence")]
TEXT = "My parcel was due on Tuesday, and the tracking page has not changed since. " * 3


def rows_of_selection(agent, start, picks, rng):
    selection_id, end = rng.randbytes(16).hex(), start + HOUR
    window = {"window_start": start, "window_end": end, "chosen_at": end, "closes_window": True}
    counts = {"received": 520, "valid": 500, "eligible": 300, "unanswered": 10, "chosen": picks, "limited": 1}
    yield tables.selections, {"id": selection_id, "agent": agent, "source": "serve"} | window | counts
    figures = Figures(turns=510, weight=510, valid=500, valid_weight=500, unanswered=10)._asdict()
    for name, value in (("", ""), ("model", "small")):
        yield tables.label_counts, {"selection_id": selection_id, "name": name, "value": value} | figures
    for outcome in ("no_response", "truncated"):
        refusal = {"outcome": outcome, "traces": 10, "example": rng.randbytes(16).hex()}
        refusal |= {"hint_code": "", "hint_detail": ""}
        yield tables.refusals, {"selection_id": selection_id} | refusal
    shared = {"selection_id": selection_id, "agent": agent, "kind": "baseline"}
    done = shared | {"state": "scored", "created_at": end, "due_at": end}
    if picks:
        yield (
            tables.batches,
            done | {"key": selection_id, "replica": "a", "size": picks, "input_tokens": 9000 * picks},
        )
    for _ in range(picks):
        trace = {"turn_id": rng.randbytes(16).hex()}
        times = dict.fromkeys(("chosen_at", "started_at", "ended_at"), end)
        decision = Decision(kind="baseline", reason="baseline", stands_for=100).SerializeToString()
        ids = {"trace_id": trace["turn_id"], "conversation_id": "", "agent_span_id": "00" * 8}
        yield tables.picks, trace | shared | times | ids | {"decision": decision}
        yield tables.jobs, trace | done | {"changed_at": end, "batch_key": selection_id}
        content = pack(export_request(trace["turn_id"], agent, TEXT, TEXT))
        yield tables.contents, trace | {"size": len(content), "user_text": TEXT, "content": content}
        for criteria in CRITERIA:
            score = {"evaluator": criteria.evaluator, "criteria_id": criteria.id, "score": 4}
            score["verdict"] = "pass" if rng.random() < 0.9 else "fail"
            yield tables.scores, trace | score | {"reason": TEXT, "scored_at": end}


def fill(ledger, days, daily_limit):
    rng, each = random.Random(1), daily_limit / 24 / AGENTS
    with ledger.write() as db:
        for agent in range(AGENTS):
            use_criteria(db, f"agent-{agent}", CRITERIA, 0)
    for day in range(24 * days, 0, -24):
        rows = defaultdict(list)
        for start in range(NOON - day * HOUR, NOON - (day - 24) * HOUR, HOUR):
            for agent in range(AGENTS):
                for table, row in rows_of_selection(f"agent-{agent}", start, int(each + rng.random()), rng):
                    rows[table].append(row)
        with ledger.write() as db:
            for table, some in rows.items():
                db.execute(table.insert(), some)


def seconds(clock, admin, path, **parameters):
    started = clock()
    assert admin.get(path, **parameters).status == 200
    return clock() - started


def probe(admin):
    time.sleep(0.005)
    return seconds(time.perf_counter, admin, "/healthz")


def measure(admin, days, clock):
    everything = f"{days + 1}d"
    agent = admin.get("/api/agent", agent="agent-7", since=everything).json
    window = agent["windows"]["rows"][0]
    singles = {
        "/window": {"agent": "agent-7", "start": window["start"], "end": window["end"]},
        "/trace": {"id": agent["failing"]["rows"][0]["trace_id"]},
    }
    for path, parameters in {"/": {}, **singles}.items():  # Compiles the templates.
        admin.get(path, **parameters, run="first")
    print(f"| Page | 24 hours | {days} days |\n|---|---|---|")
    for path, parameters in (
        ("/", {}),
        ("/agent", {"agent": "agent-7"}),
        ("/agent", {"agent": "agent-7", "search": "parcel"}),
        ("/queue", {"agent": "agent-7"}),
        ("/budget", {}),
    ):
        # A parameter that differs each time keeps an earlier reply from being reused.
        costs = (
            statistics.median(seconds(clock, admin, path, since=since, run=n, **parameters) for n in range(3))
            for since in ("24h", everything)
        )
        label = f"`{path}`, with a search" if "search" in parameters else f"`{path}`"
        print(f"| {label} |", *(f"{1000 * cost:.0f} ms |" for cost in costs))
    for path, parameters in (singles | {"/metrics": {}}).items():
        print(f"| `{path}` | {1000 * seconds(clock, admin, path, **parameters):.0f} ms | |")
    idle, busy = [probe(admin) for _ in range(100)], []
    with ThreadPoolExecutor(1) as pool:
        pages = pool.submit(lambda: [admin.get("/", since=everything, again=n) for n in range(3)])
        while not pages.done():
            busy.append(probe(admin))
    for name, waits in (("idle", idle), ("while the longer overview is prepared", busy)):
        print(f"A request on the same event loop, {name}: median {1000 * statistics.median(waits):.1f} ms")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--days", type=int, default=7)
    parser.add_argument("--daily-limit", type=int, default=1000)
    parser.add_argument("--database-url", help="An empty PostgreSQL database. Times are then wall times.")
    arguments = vars(parser.parse_args())
    days = arguments.pop("days")
    with tempfile.TemporaryDirectory() as folder:
        settings = Settings(state_dir=folder, **arguments)
        ledger = Ledger(settings)
        fill(ledger, days, settings.daily_limit)
        with serving(settings, ledger) as admin:
            measure(admin, days, time.perf_counter if ledger.shared else time.process_time)


if __name__ == "__main__":
    main()
