"""Whether conversations are judged whole and once, whether their rate's interval holds, and their memory.

Run it from the repository's root: python -m benchmarks.conversations --corpora DIR
It needs PostgreSQL's programs, and exits with 1 if a target is missed. docs/conversations.md has the figures.
"""

import argparse
import json
import random
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from itertools import zip_longest
from pathlib import Path
from statistics import mean
from typing import Any

from opentelemetry.proto.trace.v1.trace_pb2 import Span

from benchmarks import traffic
from otel_eval_forwarder.ledger import tables
from otel_eval_forwarder.ledger.conversations import State
from otel_eval_forwarder.ledger.judgements import Judgement
from otel_eval_forwarder.model.criteria import Criteria, Level
from otel_eval_forwarder.otlp.bundles import pack
from otel_eval_forwarder.results.rates import rates
from otel_eval_forwarder.results.scope import Scope
from otel_eval_forwarder.selection import offline
from otel_eval_forwarder.selection.conversations import conversations_among
from otel_eval_forwarder.settings import Settings
from otel_eval_forwarder.turns.conversations import subject_id
from otel_eval_forwarder.turns.summary import Rules
from tests.standins.foundry import FoundryStandIn
from tests.support.chats import chat, turn
from tests.support.postgres import new_database, postgres_server
from tests.support.sidecar import Sidecar, rows, until
from tests.support.traffic import export

Recorded = Mapping[str, traffic.Episode]

WINDOW_SECONDS, IDLE_SECONDS = 5, 60
KILLS = (3, 8)  # The rounds after which a replica is killed.
LEAST_COVERAGE = 0.93  # 95%, less what chance allows in some hundred trials.


def words_in(messages: Iterable[Mapping[str, Any]]) -> list[str]:
    """What was said, called and returned, from messages in the conventions' form or in the judge's."""
    parts = (part for message in messages for part in message.get("parts") or message.get("content") or ())
    keys = ("content", "text", "arguments", "response", "tool_result")
    values = (next(part[key] for key in keys if key in part) for part in parts)
    return [json.dumps(_parsed(value), sort_keys=True) for value in values]


def _parsed(value: Any) -> Any:
    try:
        return json.loads(value)
    except (TypeError, ValueError):
        return value.strip() if isinstance(value, str) else value


def is_whole(episode: traffic.Episode, judged: list[dict[str, Any]]) -> bool:
    """Whether the judge got the recorded messages, in order and once. Notes to the judge are in brackets."""
    given = [words for words in words_in(judged) if not words.startswith('"[The ')]
    return given == words_in([*episode.system, *(message for own in episode.exchanges for message in own)])


def spans_of(recorded: Recorded) -> list[list[Span]]:
    """A span for each turn. Every second conversation repeats its history in each."""
    return [
        chat(name, one.exchanges, recall=1000 * (place % 2), system=one.system, agent="airline")
        for place, (name, one) in enumerate(recorded.items())
    ]


def through_a_fleet(recorded: Recorded, database_url: str) -> bool:
    """Turns go to two replicas in turn, in rounds of one turn from each conversation."""
    by_subject = {subject_id(name).hex(): episode for name, episode in recorded.items()}
    spans = spans_of(recorded)
    with ExitStack() as stack:
        folder, foundry = Path(stack.enter_context(tempfile.TemporaryDirectory())), FoundryStandIn()
        stack.enter_context(foundry).passes = lambda item, _: by_subject[item["turn_id"]].succeeded
        env = foundry.environment()
        settings = {
            "database_url": database_url,
            "window_seconds": WINDOW_SECONDS,
            "conversation_idle_seconds": IDLE_SECONDS,
            "budget": 0,
            "conversation_budget": len(recorded),
            "conversation_evaluators": "task_completion",
            "baseline_share": 1,
            "redact": "none",
            "poll_seconds": 1,
        }
        pair = [stack.enter_context(Sidecar(folder / name, env, **settings)) for name in "ab"]
        for step, some in enumerate(zip_longest(*spans)):
            pair[step % 2].ready().send(export(filter(None, some)))
            if step in KILLS:
                pair[step % 2].kill()
                pair[step % 2].launch()
            time.sleep(1)
        until(lambda: len(pair[0].rows(tables.scores)) >= len(recorded), 300)
        items = [item["datasource_item"] for run in foundry.runs for item in run.items]
        (rate,) = (row for row in rows(pair[0].run("results", "--json")) if row["level"] == "conversation")
        windows = {row.window_start for row in pair[0].rows(tables.selections)}
    times = Counter(item["turn_id"] for item in items)
    whole = sum(is_whole(by_subject[item["turn_id"]], item["messages"]) for item in items)
    print(
        f"{sum(map(len, spans)):,} turns over {len(windows)} windows, two replicas and {len(KILLS)} kills: "
        f"{len(times)} of {len(recorded)} conversations were judged, {whole} whole, and none more than "
        f"{max(times.values())} time(s). The success rate is {rate['pass_rate']:.1%}."
    )
    return whole == len(items) == len(times) == len(recorded)


def coverage(recorded: Recorded, seeds: int, budget: int) -> bool:
    """The conversations end over four windows, and each seed draws from them anew."""
    rng, bundles = random.Random(0), {}
    for name, one in recorded.items():
        start = traffic.EPOCH + 3600 * rng.randrange(4)
        bundles |= {span.trace_id: pack(export([span])) for span in chat(name, one.exchanges, at=start)}
    settings = Settings(conversation_budget=budget).for_conversations
    subjects = conversations_among(offline.read(bundles, Rules(delivering=True), lambda _: None), settings)
    criteria = Criteria(evaluator="task_completion", judge="file", level=Level.CONVERSATION)
    scores = {
        subject_id(name): [
            (criteria, Judgement(criteria.evaluator, "pass" if one.succeeded else "fail", None, ""))
        ]
        for name, one in recorded.items()
    }
    found = []
    for seed in range(seeds):
        sampler = offline.OfflineSampler(
            subjects, settings.model_copy(update={"seed": seed}), Level.CONVERSATION
        )
        for (sampled,) in sampler.windows(3600):
            sampler.learn(sampled, scores)
        with sampler.ledger.read() as db:
            found += rates(db, Scope(level=Level.CONVERSATION))
    truth = mean(one.succeeded for one in recorded.values())
    covered = mean((rate.low or 0) <= truth <= (rate.high or 0) for rate in found)
    print(
        f"With a budget of {budget} in each of four windows, the interval covered the true {truth:.0%} for "
        f"{covered:.1%} of {seeds} seeds. The mean estimate was {mean(r.pass_rate or 0 for r in found):.1%}, "
        f"from {mean(rate.n for rate in found):.0f} random picks."
    )
    return covered >= LEAST_COVERAGE


def memory(count: int) -> None:
    """So many conversations of two turns are open at once, and then all end."""
    settings = {"budget": 0, "conversation_budget": 25, "conversation_idle_seconds": 86_400}
    with tempfile.TemporaryDirectory() as folder:
        with Sidecar(folder, **settings) as server:
            for place in range(2):
                for start in range(0, count, 100):
                    server.send(export(turn(f"c{n}", place) for n in range(start, start + 100)))
            server.settled(2 * count)
            server.flush()
            time.sleep(3)
            while_open, kept = server.peak_mib, len(server.rows(tables.conversations))
        with Sidecar(folder, **settings | {"conversation_idle_seconds": 1, "window_seconds": 5}) as server:
            while any(row.state != State.ENDED for row in server.rows(tables.conversations)):
                time.sleep(2)
            own = [row for row in server.rows(tables.selections) if row.level == Level.CONVERSATION]
            print(
                f"{count:,} open conversations: {kept:,} kept, {sum(row.valid for row in own):,} counted. "
                f"Peak memory was {while_open:.0f} MiB while they were open, and {server.peak_mib:.0f} MiB "
                "while choosing."
            )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--corpora", type=Path, required=True, help="see docs/benchmarks.md")
    parser.add_argument("--seeds", type=int, default=300)
    parser.add_argument("--open", type=int, default=1000, help="and then ten times as many")
    parser.add_argument("--only", choices=["fleet", "coverage", "memory"])
    args = parser.parse_args()
    recorded, met = traffic.load_tau_bench(args.corpora), True
    if args.only in (None, "fleet"):
        with postgres_server() as server:
            met &= through_a_fleet(recorded, new_database(server))
    if args.only in (None, "coverage"):
        met &= coverage(recorded, args.seeds, budget=25)
    for count in (args.open, 10 * args.open) if args.only in (None, "memory") else ():
        memory(count)
    return int(not met)


if __name__ == "__main__":
    sys.exit(main())
