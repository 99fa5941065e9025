"""What redaction catches, what it changes by mistake, and what it costs.

Run it from the repository's root: python -m benchmarks.redaction --corpora DIR
It prints Markdown tables, and exits with 1 if a target is missed. docs/privacy.md describes the method.
"""

import argparse
import json
import random
import re
import string
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from copy import copy
from pathlib import Path
from statistics import median

from faker import Faker
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from benchmarks import throughput, traffic
from otel_eval_forwarder.otlp.bundles import Rejections
from otel_eval_forwarder.otlp.signals import Signal
from otel_eval_forwarder.redaction import open_redaction
from otel_eval_forwarder.redaction.placeholders import PLACEHOLDER
from otel_eval_forwarder.settings import Settings
from tests.support.traffic import export, traces

TARGET_RECALL, TARGET_CHANGED, TARGET_THROUGHPUT = 0.98, 0.005, 0.8
HELD_TO_TARGET = ("email", "card", "iban", "ssn", "ip")
LOCALES = ("en_US", "en_GB", "de_DE", "fr_FR", "es_ES", "it_IT", "nl_NL", "pl_PL", "pt_BR", "ja_JP")
CORPORA = ("banking77", "clinc150", "jsquad", "halueval")
# None of them says what the value is.
SENTENCES = ("Use {} from now on.", "{}", "It was ({}), I think", "それは{}です。", "one\n{}\ntwo")
KEYS = {"sk-": 48, "sk-proj-": 120, "sk-ant-api03-": 95, "ghp_": 36, "glpat-": 20, "AIza": 35, "sk_live_": 24}

_REDACTION = open_redaction(Settings(redact="all"), lambda: b"key")


def grouped(fake: Faker, value: str) -> str:
    return fake.random.choice(["", " ", "-"]).join(re.findall(".{1,4}", value))


def any_case(fake: Faker, value: str) -> str:
    return fake.random.choice([str.lower, str.upper])(value)


def key(fake: Faker) -> str:
    prefix = fake.random.choice(list(KEYS))
    return prefix + "".join(fake.random.choices(string.ascii_letters + string.digits, k=KEYS[prefix]))


MAKERS: dict[str, Callable[[Faker], str]] = {
    "email": lambda fake: any_case(fake, fake.email(safe=False)),
    "card": lambda fake: grouped(fake, fake.credit_card_number()),
    "iban": lambda fake: any_case(fake, grouped(fake, fake.iban())),
    "ssn": lambda fake: fake.ssn().replace("-", fake.random.choice("- ")),
    "ip": lambda fake: any_case(fake, fake.random.choice([fake.ipv4, fake.ipv6])()),
    "phone": lambda fake: re.sub(r"x\d+$", "", fake.phone_number()),
    "secret": key,
}


def masked(text: str) -> str:
    """As a user's message, by the same way as in `serve`."""
    export = _REDACTION.export(Signal.TRACES, traces([1], text=text), Rejections())
    (span,) = ExportTraceServiceRequest.FromString(export).resource_spans[0].scope_spans[0].spans
    messages = next(one.value.string_value for one in span.attributes if one.key == "gen_ai.input.messages")
    return json.loads(messages)[0]["parts"][0]["content"]


def recall(kind: str, count: int, seed: int, sentences: tuple[str, ...] = SENTENCES) -> float:
    """A value is caught if placeholders stand for all of it, and the sentence is otherwise whole."""
    Faker.seed(seed)
    fakes, caught = [Faker(locale) for locale in (("en_US",) if kind == "ssn" else LOCALES)], 0
    for number in range(count):
        fake = fakes[number % len(fakes)]
        sentence = fake.random.choice(sentences)
        caught += PLACEHOLDER.sub("", masked(sentence.format(MAKERS[kind](fake)))) == sentence.format("")
    return caught / count


def requests(corpora: Path) -> Iterator[str]:
    for name in CORPORA:
        for line in (corpora / f"{name}.jsonl").read_text(encoding="utf-8").splitlines():
            yield json.loads(line)["text"]


def with_values(body: bytes, fake: Faker) -> bytes:
    """Each web span gets a client's address, and each tenth trace's request an e-mail address."""
    export, opening = (
        ExportTraceServiceRequest.FromString(body),
        '"user", "parts": [{"type": "text", "content": "',
    )
    for span in export.resource_spans[0].scope_spans[0].spans:
        if span.kind == span.SPAN_KIND_SERVER:
            span.attributes.add(key="client.address").value.string_value = fake.ipv4_public()
        for one in span.attributes if span.trace_id[0] % 10 == 0 else ():
            if opening in (text := one.value.string_value):
                one.value.string_value = text.replace(
                    opening, f"{opening}u{span.trace_id.hex()[:6]}@example.org "
                )
    return export.SerializeToString()


def accuracy(corpora: Path, count: int, seed: int) -> bool:
    texts = list(requests(corpora))
    changed = [kinds for text in texts if (kinds := set(PLACEHOLDER.findall(masked(text))))]
    alarms = Counter(kind.lower() for kinds in changed for kind in kinds)
    recalls = {kind: recall(kind, count, seed) for kind in MAKERS}
    print(f"| Kind | Recall | Requests changed, of {len(texts):,} |\n|---|---|---|")
    for kind, share in recalls.items():
        print(f"| `{kind}` | {share:.1%} | {alarms[kind]} |")
    print(f"\nAfter a label, recall of `phone` is {recall('phone', count, seed, ('Phone: {}',)):.1%}.")
    print(f"In all, {len(changed) / len(texts):.3%} of the requests were changed.\n", flush=True)
    is_caught = all(recalls[kind] >= TARGET_RECALL for kind in HELD_TO_TARGET)
    return is_caught and len(changed) <= TARGET_CHANGED * len(texts)


def recorded(corpora: Path, count: int) -> list[bytes]:
    """tau-bench's turns, over and over. Each round's texts differ, so that no cache knows them."""
    spans = ExportTraceServiceRequest.FromString(traffic.encode_tau_bench(corpora, 200, time.time()))
    turns, made = spans.resource_spans[0].scope_spans[0].spans, []
    for number in range(count):
        made.append(span := copy(turns[number % len(turns)]))
        span.trace_id = random.Random(number).randbytes(16)
        for one in span.attributes:
            text = one.value.string_value.replace("airline", "support") if "agent" in one.key else ""
            mark = rf"\g<0>({number // len(turns)}) "
            one.value.string_value = text or re.sub(
                r'"(?:content|response)": "', mark, one.value.string_value
            )
    return [export(made[start : start + throughput.BATCH]) for start in range(0, count, throughput.BATCH)]


def speed(corpora: Path, count: int, rounds: int) -> bool:
    plain, fake = list(throughput.as_in_production(throughput.exports(corpora, count))), Faker()
    shapes = {
        "Nothing to mask": plain,
        "With addresses": [with_values(body, fake) for body in plain],
        "tau-bench": recorded(corpora, count),
    }
    print("| Traffic | Throughput with `secret`, against `none` (range) | With `all` |\n|---|---|---|")
    met = True
    for shape, bodies in shapes.items():
        runs = [
            [
                throughput.measure(bodies, count, redact=kinds).cpu_seconds
                for kinds in ("none", "secret", "all")
            ]
            for _ in range(rounds)
        ]
        secret, everything = ([run[0] / run[place] for run in runs] for place in (1, 2))
        cells = (
            f"{median(ratios):.2f} ({min(ratios):.2f}–{max(ratios):.2f})" for ratios in (secret, everything)
        )
        print(f"| {shape} | {' | '.join(cells)} |", flush=True)
        met &= median(secret) >= TARGET_THROUGHPUT
    return met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--corpora", type=Path, required=True, help="see docs/benchmarks.md")
    parser.add_argument("--values", type=int, default=2_000, help="of each kind; 0 leaves accuracy out")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--traces", type=int, default=10_000, help="0 leaves throughput out")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    is_accurate = not args.values or accuracy(args.corpora, args.values, args.seed)
    is_fast = not args.traces or speed(args.corpora, args.traces, args.rounds)
    return int(not (is_accurate and is_fast))


if __name__ == "__main__":
    sys.exit(main())
