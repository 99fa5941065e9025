"""Masks whole exports. It walks every field by reflection, and so knows no dialect and misses no place."""

import re
import threading
from bisect import bisect_right
from collections.abc import Sequence
from contextlib import nullcontext
from itertools import accumulate
from typing import Any

from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import DecodeError, Message
from opentelemetry.proto.common.v1.common_pb2 import AnyValue, InstrumentationScope, KeyValue
from opentelemetry.proto.logs.v1.logs_pb2 import LogRecord
from opentelemetry.proto.resource.v1.resource_pb2 import Resource
from zstandard import ZstdError

from otel_eval_forwarder.memory import turn_for
from otel_eval_forwarder.otlp.bundles import (
    Rejections,
    TooLargeError,
    UndecodableError,
    pack,
    set_utf8,
    unpack,
    unpacked_size,
    utf8_of,
)
from otel_eval_forwarder.otlp.signals import Signal
from otel_eval_forwarder.records.v1.bundle_pb2 import Bundle, ResourceGroup, ScopeGroup
from otel_eval_forwarder.records.v1.turn_pb2 import TurnMark
from otel_eval_forwarder.redaction import Redaction
from otel_eval_forwarder.redaction.addresses import EMAIL, IPV4, IPV6
from otel_eval_forwarder.redaction.credentials import SECRETS
from otel_eval_forwarder.redaction.detector import Detector
from otel_eval_forwarder.redaction.labels import MAX_LABEL, NAME_KEYS, VALUE_KEYS, key_words, nested_label
from otel_eval_forwarder.redaction.placeholders import Placeholders
from otel_eval_forwarder.redaction.team_file import load_team_rules
from otel_eval_forwarder.redaction.texts import Finder, TextMasker
from otel_eval_forwarder.settings import Settings

_NUMBER_KINDS = frozenset({"iban", "card", "ssn", "phone"})
_LARGE_INTEGER_SIGN = r"[\x05-\x0b]\x18[\x80-\xff]{3}"  # An AnyValue's `int_value` of 2**21 or more.
# Attributes that group turns get the same placeholder in every trace.
_GROUPING = r"(?i:.*(?:agent|conversation|session|thread)[._]?(?:id|name|version))"
_QUICK_BYTES = 4 * 2**20  # A larger export would keep the others waiting for too long.
_UNMASKABLE = "What is not valid protobuf, or has text that is not UTF-8, cannot be masked."


class Redactor(Redaction):
    """Any thread may use it."""

    def __init__(self, settings: Settings, key: bytes) -> None:
        team = load_team_rules(settings.redact_file)
        longest_parts = (max(name.encode().split(b"*"), key=len) for name in team.dropped)
        signs = ["(?i)" + "".join(rf"\x{byte:02x}" for byte in part) for part in longest_parts]
        if team.detectors or not _NUMBER_KINDS.isdisjoint(settings.redact):
            signs.append(_LARGE_INTEGER_SIGN)
        self._finder = Finder(_built_in_detectors(settings), team.detectors, signs)
        self._texts = TextMasker(self._finder, Placeholders(key))
        self._walking = threading.Lock()
        names = (".*".join(map(re.escape, name.split("*"))) for name in team.dropped)
        self._dropped = re.compile("|".join(names) or "(?!)", re.IGNORECASE | re.DOTALL)
        grouped_by = *settings.agent_key_attributes, *settings.label_attributes
        self._grouping = re.compile("|".join([_GROUPING, *map(re.escape, grouped_by)]))

    def text(self, text: str, trace_id: bytes = b"") -> str:
        masked = self._texts.mask(text.encode(errors="replace"), "", trace_id)
        return masked.decode() if masked else text

    def stored(self, packed: bytes, signal: Signal = Signal.TRACES) -> bytes:
        """A bundle that can't be decoded can't be masked, so nothing of it is given out."""
        try:
            with turn_for(unpacked_size(packed)):
                masked = self.export(signal, content := unpack(packed), Rejections())
                return packed if masked is content else pack(masked + _turn_mark(content))
        except (TooLargeError, UndecodableError):
            return pack(b"")
        except ZstdError:
            return packed  # Nobody can unpack it, and whoever tries reports that.

    def export(self, signal: Signal, export: bytes, rejections: Rejections) -> bytes:
        try:
            request = Bundle.FromString(export)
        except DecodeError:
            raise UndecodableError(f"The body is not an OTLP protobuf export of {signal}.") from None
        walk = _Walk(self._finder, self._texts, self._dropped, self._grouping, rejections)
        # RE2 lets go of the GIL at each search, so two walks at once would mostly switch threads.
        with self._walking if len(export) <= _QUICK_BYTES else nullcontext():
            walk.groups(request.spans, signal.item_type)
            walk.groups(request.logs, LogRecord)
        request.DiscardUnknownFields()
        is_masked = walk.changes or (request.ByteSize() < len(export) and self._finder.has_sign(export))
        return request.SerializeToString() if is_masked else export


def _built_in_detectors(settings: Settings) -> list[Detector]:
    known = [*SECRETS, EMAIL, IPV6, IPV4]
    if not _NUMBER_KINDS.isdisjoint(settings.redact):  # Their libraries are loaded only when needed.
        from otel_eval_forwarder.redaction.numbers import CARD, IBAN, SSN, phone_detector

        known += [IBAN, CARD, SSN, phone_detector(settings.redact_phone_regions)]
    return [detector for detector in known if detector.kind in settings.redact]


def _turn_mark(bundle: bytes) -> bytes:
    """What follows a stored turn's spans. It holds only IDs, and masking drops it as an unknown field."""
    mark = TurnMark.FromString(bundle)
    mark.DiscardUnknownFields()
    return mark.SerializeToString()


class _Walk:
    """One pass over one export, which it changes in place."""

    def __init__(
        self,
        finder: Finder,
        texts: TextMasker,
        dropped: re.Pattern[str],
        grouping: re.Pattern[str],
        rejections: Rejections,
    ) -> None:
        self._finder, self._texts, self._rejections = finder, texts, rejections
        self._dropped, self._grouping = dropped, grouping
        self._clean_names: set[str] = set()  # Spans share their keys and names.
        self.changes = 0

    def groups(self, groups: Sequence[ResourceGroup], item_type: type[Message]) -> None:
        for group in groups:
            is_valid = self._header(group, "resource", Resource)
            for scope in group.scopes:
                if self._header(scope, "scope", InstrumentationScope) and is_valid:
                    self._items(scope, item_type)
                else:
                    self._rejections.add(_UNMASKABLE, len(scope.items))
                    scope.ClearField("items")

    def _header(self, group: ResourceGroup | ScopeGroup, field: str, kind: type[Message]) -> bool:
        header = getattr(group, field)
        if not self._finder.has_sign(header + group.schema_url):
            return True
        group.schema_url = self._masked(group.schema_url, "", b"") or group.schema_url
        masked = self._encoded(header, kind)
        setattr(group, field, masked or b"")
        return masked is not None

    def _items(self, scope: ScopeGroup, item_type: type[Message]) -> None:
        items = scope.items
        for index in reversed(self._with_sign(items[:])):
            if (masked := self._encoded(item := items[index], item_type)) is None:
                self._rejections.add(_UNMASKABLE)
                del scope.items[index]
            elif masked is not item:
                scope.items[index] = masked

    def _with_sign(self, items: list[bytes]) -> list[int]:
        """The indices of the items that may hold something to mask, from one search of them all."""
        cursor, ends, found = self._finder.cursor(b"".join(items)), list(accumulate(map(len, items))), []
        while (index := bisect_right(ends, cursor.place)) < len(ends):
            found.append(index)
            cursor.passes_sign(ends[index])
        return found

    def _encoded(self, data: bytes, kind: type[Message]) -> bytes | None:
        before = self.changes
        try:
            message = kind.FromString(data)
        except DecodeError:
            self.changes += 1
            return None
        message.DiscardUnknownFields()
        self._message(message, getattr(message, "trace_id", b""))
        # A field of a later OTLP was not walked, nor was the first of two copies of a field.
        self.changes += self.changes == before and message.ByteSize() < len(data)
        return message.SerializeToString() if self.changes > before else data

    def _message(self, message: Message, trace_id: bytes) -> None:
        for field, value in message.ListFields():
            if field.type == FieldDescriptor.TYPE_STRING:
                if field.is_repeated:
                    value[:] = [self._name(one, trace_id) for one in value]
                elif value not in self._clean_names:
                    setattr(message, field.name, self._name(value, trace_id))
            elif not (kind := field.message_type):
                continue
            elif kind is KeyValue.DESCRIPTOR:
                self._attributes(value, "", trace_id)
            elif kind is AnyValue.DESCRIPTOR:
                self._value(value, "", trace_id)
            else:
                for child in value if field.is_repeated else [value]:
                    self._message(child, trace_id)

    def _attributes(self, attributes: Any, outer: str, trace_id: bytes) -> None:
        listed, pair_names = attributes[:], None
        for index in reversed(range(len(listed))):
            key = (attribute := listed[index]).key
            if key not in self._clean_names:
                attribute.key = self._name(key, trace_id)
            if self._dropped.fullmatch(key):
                del attributes[index]
                self.changes += 1
                continue
            label = nested_label(outer, key[-MAX_LABEL:])
            prefix, _, last = key.rpartition(".")
            if key_words(last[-MAX_LABEL:]) in VALUE_KEYS:
                pair_names = self._pair_names(listed) if pair_names is None else pair_names
                label = pair_names.get(prefix, label)
            self._value(attribute.value, label, b"" if self._grouping.fullmatch(key) else trace_id)

    def _pair_names(self, attributes: Sequence[KeyValue]) -> dict[str, str]:
        """The labels that attributes such as `name` or `headers.0.name` give, by their keys' prefixes."""
        named = ((one.key.rpartition("."), one.value) for one in attributes)
        names = (
            (prefix, value.string_value) for (prefix, _, last), value in named if last.lower() in NAME_KEYS
        )
        return {
            prefix: name for prefix, name in names if len(name) <= MAX_LABEL and self._finder.is_label(name)
        }

    def _value(self, value: AnyValue, label: str, trace_id: bytes) -> None:
        match value.WhichOneof("value"):
            case "string_value":
                if masked := self._masked(utf8_of(value), label, trace_id):
                    set_utf8(value, masked)
            case "bytes_value":
                if not _is_binary(data := value.bytes_value):
                    value.bytes_value = self._masked(data, label, trace_id) or data
            case "kvlist_value":
                self._attributes(value.kvlist_value.values, label, trace_id)
            case "array_value":
                self._array(value.array_value.values, label, trace_id)
            case "int_value":
                if masked := self._texts.mask_number(b"%d" % value.int_value, label, trace_id):
                    value.string_value = masked.decode()
                    self.changes += 1

    def _array(self, values: Sequence[AnyValue], label: str, trace_id: bytes) -> None:
        """An element after a flag, as in `process.command_args`, has that flag as its label."""
        flag = ""
        for one in values:
            self._value(one, flag or label, trace_id)
            text = one.string_value if one.ByteSize() <= MAX_LABEL else ""
            flag = text if text.startswith("-") and "=" not in text else ""

    def _name(self, name: str, trace_id: bytes) -> str:
        if masked := self._masked(name.encode(), "", trace_id):
            return masked.decode()
        self._clean_names.add(name)
        return name

    def _masked(self, text: bytes, label: str, trace_id: bytes) -> bytes | None:
        masked = self._texts.mask(text, label, trace_id)
        self.changes += masked is not None
        return masked


def _is_binary(data: bytes) -> bool:
    """Whether it is a picture or the like, in which a chance match would only do damage."""
    return b"\0" in data and len(data.decode(errors="ignore").encode()) < len(data)
