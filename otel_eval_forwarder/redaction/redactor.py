"""Masks whole exports. It walks every field by reflection, and so knows no dialect and misses no place."""

import re
import threading
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any

from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import DecodeError, Message
from opentelemetry.proto.common.v1.common_pb2 import AnyValue, InstrumentationScope, KeyValue
from opentelemetry.proto.logs.v1.logs_pb2 import LogRecord
from opentelemetry.proto.metrics.v1.metrics_pb2 import Metric
from opentelemetry.proto.resource.v1.resource_pb2 import Resource
from opentelemetry.proto.trace.v1.trace_pb2 import Span

from otel_eval_forwarder.otlp.bundles import Rejections, UndecodableError, pack, unpack
from otel_eval_forwarder.otlp.signals import Signal
from otel_eval_forwarder.records.v1.bundle_pb2 import Bundle, ResourceGroup, ScopeGroup
from otel_eval_forwarder.redaction import Redaction
from otel_eval_forwarder.redaction.addresses import EMAIL, IPV4, IPV6
from otel_eval_forwarder.redaction.credentials import SECRETS
from otel_eval_forwarder.redaction.numbers import CARD, IBAN, SSN, phone_detector
from otel_eval_forwarder.redaction.placeholders import Placeholders
from otel_eval_forwarder.redaction.team_file import load_team_rules
from otel_eval_forwarder.redaction.texts import Finder, TextMasker
from otel_eval_forwarder.settings import Settings

_ITEM_TYPES: dict[Signal, type[Message]] = {
    Signal.TRACES: Span,
    Signal.LOGS: LogRecord,
    Signal.METRICS: Metric,
}
_LARGE_INTEGER_SIGN = r"[\x05-\x0b]\x18[\x80-\xff]{3}"  # An AnyValue's `int_value` of 2**21 or more.
# Attributes that group turns get the same placeholder in every trace.
_GROUPING = r"(?i:.*(?:agent|conversation|session|thread)[._]?(?:id|name|version))"
_QUICK_BYTES = 4 * 2**20  # A larger export would keep the others waiting for too long.
_UNMASKABLE = "What is not valid protobuf, or has text that is not UTF-8, cannot be masked."


class Redactor(Redaction):
    """Any thread may use it."""

    def __init__(self, settings: Settings, key: bytes) -> None:
        known = (*SECRETS, EMAIL, IPV6, IPV4, IBAN, CARD, SSN, phone_detector(settings.redact_phone_regions))
        built_in = [detector for detector in known if detector.kind in settings.redact]
        team = load_team_rules(settings.redact_file)
        dropped = team.dropped
        longest_parts = (max(name.encode().split(b"*"), key=len) for name in dropped)
        signs = ["(?i)" + "".join(rf"\x{byte:02x}" for byte in part) for part in longest_parts]
        self._finder = Finder(built_in, team.detectors, [_LARGE_INTEGER_SIGN, *signs])
        self._placeholders = Placeholders(key)
        self._walking = threading.Lock()
        names = (".*".join(map(re.escape, name.split("*"))) for name in dropped)
        self._dropped = re.compile("|".join(names) or "(?!)", re.IGNORECASE | re.DOTALL)
        grouped_by = *settings.agent_key_attributes, *settings.label_attributes
        self._grouping = re.compile("|".join([_GROUPING, *map(re.escape, grouped_by)]))

    def text(self, text: str, trace_id: bytes = b"") -> str:
        return TextMasker(self._finder, self._placeholders).mask(text, "", trace_id)

    def bundles(self, packed: Mapping[bytes, bytes]) -> Mapping[bytes, bytes]:
        return {
            key: pack(self.export(Signal.TRACES, unpack(one), Rejections())) for key, one in packed.items()
        }

    def export(self, signal: Signal, export: bytes, rejections: Rejections) -> bytes:
        try:
            request = Bundle.FromString(export)
        except DecodeError:
            raise UndecodableError(f"The body is not an OTLP protobuf export of {signal}.") from None
        walk = _Walk(self._finder, self._placeholders, self._dropped, self._grouping, rejections)
        # RE2 lets go of the GIL at each search, so two walks at once would mostly switch threads.
        with self._walking if len(export) <= _QUICK_BYTES else nullcontext():
            walk.groups(request.spans, _ITEM_TYPES[signal])
            walk.groups(request.logs, LogRecord)
        request.DiscardUnknownFields()
        masked = request.SerializeToString()
        is_partly_unread = len(masked) < len(export)
        return masked if walk.changes or (is_partly_unread and self._finder.is_suspect(export)) else export


class _Walk:
    """One pass over one export, which it changes in place."""

    def __init__(
        self,
        finder: Finder,
        placeholders: Placeholders,
        dropped: re.Pattern[str],
        grouping: re.Pattern[str],
        rejections: Rejections,
    ) -> None:
        self._finder, self._dropped, self._grouping, self._rejections = finder, dropped, grouping, rejections
        self._texts = TextMasker(finder, placeholders)
        self._clean: set[bytes | str] = set()  # Attributes and names, which spans share.
        self.changes = 0

    def groups(self, groups: Sequence[ResourceGroup], item_type: type[Message]) -> None:
        for group in groups:
            is_sound = self._header(group, "resource", Resource)
            for scope in group.scopes:
                if self._header(scope, "scope", InstrumentationScope) and is_sound:
                    self._items(scope, item_type)
                else:
                    self._rejections.add(_UNMASKABLE, len(scope.items))
                    scope.ClearField("items")

    def _header(self, group: ResourceGroup | ScopeGroup, field: str, kind: type[Message]) -> bool:
        header = getattr(group, field)
        if not self._finder.is_suspect(header + group.schema_url):
            return True
        group.schema_url = self._bytes(group.schema_url, "", b"")
        masked = self._encoded(header, kind)
        setattr(group, field, masked or b"")
        return masked is not None

    def _items(self, scope: ScopeGroup, item_type: type[Message]) -> None:
        items = scope.items[:]
        for index in reversed(self._finder.suspects(items)):
            if (masked := self._encoded(items[index], item_type)) is None:
                self._rejections.add(_UNMASKABLE)
                del scope.items[index]
            elif masked is not items[index]:
                scope.items[index] = masked

    def _encoded(self, data: bytes, kind: type[Message]) -> bytes | None:
        before = self.changes
        try:
            message = kind.FromString(data)
        except DecodeError:
            self.changes += 1
            return None
        self._message(message, getattr(message, "trace_id", b""))
        message.DiscardUnknownFields()
        masked = message.SerializeToString()
        # A field of a later OTLP was not walked, nor was the first of two copies of a field.
        self.changes += len(masked) < len(data)
        return masked if self.changes > before else data

    def _message(self, message: Message, trace_id: bytes) -> None:
        for field, value in message.ListFields():
            if field.type == FieldDescriptor.TYPE_STRING:
                if field.is_repeated:
                    value[:] = [self._name(one, trace_id) for one in value]
                elif value not in self._clean:
                    setattr(message, field.name, self._name(value, trace_id))
            elif not (kind := field.message_type):
                continue
            elif kind is KeyValue.DESCRIPTOR:
                self._attributes(value, trace_id)
            elif kind is AnyValue.DESCRIPTOR:
                self._value(value, "", trace_id)
            else:
                for child in value if field.is_repeated else [value]:
                    self._message(child, trace_id)

    def _attributes(self, attributes: Any, trace_id: bytes) -> None:
        for attribute in attributes[:]:
            if (data := attribute.SerializeToString()) in self._clean:
                continue
            if not self._finder.is_suspect(data):
                self._clean.add(data)
            elif self._dropped.fullmatch(key := attribute.key):
                attributes.remove(attribute)
                self.changes += 1
            else:
                before = self.changes
                attribute.key = self._name(key, trace_id)
                self._value(attribute.value, key, b"" if self._grouping.fullmatch(key) else trace_id)
                if self.changes == before:
                    self._clean.add(data)

    def _value(self, value: AnyValue, key: str, trace_id: bytes) -> None:
        match value.WhichOneof("value"):
            case "string_value":
                value.string_value = self._text(value.string_value, key, trace_id)
            case "bytes_value":
                value.bytes_value = self._bytes(value.bytes_value, key, trace_id)
            case "kvlist_value":
                self._attributes(value.kvlist_value.values, trace_id)
            case "array_value":
                for one in value.array_value.values:
                    self._value(one, key, trace_id)
            case "int_value":
                number = str(value.int_value)
                if (masked := self._texts.mask_number(number, key, trace_id)) != number:
                    value.string_value = masked
                    self.changes += 1

    def _name(self, name: str, trace_id: bytes) -> str:
        if name in self._clean:
            return name
        if (masked := self._text(name, "", trace_id)) == name:
            self._clean.add(name)
        return masked

    def _bytes(self, data: bytes, key: str, trace_id: bytes) -> bytes:
        text = data.decode(errors="surrogateescape")
        if "\0" in text and text.encode(errors="replace") != data:
            return data  # A picture or the like, in which a chance match would only do damage.
        return self._text(text, key, trace_id).encode(errors="surrogateescape")

    def _text(self, text: str, key: str, trace_id: bytes) -> str:
        masked = self._texts.mask(text, key, trace_id)
        self.changes += masked != text
        return masked
