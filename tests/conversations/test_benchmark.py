"""Small twins of the benchmark's runs, on a few generated conversations."""

from itertools import zip_longest

from benchmarks import conversations
from benchmarks.traffic import Episode
from otel_eval_forwarder.turns.conversations import subject_id
from tests.support.chats import exchange, said
from tests.support.traffic import export


def generated(count):
    """Those that fail are longer, so a draw that favours a length gets the rate wrong."""
    lengths = {f"c{n}": 1 if n % 5 < 2 else 4 for n in range(count)}
    return {
        name: Episode([said("system", "Be brief.")], [exchange(name, n) for n in range(length)], length == 1)
        for name, length in lengths.items()
    }


def test_across_windows_a_crash_and_two_replicas_each_is_judged_whole_and_once(
    start, foundry, database_url, tmp_path
):
    settings = {
        "database_url": database_url,
        "budget": 0,
        "conversation_budget": 10,
        "window_seconds": 600,
        "conversation_idle_seconds": 700,
    }
    pair, recorded = [start(state_dir=tmp_path / name, **settings) for name in "ab"], generated(10)
    for step, some in enumerate(zip_longest(*conversations.spans_of(recorded), [None] * 8)):
        pair[step % 2].send(export(filter(None, some)))
        if step == 1:
            pair[1].restart()
        for seconds in (10, 590):
            pair[0].time.advance(seconds)
            for one in pair:
                one.step()
                one.forward()
    judged = [item["datasource_item"] for run in foundry.runs for item in run.items]
    episodes = {subject_id(name).hex(): episode for name, episode in recorded.items()}
    assert sorted(item["turn_id"] for item in judged) == sorted(episodes)
    assert all(conversations.is_whole(episodes[item["turn_id"]], item["messages"]) for item in judged)


def test_over_seeds_the_interval_covers_the_true_rate():
    assert conversations.coverage(generated(80), seeds=3, budget=15)
