"""Each target makes one input from a random generator, and raises only if the product is at fault."""

import gzip
import json
from contextlib import suppress
from functools import cache

import msgspec
import zstandard

from otel_eval_forwarder.appinsights.spans import outgoing
from otel_eval_forwarder.errors import ForwarderError
from otel_eval_forwarder.files.insights import InsightsRows
from otel_eval_forwarder.files.loader import FileReader
from otel_eval_forwarder.otlp.bundles import Rejections, pack, split
from otel_eval_forwarder.otlp.json_encoding import to_protobuf
from otel_eval_forwarder.otlp.signals import Signal
from otel_eval_forwarder.turns.reader import read_turns
from otel_eval_forwarder.turns.repair import judged_copy
from otel_eval_forwarder.turns.row_formats import agent_row, chat_row, evaluation_row
from otel_eval_forwarder.turns.stored import stored_turn
from otel_eval_forwarder.turns.summary import Rules
from tests.fuzz.mutations import damaged_bytes, damaged_document, damaged_trace, words
from tests.turns.captures import CAPTURES, FOLDER
from tests.turns.instrumentations import RECORDINGS
from tests.turns.retrievals import CHAINS
from tests.turns.test_cases import EXPECTED, exports_of

RULES = Rules(delivering=True, model_calls_as_turns=True)
_SMALL = 30_000  # Larger inputs reach no more code, and are slow.


@cache
def _seeds(pattern):
    paths = sorted(path for path in FOLDER.parent.glob(pattern) if path.name != "expected.json")
    return [path.read_bytes() for path in paths if path.stat().st_size < _SMALL]


@cache
def _traces():
    recorded = [
        (each.export(Signal.TRACES), each.export(Signal.LOGS)) for each in (CAPTURES | RECORDINGS).values()
    ]
    reported = [(exports_of(name)[Signal.TRACES], exports_of(name)[Signal.LOGS]) for name in EXPECTED]
    reported += [(chain, b"") for chain in CHAINS.values()]
    return [pair for pair in recorded + reported if 0 < len(pair[0]) < _SMALL]


def otlp_json(rng):
    """Whatever is accepted is binary OTLP."""
    document = damaged_document(rng.choice(_seeds("cases/*.json") + _seeds("*/*/*.json")), rng, words("otlp"))
    signal = Signal.LOGS if b"resourceLogs" in document else Signal.TRACES
    try:
        export = to_protobuf(signal, document, Rejections())
    except ForwarderError:
        return "refused"
    return "read" if split(signal, export, Rejections()) else "empty"


def files(rng):
    data = damaged_document(rng.choice(_seeds("files/*")), rng, words("files"))
    for _ in range(rng.choice([0, 0, 0, 1, 2])):
        data = rng.choice([gzip.compress, zstandard.compress, lambda part: len(part).to_bytes(4) + part])(
            data
        )
        data = damaged_bytes(data, rng) if rng.random() < 0.3 else data
    try:
        exports = [*FileReader(rows := InsightsRows()).exports(data), *rows.exports(lambda warning: None)]
    except ForwarderError:
        return "refused"
    return _read(exports)


def dialects(rng):
    spans, logs = damaged_trace(*rng.choice(_traces()), rng, words("turns"))
    return _read([(Signal.TRACES, spans), (Signal.LOGS, logs)])


def _read(exports):
    """Every turn gets an outcome, and every valid one can be written out for each judge."""
    bundles, result = {}, "empty"
    with suppress(ForwarderError):
        for fragment in (fragment for export in exports for fragment in split(*export, Rejections())):
            bundles[fragment.trace_id] = bundles.get(fragment.trace_id, b"") + fragment.bundle
    for turn in (
        turn for trace_id, bundle in bundles.items() for turn in read_turns(trace_id, bundle, RULES)
    ):
        summary = turn.summary
        "".join([summary.agent, summary.user_text, summary.answer, summary.hint]).encode()
        whole = stored_turn(summary.turn_id, pack(turn.bundle()))
        outgoing(judged_copy(summary.turn_id, turn.bundle(), RULES), RULES.max_content)
        if summary.outcome == "eligible":
            json.loads(msgspec.json.encode([agent_row(whole), evaluation_row(whole), chat_row(whole)]))
            result = "read"
    return result


TARGETS = {"otlp_json": otlp_json, "files": files, "dialects": dialects}
