"""The one way from a trace's spans to its turns."""

import msgspec

from otel_eval_forwarder.traces.summary import Rules, Summary
from otel_eval_forwarder.traces.trace import is_complete, load
from otel_eval_forwarder.traces.validation import read


class TraceTurn(msgspec.Struct, gc=False):
    summary: Summary
    finished: bool
    """False while spans that would change it may yet come."""
    whole: bytes

    def bundle(self) -> bytes:
        """What to store of it. For a trace's only turn, the very bytes that were read."""
        return self.whole


def read_turns(trace_id: bytes, bundle: bytes, rules: Rules, first: bytes = b"") -> list[TraceTurn]:
    """Earliest first, and never none: a trace without a turn gives one refusal."""
    trace = load(trace_id, bundle)
    return [TraceTurn(read(trace, rules), is_complete(trace), bundle)]


def remainder(bundle: bytes, turns: list[TraceTurn]) -> bytes:
    """The spans and log records that belong to none of these turns, which were read from this bundle."""
    return b"" if turns else bundle
