"""What one window of a fleet costs PostgreSQL, with replicas simulated in this process.

Run it from the repository's root: python -m benchmarks.fleet --corpora DIR
It starts a PostgreSQL of its own on loopback, and prints a Markdown table.
"""

import argparse
import tempfile
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

import psycopg
from sqlalchemy import Engine, event

from benchmarks.throughput import exports
from otel_eval_forwarder.ledger import tables
from tests.support.postgres import new_database, postgres_server
from tests.support.replica import HOUR, Replica, Time

CASES = [(5, 400, 25), (50, 400, 25), (50, 4_000, 25), (50, 400, 100)]
"""Replicas, traces for each, and budget."""
IDLE_SECONDS = 9

sent = Counter()


@event.listens_for(Engine, "before_cursor_execute")
def count_statement(*_):
    sent["statements"] += 1


def written(url: str) -> int:
    with psycopg.connect(url) as db:
        return int(db.execute("SELECT pg_current_wal_insert_lsn() - '0/0'").fetchone()[0])


def one_window(url: str, corpora: Path, size: int, traces: int, budget: int) -> list[str]:
    clock = Time()
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        fleet = [
            stack.enter_context(Replica(clock, state_dir=f"{folder}/{n}", database_url=url, budget=budget))
            for n in range(size)
        ]

        def wait(seconds: float) -> None:
            clock.advance(seconds)
            for replica in fleet:
                replica.step()

        for seed, replica in enumerate(fleet):
            for body in exports(corpora, traces, seed):
                replica.send(body)
        wait(10)
        sent.clear()
        for _ in range(IDLE_SECONDS):
            wait(1)
        idle = sent.pop("statements") / IDLE_SECONDS
        log_start = written(url)
        wait(HOUR - clock.now % HOUR)
        candidates = sum(row.candidates for row in fleet[0].rows(tables.shortlists))
        clock.advance(30)
        began = time.perf_counter()
        fleet[0].step()
        merging = time.perf_counter() - began
        statements, logged = sent["statements"], (written(url) - log_start) / 2**20
        assert [(r.valid, r.chosen) for r in fleet[0].selections] == [(size * traces, budget)]
    return [f"{candidates:,}", f"{statements}", f"{logged:.1f}", f"{merging:.2f}", f"{idle:.0f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--corpora", type=Path, required=True, help="see docs/benchmarks.md")
    corpora = parser.parse_args().corpora
    print(
        "| Replicas | Traces each | Budget | Candidates | Statements | WAL, MiB | Merge, s | Idle reads/s |"
    )
    print("|---" * 8 + "|")
    with postgres_server() as server:
        for case in CASES:
            cells = [f"{number:,}" for number in case] + one_window(new_database(server), corpora, *case)
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
