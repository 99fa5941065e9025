from otel_eval_forwarder.records.v1 import sampling_pb2 as _sampling_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Shortlist(_message.Message):
    __slots__ = ("id", "agent", "window_start", "window_end", "flushed", "tallies", "pool", "corrections", "labels", "label_corrections", "format")
    ID_FIELD_NUMBER: _ClassVar[int]
    AGENT_FIELD_NUMBER: _ClassVar[int]
    WINDOW_START_FIELD_NUMBER: _ClassVar[int]
    WINDOW_END_FIELD_NUMBER: _ClassVar[int]
    FLUSHED_FIELD_NUMBER: _ClassVar[int]
    TALLIES_FIELD_NUMBER: _ClassVar[int]
    POOL_FIELD_NUMBER: _ClassVar[int]
    CORRECTIONS_FIELD_NUMBER: _ClassVar[int]
    LABELS_FIELD_NUMBER: _ClassVar[int]
    LABEL_CORRECTIONS_FIELD_NUMBER: _ClassVar[int]
    FORMAT_FIELD_NUMBER: _ClassVar[int]
    id: str
    agent: str
    window_start: int
    window_end: int
    flushed: bool
    tallies: _containers.RepeatedCompositeFieldContainer[Tally]
    pool: _sampling_pb2.PoolSnapshot
    corrections: _containers.RepeatedCompositeFieldContainer[Tally]
    labels: _containers.RepeatedCompositeFieldContainer[LabelCount]
    label_corrections: _containers.RepeatedCompositeFieldContainer[LabelCount]
    format: int
    def __init__(self, id: _Optional[str] = ..., agent: _Optional[str] = ..., window_start: _Optional[int] = ..., window_end: _Optional[int] = ..., flushed: _Optional[bool] = ..., tallies: _Optional[_Iterable[_Union[Tally, _Mapping]]] = ..., pool: _Optional[_Union[_sampling_pb2.PoolSnapshot, _Mapping]] = ..., corrections: _Optional[_Iterable[_Union[Tally, _Mapping]]] = ..., labels: _Optional[_Iterable[_Union[LabelCount, _Mapping]]] = ..., label_corrections: _Optional[_Iterable[_Union[LabelCount, _Mapping]]] = ..., format: _Optional[int] = ...) -> None: ...

class Tally(_message.Message):
    __slots__ = ("outcome", "traces", "example", "format_2_hint", "format_2_version", "hint_code", "hint_detail")
    OUTCOME_FIELD_NUMBER: _ClassVar[int]
    TRACES_FIELD_NUMBER: _ClassVar[int]
    EXAMPLE_FIELD_NUMBER: _ClassVar[int]
    FORMAT_2_HINT_FIELD_NUMBER: _ClassVar[int]
    FORMAT_2_VERSION_FIELD_NUMBER: _ClassVar[int]
    HINT_CODE_FIELD_NUMBER: _ClassVar[int]
    HINT_DETAIL_FIELD_NUMBER: _ClassVar[int]
    outcome: str
    traces: int
    example: bytes
    format_2_hint: str
    format_2_version: str
    hint_code: str
    hint_detail: str
    def __init__(self, outcome: _Optional[str] = ..., traces: _Optional[int] = ..., example: _Optional[bytes] = ..., format_2_hint: _Optional[str] = ..., format_2_version: _Optional[str] = ..., hint_code: _Optional[str] = ..., hint_detail: _Optional[str] = ...) -> None: ...

class LabelCount(_message.Message):
    __slots__ = ("name", "value", "turns", "valid", "unanswered", "weight", "valid_weight", "with_figures", "tool_errors", "cut_off", "seconds", "seconds_squared", "with_tokens", "tokens", "tokens_squared", "rated", "thumbs_down", "unread")
    NAME_FIELD_NUMBER: _ClassVar[int]
    VALUE_FIELD_NUMBER: _ClassVar[int]
    TURNS_FIELD_NUMBER: _ClassVar[int]
    VALID_FIELD_NUMBER: _ClassVar[int]
    UNANSWERED_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_FIELD_NUMBER: _ClassVar[int]
    VALID_WEIGHT_FIELD_NUMBER: _ClassVar[int]
    WITH_FIGURES_FIELD_NUMBER: _ClassVar[int]
    TOOL_ERRORS_FIELD_NUMBER: _ClassVar[int]
    CUT_OFF_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    SECONDS_SQUARED_FIELD_NUMBER: _ClassVar[int]
    WITH_TOKENS_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    TOKENS_SQUARED_FIELD_NUMBER: _ClassVar[int]
    RATED_FIELD_NUMBER: _ClassVar[int]
    THUMBS_DOWN_FIELD_NUMBER: _ClassVar[int]
    UNREAD_FIELD_NUMBER: _ClassVar[int]
    name: str
    value: str
    turns: int
    valid: int
    unanswered: int
    weight: float
    valid_weight: float
    with_figures: int
    tool_errors: int
    cut_off: int
    seconds: float
    seconds_squared: float
    with_tokens: int
    tokens: float
    tokens_squared: float
    rated: int
    thumbs_down: int
    unread: int
    def __init__(self, name: _Optional[str] = ..., value: _Optional[str] = ..., turns: _Optional[int] = ..., valid: _Optional[int] = ..., unanswered: _Optional[int] = ..., weight: _Optional[float] = ..., valid_weight: _Optional[float] = ..., with_figures: _Optional[int] = ..., tool_errors: _Optional[int] = ..., cut_off: _Optional[int] = ..., seconds: _Optional[float] = ..., seconds_squared: _Optional[float] = ..., with_tokens: _Optional[int] = ..., tokens: _Optional[float] = ..., tokens_squared: _Optional[float] = ..., rated: _Optional[int] = ..., thumbs_down: _Optional[int] = ..., unread: _Optional[int] = ...) -> None: ...
