from otel_eval_forwarder.records.v1 import sampling_pb2 as _sampling_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Shortlist(_message.Message):
    __slots__ = ("id", "agent", "window_start", "window_end", "flushed", "tallies", "pool", "corrections")
    ID_FIELD_NUMBER: _ClassVar[int]
    AGENT_FIELD_NUMBER: _ClassVar[int]
    WINDOW_START_FIELD_NUMBER: _ClassVar[int]
    WINDOW_END_FIELD_NUMBER: _ClassVar[int]
    FLUSHED_FIELD_NUMBER: _ClassVar[int]
    TALLIES_FIELD_NUMBER: _ClassVar[int]
    POOL_FIELD_NUMBER: _ClassVar[int]
    CORRECTIONS_FIELD_NUMBER: _ClassVar[int]
    id: str
    agent: str
    window_start: int
    window_end: int
    flushed: bool
    tallies: _containers.RepeatedCompositeFieldContainer[Tally]
    pool: _sampling_pb2.PoolSnapshot
    corrections: _containers.RepeatedCompositeFieldContainer[Tally]
    def __init__(self, id: _Optional[str] = ..., agent: _Optional[str] = ..., window_start: _Optional[int] = ..., window_end: _Optional[int] = ..., flushed: _Optional[bool] = ..., tallies: _Optional[_Iterable[_Union[Tally, _Mapping]]] = ..., pool: _Optional[_Union[_sampling_pb2.PoolSnapshot, _Mapping]] = ..., corrections: _Optional[_Iterable[_Union[Tally, _Mapping]]] = ...) -> None: ...

class Tally(_message.Message):
    __slots__ = ("outcome", "traces", "example", "hint", "version")
    OUTCOME_FIELD_NUMBER: _ClassVar[int]
    TRACES_FIELD_NUMBER: _ClassVar[int]
    EXAMPLE_FIELD_NUMBER: _ClassVar[int]
    HINT_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    outcome: str
    traces: int
    example: bytes
    hint: str
    version: str
    def __init__(self, outcome: _Optional[str] = ..., traces: _Optional[int] = ..., example: _Optional[bytes] = ..., hint: _Optional[str] = ..., version: _Optional[str] = ...) -> None: ...
