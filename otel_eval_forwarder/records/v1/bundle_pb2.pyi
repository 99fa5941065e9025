from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Bundle(_message.Message):
    __slots__ = ("spans", "logs", "overflowed")
    SPANS_FIELD_NUMBER: _ClassVar[int]
    LOGS_FIELD_NUMBER: _ClassVar[int]
    OVERFLOWED_FIELD_NUMBER: _ClassVar[int]
    spans: _containers.RepeatedCompositeFieldContainer[ResourceGroup]
    logs: _containers.RepeatedCompositeFieldContainer[ResourceGroup]
    overflowed: bool
    def __init__(self, spans: _Optional[_Iterable[_Union[ResourceGroup, _Mapping]]] = ..., logs: _Optional[_Iterable[_Union[ResourceGroup, _Mapping]]] = ..., overflowed: _Optional[bool] = ...) -> None: ...

class ResourceGroup(_message.Message):
    __slots__ = ("resource", "scopes", "schema_url")
    RESOURCE_FIELD_NUMBER: _ClassVar[int]
    SCOPES_FIELD_NUMBER: _ClassVar[int]
    SCHEMA_URL_FIELD_NUMBER: _ClassVar[int]
    resource: bytes
    scopes: _containers.RepeatedCompositeFieldContainer[ScopeGroup]
    schema_url: bytes
    def __init__(self, resource: _Optional[bytes] = ..., scopes: _Optional[_Iterable[_Union[ScopeGroup, _Mapping]]] = ..., schema_url: _Optional[bytes] = ...) -> None: ...

class ScopeGroup(_message.Message):
    __slots__ = ("scope", "items", "schema_url")
    SCOPE_FIELD_NUMBER: _ClassVar[int]
    ITEMS_FIELD_NUMBER: _ClassVar[int]
    SCHEMA_URL_FIELD_NUMBER: _ClassVar[int]
    scope: bytes
    items: _containers.RepeatedScalarFieldContainer[bytes]
    schema_url: bytes
    def __init__(self, scope: _Optional[bytes] = ..., items: _Optional[_Iterable[bytes]] = ..., schema_url: _Optional[bytes] = ...) -> None: ...

class SpanIds(_message.Message):
    __slots__ = ("group",)
    class Group(_message.Message):
        __slots__ = ("scope",)
        SCOPE_FIELD_NUMBER: _ClassVar[int]
        scope: SpanIds.Scope
        def __init__(self, scope: _Optional[_Union[SpanIds.Scope, _Mapping]] = ...) -> None: ...
    class Scope(_message.Message):
        __slots__ = ("spans",)
        SPANS_FIELD_NUMBER: _ClassVar[int]
        spans: SpanIds.Columns
        def __init__(self, spans: _Optional[_Union[SpanIds.Columns, _Mapping]] = ...) -> None: ...
    class Columns(_message.Message):
        __slots__ = ("trace_ids", "span_ids")
        TRACE_IDS_FIELD_NUMBER: _ClassVar[int]
        SPAN_IDS_FIELD_NUMBER: _ClassVar[int]
        trace_ids: _containers.RepeatedScalarFieldContainer[bytes]
        span_ids: _containers.RepeatedScalarFieldContainer[bytes]
        def __init__(self, trace_ids: _Optional[_Iterable[bytes]] = ..., span_ids: _Optional[_Iterable[bytes]] = ...) -> None: ...
    GROUP_FIELD_NUMBER: _ClassVar[int]
    group: SpanIds.Group
    def __init__(self, group: _Optional[_Union[SpanIds.Group, _Mapping]] = ...) -> None: ...
