"""What this replica has sent to Application Insights. Only IDs are kept, and only the newest."""

from collections.abc import Iterable, Mapping, Sequence

from otel_eval_forwarder.delivery.file import QueueFile

_REMEMBERED = 1_000_000  # Of spans, and of agent traces: about 100 MB together.


class SentSpans:
    """Application Insights keeps every copy that it gets, so no span here is sent again."""

    def __init__(self, file: QueueFile) -> None:
        self._file = file

    def among(self, digests: Sequence[int]) -> set[int]:
        return {
            row[0] for row in self._file.among("SELECT digest FROM sent_spans WHERE digest IN ({})", digests)
        }

    def with_many_agents(self, keys: Sequence[bytes]) -> set[bytes]:
        """The traces of which several agent spans were sent. A run that names one judges them all."""
        query = "SELECT agent_of FROM sent_spans WHERE agent_of IN ({}) GROUP BY 1 HAVING count(*) > 1"
        return {row[0] for row in self._file.among(query, keys)}

    def add(self, digests: Iterable[int], agents: Mapping[int, bytes]) -> None:
        """`agents` has the trace ID of each agent span, by its digest."""
        with self._file.transaction() as db:
            rows = ((digest, agents.get(digest)) for digest in digests)
            db.executemany("INSERT OR IGNORE INTO sent_spans VALUES (NULL, ?, ?)", rows)
            db.execute(
                "DELETE FROM sent_spans WHERE id <= (SELECT max(id) FROM sent_spans) - ?", (_REMEMBERED,)
            )


class Receipts:
    """How each agent trace's delivery ended: the cause of its rejection, or an empty text."""

    def __init__(self, file: QueueFile) -> None:
        self._file = file

    def of(self, keys: Sequence[bytes]) -> dict[bytes, str]:
        return dict(self._file.among("SELECT key, failure FROM receipts WHERE key IN ({})", keys))

    def add(self, failures: Mapping[bytes, str]) -> None:
        with self._file.transaction() as db:
            db.executemany("INSERT OR REPLACE INTO receipts VALUES (NULL, ?, ?)", failures.items())
            db.execute("DELETE FROM receipts WHERE id <= (SELECT max(id) FROM receipts) - ?", (_REMEMBERED,))
