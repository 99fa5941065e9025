"""The scoreboard's kinds of traffic, each with its budget and target."""

import random
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Literal

from benchmarks import traffic
from benchmarks.traffic import Corpus, Request

Windows = list[list[Request]]
Reference = Literal["random", "textbook", "one process", "all"]

_REQUESTS = 5000
_CONSENT = ("yes, go ahead", "yes please", "ok, do it", "sure", "please do")
# Each as its tools, and whether the last one failed.
_USUAL_PATH = ("search", "lookup")
_ODD_PATHS = (
    *(((tool,), True) for tool in ("search", "lookup", "refund", "transfer")),
    (("search", "escalate"), False),
    (("verify", "lookup"), False),
    (("search", "lookup", "notify"), False),
    (("search", "lookup") * 15, False),
)
# The topics of the requests that were planted in ordinary traffic start with this.
_PLANTED = "planted "


@dataclass(frozen=True)
class Scenario:
    name: str
    build: Callable[[random.Random], Windows]
    target: float
    """The least ratio of the sampler's topics to those of the reference."""
    reference: Reference = "textbook"
    budget: int = 100
    replicas: int = 1
    prefix: str = ""
    """Only topics that start with it count."""

    def topics(self, requests: list[Request]) -> int:
        return len({one.topic for one in requests if one.topic and one.topic.startswith(self.prefix)})


def scenarios(corpora: Path) -> Iterator[Scenario]:
    banking, clinc, japanese = (traffic.load_corpus(corpora, n) for n in ("banking77", "clinc150", "jsquad"))
    english = {"banking77": banking, "clinc150": clinc}
    for name, corpus in english.items():
        yield Scenario(f"{name}, clean", partial(_clean, corpus), 0.98)
        yield Scenario(f"{name}, templated", partial(_templated, corpus), 1.25)
        yield Scenario(f"{name}, 3% junk", partial(_junk, corpus), 2.7)
        yield Scenario(f"{name}, ten windows of 10", partial(_rolling, corpus), 1.2, budget=10)
    yield Scenario("jsquad (Japanese), clean", partial(_clean, japanese), 1.12)
    yield Scenario("ten new topics", partial(_newcomers, banking, [clinc, japanese]), 1.6, prefix=_PLANTED)
    yield Scenario("eight odd paths", partial(_odd_paths, banking), 0.9, "all", budget=25, prefix=_PLANTED)
    yield Scenario('clinc150, "yes, go ahead"', partial(_consenting, clinc), 1.3, "random")
    for name, corpus in english.items():
        yield Scenario(f"{name}, ten replicas", partial(_clean, corpus), 0.95, "one process", replicas=10)


def _clean(corpus: Corpus, rng: random.Random) -> Windows:
    return [traffic.skewed(corpus, _REQUESTS, rng)]


def _templated(corpus: Corpus, rng: random.Random) -> Windows:
    return [traffic.templated(traffic.skewed(corpus, _REQUESTS, rng), rng)]


def _junk(corpus: Corpus, rng: random.Random) -> Windows:
    return [traffic.with_junk(traffic.skewed(corpus, _REQUESTS, rng), rng)]


def _rolling(corpus: Corpus, rng: random.Random) -> Windows:
    requests = traffic.skewed(corpus, 10_000, rng)
    return [requests[start : start + 1000] for start in range(0, len(requests), 1000)]


def _newcomers(usual: Corpus, others: list[Corpus], rng: random.Random) -> Windows:
    """Five topics from each other corpus arrive three times each, among junk."""
    [requests] = _junk(usual, rng)
    for corpus in others:
        for topic in rng.sample(sorted(corpus), 5):
            texts = rng.choices(corpus[topic], k=3)
            requests += [traffic.request(text, _PLANTED + topic, rng) for text in texts]
    rng.shuffle(requests)
    return [requests]


def _odd_paths(corpus: Corpus, rng: random.Random) -> Windows:
    """Tool errors, other tools and a runaway happen twice each, to the twenty commonest texts."""
    requests = [replace(one, tools=_USUAL_PATH) for one in traffic.skewed(corpus, _REQUESTS, rng)]
    common = [text for text, _ in Counter(one.text for one in requests).most_common(20)]
    for number, (tools, failed) in enumerate(_ODD_PATHS):
        for text in rng.choices(common, k=2):
            odd = traffic.request(text, f"{_PLANTED}{number}", rng)
            requests.append(replace(odd, tools=tools, tool_error=failed))
    rng.shuffle(requests)
    return [requests]


def _consenting(corpus: Corpus, rng: random.Random) -> Windows:
    """Every turn is a bare consent, to a request that was made earlier in a long conversation."""
    small_talk = ("hello", traffic.ANSWER, "I have another question", "Of course, what is it?") * 3
    return [
        [
            replace(one, text=rng.choice(_CONSENT), earlier=(*small_talk, one.text, "Shall I go ahead?"))
            for one in traffic.skewed(corpus, _REQUESTS, rng)
        ]
    ]
