from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Candidate(_message.Message):
    __slots__ = ("turn_id", "fingerprint", "words", "context", "wording", "request", "spelling", "path", "size", "answer", "signals", "drawn", "complete_to", "screened", "subjects", "follows", "causes")
    TURN_ID_FIELD_NUMBER: _ClassVar[int]
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    WORDS_FIELD_NUMBER: _ClassVar[int]
    CONTEXT_FIELD_NUMBER: _ClassVar[int]
    WORDING_FIELD_NUMBER: _ClassVar[int]
    REQUEST_FIELD_NUMBER: _ClassVar[int]
    SPELLING_FIELD_NUMBER: _ClassVar[int]
    PATH_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    ANSWER_FIELD_NUMBER: _ClassVar[int]
    SIGNALS_FIELD_NUMBER: _ClassVar[int]
    DRAWN_FIELD_NUMBER: _ClassVar[int]
    COMPLETE_TO_FIELD_NUMBER: _ClassVar[int]
    SCREENED_FIELD_NUMBER: _ClassVar[int]
    SUBJECTS_FIELD_NUMBER: _ClassVar[int]
    FOLLOWS_FIELD_NUMBER: _ClassVar[int]
    CAUSES_FIELD_NUMBER: _ClassVar[int]
    turn_id: bytes
    fingerprint: int
    words: bytes
    context: bytes
    wording: int
    request: int
    spelling: float
    path: Path
    size: int
    answer: bytes
    signals: _containers.RepeatedScalarFieldContainer[float]
    drawn: int
    complete_to: int
    screened: float
    subjects: _containers.RepeatedScalarFieldContainer[int]
    follows: bytes
    causes: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, turn_id: _Optional[bytes] = ..., fingerprint: _Optional[int] = ..., words: _Optional[bytes] = ..., context: _Optional[bytes] = ..., wording: _Optional[int] = ..., request: _Optional[int] = ..., spelling: _Optional[float] = ..., path: _Optional[_Union[Path, _Mapping]] = ..., size: _Optional[int] = ..., answer: _Optional[bytes] = ..., signals: _Optional[_Iterable[float]] = ..., drawn: _Optional[int] = ..., complete_to: _Optional[int] = ..., screened: _Optional[float] = ..., subjects: _Optional[_Iterable[int]] = ..., follows: _Optional[bytes] = ..., causes: _Optional[_Iterable[int]] = ...) -> None: ...

class Path(_message.Message):
    __slots__ = ("tools", "tool_error", "length_class")
    TOOLS_FIELD_NUMBER: _ClassVar[int]
    TOOL_ERROR_FIELD_NUMBER: _ClassVar[int]
    LENGTH_CLASS_FIELD_NUMBER: _ClassVar[int]
    tools: _containers.RepeatedScalarFieldContainer[int]
    tool_error: bool
    length_class: int
    def __init__(self, tools: _Optional[_Iterable[int]] = ..., tool_error: _Optional[bool] = ..., length_class: _Optional[int] = ...) -> None: ...

class HashCounts(_message.Message):
    __slots__ = ("hashes", "counts")
    HASHES_FIELD_NUMBER: _ClassVar[int]
    COUNTS_FIELD_NUMBER: _ClassVar[int]
    hashes: bytes
    counts: bytes
    def __init__(self, hashes: _Optional[bytes] = ..., counts: _Optional[bytes] = ...) -> None: ...

class Learned(_message.Message):
    __slots__ = ("turns", "words", "repeats", "letter_pairs", "valid", "reference")
    TURNS_FIELD_NUMBER: _ClassVar[int]
    WORDS_FIELD_NUMBER: _ClassVar[int]
    REPEATS_FIELD_NUMBER: _ClassVar[int]
    LETTER_PAIRS_FIELD_NUMBER: _ClassVar[int]
    VALID_FIELD_NUMBER: _ClassVar[int]
    REFERENCE_FIELD_NUMBER: _ClassVar[int]
    turns: float
    words: HashCounts
    repeats: HashCounts
    letter_pairs: bytes
    valid: int
    reference: _containers.RepeatedCompositeFieldContainer[Candidate]
    def __init__(self, turns: _Optional[float] = ..., words: _Optional[_Union[HashCounts, _Mapping]] = ..., repeats: _Optional[_Union[HashCounts, _Mapping]] = ..., letter_pairs: _Optional[bytes] = ..., valid: _Optional[int] = ..., reference: _Optional[_Iterable[_Union[Candidate, _Mapping]]] = ...) -> None: ...

class PoolSnapshot(_message.Message):
    __slots__ = ("candidates", "learned", "complete_to")
    CANDIDATES_FIELD_NUMBER: _ClassVar[int]
    LEARNED_FIELD_NUMBER: _ClassVar[int]
    COMPLETE_TO_FIELD_NUMBER: _ClassVar[int]
    candidates: _containers.RepeatedCompositeFieldContainer[Candidate]
    learned: Learned
    complete_to: int
    def __init__(self, candidates: _Optional[_Iterable[_Union[Candidate, _Mapping]]] = ..., learned: _Optional[_Union[Learned, _Mapping]] = ..., complete_to: _Optional[int] = ...) -> None: ...

class ReferenceSample(_message.Message):
    __slots__ = ("valid", "turns")
    VALID_FIELD_NUMBER: _ClassVar[int]
    TURNS_FIELD_NUMBER: _ClassVar[int]
    valid: int
    turns: _containers.RepeatedCompositeFieldContainer[Candidate]
    def __init__(self, valid: _Optional[int] = ..., turns: _Optional[_Iterable[_Union[Candidate, _Mapping]]] = ...) -> None: ...

class Memory(_message.Message):
    __slots__ = ("selections",)
    class Picks(_message.Message):
        __slots__ = ("picks",)
        PICKS_FIELD_NUMBER: _ClassVar[int]
        picks: _containers.RepeatedCompositeFieldContainer[Candidate]
        def __init__(self, picks: _Optional[_Iterable[_Union[Candidate, _Mapping]]] = ...) -> None: ...
    SELECTIONS_FIELD_NUMBER: _ClassVar[int]
    selections: _containers.RepeatedCompositeFieldContainer[Memory.Picks]
    def __init__(self, selections: _Optional[_Iterable[_Union[Memory.Picks, _Mapping]]] = ...) -> None: ...

class Decision(_message.Message):
    __slots__ = ("turn_id", "kind", "reason", "distance", "nearest", "junk", "stands_for", "suspicion")
    TURN_ID_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    DISTANCE_FIELD_NUMBER: _ClassVar[int]
    NEAREST_FIELD_NUMBER: _ClassVar[int]
    JUNK_FIELD_NUMBER: _ClassVar[int]
    STANDS_FOR_FIELD_NUMBER: _ClassVar[int]
    SUSPICION_FIELD_NUMBER: _ClassVar[int]
    turn_id: bytes
    kind: str
    reason: str
    distance: float
    nearest: bytes
    junk: bool
    stands_for: float
    suspicion: Suspicion
    def __init__(self, turn_id: _Optional[bytes] = ..., kind: _Optional[str] = ..., reason: _Optional[str] = ..., distance: _Optional[float] = ..., nearest: _Optional[bytes] = ..., junk: _Optional[bool] = ..., stands_for: _Optional[float] = ..., suspicion: _Optional[_Union[Suspicion, _Mapping]] = ...) -> None: ...

class Suspicion(_message.Message):
    __slots__ = ("score", "causes", "like")
    SCORE_FIELD_NUMBER: _ClassVar[int]
    CAUSES_FIELD_NUMBER: _ClassVar[int]
    LIKE_FIELD_NUMBER: _ClassVar[int]
    score: float
    causes: _containers.RepeatedScalarFieldContainer[str]
    like: bytes
    def __init__(self, score: _Optional[float] = ..., causes: _Optional[_Iterable[str]] = ..., like: _Optional[bytes] = ...) -> None: ...
