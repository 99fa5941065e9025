"""An agent with twenty topics, any of which a test can break, and its windows in a ledger."""

import random

from tests.results.history import HOUR, NOON, Chosen, add_round
from tests.support.traffic import WORDS

TOPICS = {f"topic {n}": WORDS[6 * n : 6 * n + 6] for n in range(17)} | {
    "rates": ["exchange", "euro", "dollar", "currency", "convert", "yen"],
    "parcels": ["parcel", "courier", "tracking", "delayed", "shipping", "address"],
    "為替": ["為替レート", "両替", "円安", "外貨", "手数料", "米ドル"],
}
_FILLERS = WORDS[200:240]


class Shop:
    def __init__(self, ledger, seed=0, start=NOON - 24 * HOUR):
        self.ledger, self.rng, self.start = ledger, random.Random(seed), start

    def turn(self, topic, verdicts="pass", kind="baseline", **more):
        key, *others = TOPICS[topic]
        request = [key, *self.rng.sample(others, 2), *self.rng.sample(_FILLERS, 3)]
        answer = [*self.rng.sample(TOPICS[topic], 3), *self.rng.sample(_FILLERS, 4)]
        text = ("の" if topic == "為替" else " ").join(self.rng.sample(request, len(request)))
        return Chosen(verdicts, kind, **{"text": text, "answer": " ".join(answer)} | more)

    def window(self, broken=(), agent="shop", *, suspects=3, answer=None, extra=(), version="", **options):
        """Each topic is 5% of the traffic and is picked once, and each broken one is followed up."""

        def turn(topic, **more):
            if topic not in broken:
                return self.turn(topic, version=version, **more)
            said = {"answer": answer} if answer else {}
            return self.turn(topic, "fail", version=version, reason=f"Wrong about {topic}.", **said | more)

        chosen = [turn(topic, kind="diverse" if n >= 5 else "baseline") for n, topic in enumerate(TOPICS)]
        followed = [
            turn(t, kind="diverse", decision={"reason": "suspect"}) for t in broken for _ in range(suspects)
        ]
        traffic = [turn(topic) for topic in TOPICS for _ in range(5)]
        add_round(
            self.ledger,
            [*chosen, *followed, *extra],
            agent=agent,
            start=self.start,
            traffic=traffic,
            **options,
        )
        self.start += HOUR
        return [one for one in (*chosen, *followed) if one.verdicts == "fail"]

    def windows(self, count, *arguments, **options):
        return [failure for _ in range(count) for failure in self.window(*arguments, **options)]
