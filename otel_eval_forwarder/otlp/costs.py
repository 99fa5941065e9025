"""Tells what decoding would cost, without decoding.

Bytes are a poor measure of that. An empty event or a small row is a few bytes as sent, and a hundred once
decoded. So exports and traces are also limited in their number of values.
"""

from functools import cache
from typing import cast

from google.protobuf.descriptor import Descriptor

from otel_eval_forwarder.otlp.bundles import TooLargeError, UndecodableError
from otel_eval_forwarder.otlp.signals import Signal

MAX_MESSAGES = 1_000_000  # An attribute is two, so a Collector's batch of 8,192 spans may have 60 on each.
MAX_JSON_VALUES = 2 * MAX_MESSAGES  # In JSON an attribute is two objects and two commas.
MAX_JSON_ITEM_VALUES = 200_000  # An item is decoded whole, into Python's objects.

_JSON_MARKS = b"{[,"
_CONTROLS = bytes(range(0x20))
_CHUNK_BYTES = 2**20
_VARINT, _FIXED_64, _DELIMITED, _FIXED_32 = 0, 1, 2, 5  # Protobuf's wire types.


def _all_but(kept: bytes) -> bytes:
    return bytes(range(256)).translate(None, kept)


_NO_CONTROL, _NO_MARK = _all_but(_CONTROLS), _all_but(_JSON_MARKS)
_NO_SIGN_OF_VALUE = _all_but(_CONTROLS + _JSON_MARKS)


def values_in(bundle: bytes) -> int:
    """Estimate, from above, the protobuf messages in a bundle and the JSON values in its texts.

    A small message has a control byte for its length, and a JSON value follows a bracket or a comma.
    """
    return len(bundle.translate(None, _NO_SIGN_OF_VALUE))


def check_protobuf(signal: Signal, export: bytes) -> None:
    """Raise `TooLargeError` for an export of too many messages. Only one that may be so is walked."""
    if len(export) <= 2 * MAX_MESSAGES or len(export.translate(None, _NO_CONTROL)) <= MAX_MESSAGES:
        return
    if _holds_more(export, cast(Descriptor, signal.request_type.DESCRIPTOR), MAX_MESSAGES):
        raise TooLargeError(
            f"An export may hold {MAX_MESSAGES:,} spans, events, attributes and values in all. "
            "Send smaller batches."
        )


def _holds_more(data: bytes, root: Descriptor, most: int) -> bool:
    """Whether it has more messages than that. The rest of a broken one is skipped, as protobuf stops too."""
    waiting, count = [(root, 0, len(data))], 0
    while waiting:
        kind, place, end = waiting.pop()
        inner = _message_fields(kind)
        while place < end:
            tag, place = _varint(data, place, end)
            if (wire := tag & 7) in (_FIXED_64, _FIXED_32):
                place += 8 if wire == _FIXED_64 else 4
            elif wire in (_VARINT, _DELIMITED):
                number, place = _varint(data, place, end)
                start, place = place, place + (number if wire == _DELIMITED else 0)
                if wire == _DELIMITED and (message := inner.get(tag >> 3)) and place <= end:
                    if (count := count + 1) > most:
                        return True
                    waiting += [(message, start, place)] if number else []
    return False


@cache
def _message_fields(kind: Descriptor) -> dict[int, Descriptor | None]:
    return {field.number: field.message_type for field in kind.fields}


def _varint(data: bytes, place: int, end: int) -> tuple[int, int]:
    if place < end and data[place] < 0x80:
        return data[place], place + 1
    number = 0
    for shift, byte in enumerate(data[place : min(end, place + 10)]):
        number |= (byte & 0x7F) << 7 * shift
        if byte < 0x80:
            return number, place + shift + 1
    return 0, end


def check_json(document: bytes) -> None:
    if _has_more_values(document, MAX_JSON_VALUES):
        raise TooLargeError(f"An export may hold {MAX_JSON_VALUES:,} JSON values. Send smaller batches.")


def check_json_item(item: bytes) -> None:
    if _has_more_values(item, MAX_JSON_ITEM_VALUES):
        raise UndecodableError(f"A span or log record may hold {MAX_JSON_ITEM_VALUES:,} JSON values.")


def _has_more_values(document: bytes, most: int) -> bool:
    """Counts the brackets and commas that are outside strings."""
    if len(document) <= most or len(document.translate(None, _NO_MARK)) <= most:
        return False
    unescaped, in_string = document.replace(b"\\\\", b"").replace(b'\\"', b""), 0
    for start in range(0, len(unescaped), _CHUNK_BYTES):
        parts = unescaped[start : start + _CHUNK_BYTES].split(b'"')
        if (most := most - len(b"".join(parts[in_string::2]).translate(None, _NO_MARK))) < 0:
            return True
        in_string ^= (len(parts) - 1) % 2
    return False
