from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class TurnMark(_message.Message):
    __slots__ = ("turn",)
    class Turn(_message.Message):
        __slots__ = ("trace_id", "agents", "wrappers")
        TRACE_ID_FIELD_NUMBER: _ClassVar[int]
        AGENTS_FIELD_NUMBER: _ClassVar[int]
        WRAPPERS_FIELD_NUMBER: _ClassVar[int]
        trace_id: bytes
        agents: _containers.RepeatedScalarFieldContainer[bytes]
        wrappers: _containers.RepeatedScalarFieldContainer[bytes]
        def __init__(self, trace_id: _Optional[bytes] = ..., agents: _Optional[_Iterable[bytes]] = ..., wrappers: _Optional[_Iterable[bytes]] = ...) -> None: ...
    TURN_FIELD_NUMBER: _ClassVar[int]
    turn: TurnMark.Turn
    def __init__(self, turn: _Optional[_Union[TurnMark.Turn, _Mapping]] = ...) -> None: ...
