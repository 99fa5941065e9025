"""Reads the files of traces that `sample` is given."""

import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from otel_eval_forwarder.cli.output import note, progress
from otel_eval_forwarder.errors import ForwarderError
from otel_eval_forwarder.intake.collection import Collection
from otel_eval_forwarder.otlp.bundles import Rejections
from otel_eval_forwarder.otlp.files import read_exports
from otel_eval_forwarder.settings import Settings

MAX_FILE_BYTES = 2**30  # A file is decoded in memory, which takes about three times its size.


def gather(files: Sequence[Path], settings: Settings) -> Mapping[bytes, bytes]:
    """Each trace's packed bundle, by its ID."""

    collection = Collection(settings)
    with progress() as bar:
        for path in bar.track(files, description="Reading"):
            rejections, skipped = Rejections(), list[str]()
            try:
                for fragments in read_exports(contents_of(path), rejections, skipped.append):
                    collection.add(fragments, rejections)
            except ForwarderError as error:
                raise ForwarderError(f"Cannot read {path}. {error}") from None
            if skipped:
                note(f"Warning: {path}: {len(skipped)} unreadable line(s) skipped. The first: {skipped[0]}")
            if rejections.count:
                note(f"Warning: {path}: {rejections.count} span(s) refused. {rejections.cause}")
    if not (bundles := collection.bundles()):
        raise ForwarderError(f"There is no usable span in {', '.join(map(str, files))}.")
    return bundles


def contents_of(path: Path) -> bytes:
    try:
        if str(path) == "-":
            data = sys.stdin.buffer.read(MAX_FILE_BYTES + 1)
        else:
            data = path.read_bytes() if path.stat().st_size <= MAX_FILE_BYTES else None
    except OSError as error:
        raise ForwarderError(f"{error.strerror}.") from None
    if data is None or len(data) > MAX_FILE_BYTES:
        raise ForwarderError("It is over 1 GiB. Split it: a trace may be spread over several files.")
    return data
