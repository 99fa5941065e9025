"""The ledger's schema, the same in SQLite and PostgreSQL. Times are Unix seconds; IDs are hex."""

from otel_eval_forwarder.ledger.tables import erasures, findings
from otel_eval_forwarder.ledger.tables.base import metadata, schema_version
from otel_eval_forwarder.ledger.tables.judging import batches, evals, evaluated
from otel_eval_forwarder.ledger.tables.sampling import memories
from otel_eval_forwarder.ledger.tables.scoring import scores
from otel_eval_forwarder.ledger.tables.selecting import (
    contents,
    decisions,
    label_counts,
    lineage,
    offers,
    pauses,
    pick_labels,
    picks,
    refusals,
    selections,
    shortlists,
    signals,
    spending,
)

__all__ = [
    "batches",
    "contents",
    "decisions",
    "erasures",
    "evals",
    "evaluated",
    "findings",
    "label_counts",
    "lineage",
    "memories",
    "metadata",
    "offers",
    "pauses",
    "pick_labels",
    "picks",
    "refusals",
    "schema_version",
    "scores",
    "selections",
    "shortlists",
    "signals",
    "spending",
]

VERSION = 3
