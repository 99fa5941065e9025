"""Damages recorded inputs in ways that still reach the code behind the outer syntax."""

import ast
import json
from functools import cache
from pathlib import Path

from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

import otel_eval_forwarder
from otel_eval_forwarder.files.formats import any_value

_ODD = [
    None,
    True,
    0,
    -1,
    2**63,
    10**30,
    1.5,
    1e308,
    "",
    " ",
    "\0",
    "é😀",
    "[",
    "{}",
    "0" * 32,
    [],
    {},
    [[]],
    [None],
    [{}],
]
_ODD_TEXT = [
    "NaN",
    "1e999",
    "9" * 5000,
    '"\\ud83d"',
    "[" * 400 + "]" * 400,
    "[" * 3000,
    "{'a': (1,)}",
    "f(" * 300,
]


@cache
def words(package):
    """The short strings of a package's source: the names and values that it looks for."""
    sources = (Path(otel_eval_forwarder.__file__).parent / package).rglob("*.py")
    nodes = (node for path in sources for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))))
    found = {node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)}
    return sorted(word for word in found if 0 < len(word) < 60 and " " not in word)


def damaged_bytes(data, rng):
    for _ in range(rng.randint(1, 4)):
        at, other = rng.randint(0, len(data)), rng.randint(0, len(data))
        put = rng.choice(
            [rng.randbytes(rng.randint(0, 2)), data[other : other + 40], rng.choice(_ODD_TEXT).encode()]
        )
        data = data[:at] + put + data[at + rng.randint(0, 2) :]
    return data[: rng.randint(0, len(data))] if rng.random() < 0.1 else data


def damaged_value(value, rng, known):
    """One change, somewhere inside it. A text that holds JSON is changed as JSON."""
    deeper = rng.random() < 0.88
    if isinstance(value, str) and deeper and value[:1] in ("[", "{"):
        try:
            return json.dumps(damaged_value(json.loads(value), rng, known))
        except (ValueError, RecursionError):
            return damaged_bytes(value.encode(), rng).decode(errors="replace")
    if isinstance(value, dict | list) and value and deeper:
        key, value = rng.choice(list(value) if isinstance(value, dict) else range(len(value))), value.copy()
        chance = rng.random()
        if chance < 0.85:
            value[key] = damaged_value(value[key], rng, known)
        elif chance < 0.9:
            del value[key]
        elif isinstance(value, dict):
            value[rng.choice(known)] = value.pop(key) if chance < 0.95 else rng.choice([value[key], *_ODD])
        else:
            value.insert(rng.randint(0, len(value)), value[key])
        return value
    name = rng.choice(known)
    others = [name, name, [value], {name: value}, json.dumps(value), repr(value), rng.choice(_ODD_TEXT)]
    return rng.choice(_ODD if rng.random() < 0.5 else others)


def damaged_document(data, rng, known):
    """As JSON if it starts with a document, and otherwise, or now and then, as bytes."""
    try:
        value, end = json.JSONDecoder().raw_decode(text := data.decode())
    except ValueError:
        return damaged_bytes(data, rng)
    for _ in range(rng.randint(1, 3)):
        value = damaged_value(value, rng, known)
    data = (json.dumps(value, indent=rng.choice([None, 2])) + text[end:]).encode()
    return damaged_bytes(data, rng) if rng.random() < 0.2 else data


def damaged_trace(spans, logs, rng, known):
    """Valid OTLP whose attributes, bodies, times and tree are wrong."""
    traces, events = ExportTraceServiceRequest.FromString(spans), ExportLogsServiceRequest.FromString(logs)
    members = [span for group in traces.resource_spans for scope in group.scope_spans for span in scope.spans]
    records = [
        each for group in events.resource_logs for scope in group.scope_logs for each in scope.log_records
    ]
    holders = [
        each for each in (*members, *records, *(e for s in members for e in s.events)) if each.attributes
    ]
    values = [pair.value for each in holders for pair in each.attributes] + [
        record.body for record in records
    ]
    for _ in range(rng.randint(1, 8) if holders else 0):
        chance, span, pair = rng.random(), rng.choice(members), rng.choice(rng.choice(holders).attributes)
        if chance < 0.7:  # Most of the reading is of the long values.
            (value,) = rng.choices(values, [min(each.ByteSize(), 300) + 1 for each in values])
            _replace(value, damaged_value(_plain(value), rng, known))
        elif chance < 0.8:
            pair.key = rng.choice(
                [rng.choice(known), pair.key.replace("0", rng.choice(["1", "-1", "²", "9" * 30]))]
            )
        elif chance < 0.88:
            span.attributes.add(key=rng.choice([pair.key, rng.choice(known)]), value=rng.choice(values))
        elif chance < 0.95:
            span.parent_span_id = rng.choice([b"", b"unknown!", rng.choice(members).span_id])
        else:
            span.end_time_unix_nano, span.status.code = rng.choice([0, 2**64 - 1]), rng.randint(0, 2)
    return traces.SerializeToString(), events.SerializeToString()


def _plain(value):
    match kind := value.WhichOneof("value"):
        case "array_value":
            return list(map(_plain, value.array_value.values))
        case "kvlist_value":
            return {pair.key: _plain(pair.value) for pair in value.kvlist_value.values}
        case None | "bytes_value":
            return None
    return getattr(value, kind)


def _replace(value, plain):
    try:
        value.CopyFrom(any_value(plain))
    except (ValueError, RecursionError):
        value.bytes_value = b"\xff"
