"""The aggregation stage: turns each summary into a `Candidate`, and counts its words in the vocabulary.

A candidate holds hashes only: the tokens of the request, of the conversation before it and of the answer,
and the turn's *path*, which is its tools, whether one failed, and its length. Two turns are exact duplicates
when their request, earlier conversation and path are all the same.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import repeat

import numpy as np
from xxhash import xxh3_64_hexdigest, xxh3_64_intdigest, xxh32_intdigest

from otel_eval_forwarder.model.findings import ANSWER, CUT_OFF, TOOL_ERROR, Cause
from otel_eval_forwarder.model.labels import TOOL, Labels
from otel_eval_forwarder.records.v1.sampling_pb2 import Candidate, Path
from otel_eval_forwarder.sampling.hashes import Floats, HashRows, pack_hashes
from otel_eval_forwarder.sampling.learner import SIGNALS, Screen, signals_of, warnings_of
from otel_eval_forwarder.sampling.reasons import Feature
from otel_eval_forwarder.sampling.tokens import Tokens, count_pairs, plausibility, tokenize
from otel_eval_forwarder.sampling.tuning import TUNING
from otel_eval_forwarder.sampling.vocabulary import Vocabulary
from otel_eval_forwarder.turns.summary import Summary

# Both ends of a long request are read, since the question comes before or after what was pasted with it.
_TEXT_END = 4000
_CONTEXT = 1000
# An answer that goes wrong mostly shows it in how it opens or closes.
_ANSWER_END = 300
# The most tokens and tools that a candidate keeps, which hold it to about a kilobyte.
_MOST_WORDS, _MOST_CONTEXT, _MOST_TOOLS, _MOST_ANSWER, _MOST_FOLLOWS = 64, 32, 16, 96, 64
# A chunk fits the processor's cache, and makes the result depend little on the caller's batch size.
_CHUNK_TURNS, _CHUNK_CHARACTERS = 512, 100_000
# Spelling is learned from words seen this often. Keyboard mash is rarer, and a template's words commoner.
_TEACHES_FROM, _TEACHES_TO = 3, 50


@dataclass(frozen=True)
class Aggregated:
    """A batch of turns. Most never become candidates, so `candidates` makes their records on demand."""

    summaries: Sequence[Summary]
    fingerprints: list[int]
    unusualness: list[float]
    """From 0 to 1: a cheap guess at how much each turn would add to a pool."""
    words: list[bytes]
    context: list[bytes]
    wordings: list[int]
    requests: list[int]
    spelling: Floats
    paths: list[bytes]

    def screened(self, screen: Screen) -> Floats:
        if not screen.reads_words:
            return screen.scores(self.fingerprints, warnings_of(self.summaries), [])
        tools = {path: pack_hashes(Path.FromString(path).tools) for path in set(self.paths)}
        called = HashRows.unpack([tools[path] for path in self.paths])
        channels = [_answers(self.summaries), HashRows.unpack(self.words), called]
        return screen.scores(self.fingerprints, signals_of(self.summaries), channels)

    def candidates(self, indices: Sequence[int]) -> Iterator[Candidate]:
        if not (summaries := [self.summaries[index] for index in indices]):
            return
        answers, signals = _answers(summaries).pack(), signals_of(summaries).tolist()
        follows = _some_tokens([summary.earlier_requests for summary in summaries], _MOST_FOLLOWS).pack()
        for index, summary, answer, own, earlier in zip(
            indices, summaries, answers, signals, follows, strict=True
        ):
            causes = [*summary.labels, *((TOOL_ERROR, tool) for tool in summary.failed_tools)]
            ids = {summary.turn_id.hex(), summary.trace_id.hex(), summary.conversation_id, summary.user_id}
            yield Candidate(
                turn_id=summary.turn_id,
                fingerprint=self.fingerprints[index],
                words=self.words[index],
                context=self.context[index],
                wording=self.wordings[index],
                request=self.requests[index],
                spelling=self.spelling[index],
                path=Path.FromString(self.paths[index]),
                answer=answer,
                signals=own,
                subjects=sorted(map(subject_hash, ids - {""})),
                follows=earlier,
                causes=map(cause_hash, causes),
            )


def describe(summary: Summary) -> Candidate:
    """The candidate record of a turn that went through no pool, such as a requested one."""
    return next(aggregate([summary], Vocabulary()).candidates([0]))


def subject_hash(name: str) -> int:
    return xxh32_intdigest(name.lower().encode("utf-8", "surrogatepass"))


def cause_hash(cause: Cause) -> int:
    return xxh32_intdigest("\0".join(cause).encode("utf-8", "surrogatepass"))


def causes_of(turn: Candidate, labels: Labels) -> list[Cause]:
    """What may explain a turn's failure. A candidate has only hashes, so the caller names its labels."""
    errors = [(TOOL_ERROR, value) for name, value in labels if name == TOOL]
    causes = [*labels, *(error for error in errors if cause_hash(error) in turn.causes)]
    if turn.path.tool_error:
        causes.append((TOOL_ERROR, ""))
    if turn.signals and turn.signals[SIGNALS.index(Feature.CUT_OFF)]:
        causes.append((CUT_OFF, ""))
    return [*causes, (ANSWER, xxh3_64_hexdigest(turn.answer))] if turn.answer else causes


def chunks(summaries: Sequence[Summary]) -> Iterator[slice]:
    start = characters = 0
    for end, summary in enumerate(summaries, 1):
        characters += len(summary.user_text) + len(summary.earlier_text)
        if end - start == _CHUNK_TURNS or characters >= _CHUNK_CHARACTERS or end == len(summaries):
            yield slice(start, end)
            start, characters = end, 0


def aggregate(summaries: Sequence[Summary], vocabulary: Vocabulary) -> Aggregated:
    count = len(summaries)
    vocabulary.turns += count
    tokens = tokenize([_ends(summary.user_text, _TEXT_END) for summary in summaries])
    words = HashRows.of_sets(tokens.hashes, tokens.owners, count)
    counts = vocabulary.words.add(words.hashes)
    context, novel_context = _context(summaries, vocabulary)
    packed = words.pack()
    paths = _paths(summaries)

    wordings = list(map(xxh32_intdigest, packed))
    requests = [xxh32_intdigest(b"/" + c + p, w) for w, c, p in zip(wordings, context, paths, strict=True)]
    repeats = np.array(wordings + requests + list(map(xxh32_intdigest, paths, repeat(1))), np.uint32)
    same_wording, _, same_path = vocabulary.repeats.add(repeats).reshape(3, count)
    spelling = _spell(tokens, words, counts - same_wording[words.owners] + 1, vocabulary)

    novelty = words.sum(vocabulary.novelty(words, counts)) * (spelling > TUNING.misspelt)
    unusualness = np.maximum.reduce([novelty, novel_context, vocabulary.rarity(same_path) ** 2])
    if max(map(len, packed)) > 4 * _MOST_WORDS:
        packed = _rarest(words, counts, vocabulary, _MOST_WORDS).pack()
    fingerprints = [_fingerprint(summary, path) for summary, path in zip(summaries, paths, strict=True)]
    return Aggregated(
        summaries, fingerprints, unusualness.tolist(), packed, context, wordings, requests, spelling, paths
    )


def _ends(text: str, end: int) -> str:
    return text if len(text) <= 2 * end else f"{text[:end]} {text[-end:]}"


def _answers(summaries: Sequence[Summary]) -> HashRows:
    return _some_tokens([_ends(summary.answer, _ANSWER_END) for summary in summaries], _MOST_ANSWER)


def _some_tokens(texts: Sequence[str], most: int) -> HashRows:
    """Each text's tokens. A long text keeps its lowest hashes, so similar texts keep the same ones."""
    tokens = tokenize(texts)
    rows = HashRows.of_sets(tokens.hashes, tokens.owners, len(texts))
    return rows.where(np.arange(len(rows.hashes)) - rows.bounds()[rows.owners] < most)


def _fingerprint(summary: Summary, path: bytes) -> int:
    text = f"{summary.user_text}\0{summary.earlier_text}\0"
    return xxh3_64_intdigest(text.encode("utf-8", "surrogatepass") + path)


def _paths(summaries: Sequence[Summary]) -> list[bytes]:
    fields = [(summary.tools, summary.tool_error, summary.steps) for summary in summaries]
    paths = {one: _path(*one) for one in set(fields)}
    return [paths[one] for one in fields]


def _path(calls: tuple[str, ...], tool_error: bool, steps: int) -> bytes:
    tools = list(dict.fromkeys(calls))[:_MOST_TOOLS]
    return Path(
        tools=[xxh32_intdigest(name.encode("utf-8", "surrogatepass")) for name in tools],
        tool_error=tool_error,
        length_class=(steps >> 2).bit_length(),  # 0 for up to 3 steps, 1 for up to 7, and so on.
    ).SerializeToString()


def _context(summaries: Sequence[Summary], vocabulary: Vocabulary) -> tuple[list[bytes], Floats]:
    """The tokens of what came before each turn, and their novelty."""
    texts = [summary.earlier_text[-_CONTEXT:] for summary in summaries]
    if not any(texts):
        return [b""] * len(texts), np.zeros(len(texts))
    tokens = tokenize(texts)
    # Counted apart from the user text's, or each turn would make its own words look common.
    rows = HashRows.of_sets(tokens.hashes ^ np.uint32(0x9E3779B8), tokens.owners, len(texts))
    counts = vocabulary.words.add(rows.hashes)
    return _rarest(rows, counts, vocabulary, _MOST_CONTEXT).pack(), rows.sum(vocabulary.novelty(rows, counts))


def _rarest(rows: HashRows, counts: Floats, vocabulary: Vocabulary, most: int) -> HashRows:
    """Keep at most `most` tokens of each row. Rare ones are favoured, and similar texts keep the same."""
    lots = rows.hashes / 2**32 / (vocabulary.rarity(counts) ** 3 + 1e-9)
    order = np.argsort(rows.owners + lots / (lots + 1))
    keep = np.empty(len(order), bool)
    keep[order] = np.arange(len(order)) - rows.bounds()[rows.owners] < most
    return rows.where(keep)


def _spell(tokens: Tokens, words: HashRows, counts: Floats, vocabulary: Vocabulary) -> Floats:
    """Learn spelling from shared words, and score each text's rare words. `counts` leaves out copies."""
    rare = max(_TEACHES_FROM, vocabulary.turns / 1000)
    wanted = words.where(counts < max(_TEACHES_TO, rare))
    if not len(wanted.hashes):
        return np.zeros(words.count)
    keys = words.owners << 32 | words.hashes
    each = counts[keys.searchsorted(tokens.owners << 32 | tokens.hashes)]
    vocabulary.letter_pairs += count_pairs(tokens, (each >= _TEACHES_FROM) & (each < _TEACHES_TO))
    return plausibility(tokens, each < rare, vocabulary.letter_pairs, words.count)
