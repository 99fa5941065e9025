from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class SpanView(_message.Message):
    __slots__ = ("span_id", "trace_state", "parent_span_id", "name", "kind", "start", "end", "attributes", "events", "status", "flags")
    class AttributesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: ValueView
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[ValueView, _Mapping]] = ...) -> None: ...
    SPAN_ID_FIELD_NUMBER: _ClassVar[int]
    TRACE_STATE_FIELD_NUMBER: _ClassVar[int]
    PARENT_SPAN_ID_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    END_FIELD_NUMBER: _ClassVar[int]
    ATTRIBUTES_FIELD_NUMBER: _ClassVar[int]
    EVENTS_FIELD_NUMBER: _ClassVar[int]
    STATUS_FIELD_NUMBER: _ClassVar[int]
    FLAGS_FIELD_NUMBER: _ClassVar[int]
    span_id: bytes
    trace_state: bytes
    parent_span_id: bytes
    name: str
    kind: int
    start: int
    end: int
    attributes: _containers.MessageMap[str, ValueView]
    events: _containers.RepeatedCompositeFieldContainer[EventView]
    status: StatusView
    flags: int
    def __init__(self, span_id: _Optional[bytes] = ..., trace_state: _Optional[bytes] = ..., parent_span_id: _Optional[bytes] = ..., name: _Optional[str] = ..., kind: _Optional[int] = ..., start: _Optional[int] = ..., end: _Optional[int] = ..., attributes: _Optional[_Mapping[str, ValueView]] = ..., events: _Optional[_Iterable[_Union[EventView, _Mapping]]] = ..., status: _Optional[_Union[StatusView, _Mapping]] = ..., flags: _Optional[int] = ...) -> None: ...

class EventView(_message.Message):
    __slots__ = ("name", "attributes")
    class AttributesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: ValueView
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[ValueView, _Mapping]] = ...) -> None: ...
    NAME_FIELD_NUMBER: _ClassVar[int]
    ATTRIBUTES_FIELD_NUMBER: _ClassVar[int]
    name: str
    attributes: _containers.MessageMap[str, ValueView]
    def __init__(self, name: _Optional[str] = ..., attributes: _Optional[_Mapping[str, ValueView]] = ...) -> None: ...

class StatusView(_message.Message):
    __slots__ = ("message", "code")
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    CODE_FIELD_NUMBER: _ClassVar[int]
    message: str
    code: int
    def __init__(self, message: _Optional[str] = ..., code: _Optional[int] = ...) -> None: ...

class LogView(_message.Message):
    __slots__ = ("time", "body", "attributes", "span_id", "observed_time", "event_name")
    class AttributesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: ValueView
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[ValueView, _Mapping]] = ...) -> None: ...
    TIME_FIELD_NUMBER: _ClassVar[int]
    BODY_FIELD_NUMBER: _ClassVar[int]
    ATTRIBUTES_FIELD_NUMBER: _ClassVar[int]
    SPAN_ID_FIELD_NUMBER: _ClassVar[int]
    OBSERVED_TIME_FIELD_NUMBER: _ClassVar[int]
    EVENT_NAME_FIELD_NUMBER: _ClassVar[int]
    time: int
    body: ValueView
    attributes: _containers.MessageMap[str, ValueView]
    span_id: bytes
    observed_time: int
    event_name: str
    def __init__(self, time: _Optional[int] = ..., body: _Optional[_Union[ValueView, _Mapping]] = ..., attributes: _Optional[_Mapping[str, ValueView]] = ..., span_id: _Optional[bytes] = ..., observed_time: _Optional[int] = ..., event_name: _Optional[str] = ...) -> None: ...

class ResourceView(_message.Message):
    __slots__ = ("attributes",)
    class AttributesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: ValueView
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[ValueView, _Mapping]] = ...) -> None: ...
    ATTRIBUTES_FIELD_NUMBER: _ClassVar[int]
    attributes: _containers.MessageMap[str, ValueView]
    def __init__(self, attributes: _Optional[_Mapping[str, ValueView]] = ...) -> None: ...

class ValueView(_message.Message):
    __slots__ = ("text", "flag", "integer", "number", "items", "fields", "data")
    class Items(_message.Message):
        __slots__ = ("values",)
        VALUES_FIELD_NUMBER: _ClassVar[int]
        values: _containers.RepeatedCompositeFieldContainer[ValueView]
        def __init__(self, values: _Optional[_Iterable[_Union[ValueView, _Mapping]]] = ...) -> None: ...
    class Fields(_message.Message):
        __slots__ = ("values",)
        class Field(_message.Message):
            __slots__ = ("key", "value")
            KEY_FIELD_NUMBER: _ClassVar[int]
            VALUE_FIELD_NUMBER: _ClassVar[int]
            key: str
            value: ValueView
            def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[ValueView, _Mapping]] = ...) -> None: ...
        VALUES_FIELD_NUMBER: _ClassVar[int]
        values: _containers.RepeatedCompositeFieldContainer[ValueView.Fields.Field]
        def __init__(self, values: _Optional[_Iterable[_Union[ValueView.Fields.Field, _Mapping]]] = ...) -> None: ...
    TEXT_FIELD_NUMBER: _ClassVar[int]
    FLAG_FIELD_NUMBER: _ClassVar[int]
    INTEGER_FIELD_NUMBER: _ClassVar[int]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    ITEMS_FIELD_NUMBER: _ClassVar[int]
    FIELDS_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    text: str
    flag: bool
    integer: int
    number: float
    items: ValueView.Items
    fields: ValueView.Fields
    data: bytes
    def __init__(self, text: _Optional[str] = ..., flag: _Optional[bool] = ..., integer: _Optional[int] = ..., number: _Optional[float] = ..., items: _Optional[_Union[ValueView.Items, _Mapping]] = ..., fields: _Optional[_Union[ValueView.Fields, _Mapping]] = ..., data: _Optional[bytes] = ...) -> None: ...
