"""A state directory never parts from its ledger unseen, since a new ledger would spend the day again."""

from pathlib import Path

from sqlalchemy import Connection, select
from sqlalchemy.dialects import postgresql

from otel_eval_forwarder.errors import ForwarderError
from otel_eval_forwarder.ledger.tables import lineage, metadata, schema_version, signals, spending
from otel_eval_forwarder.state import private_file

_FILE_NAME = "ledger.id"
_SLICE = 50  # Rows in memory at once. One may hold a turn's spans.


def lost(name: object, state_dir: Path) -> ForwarderError:
    return ForwarderError(
        f"{name} is empty, or is not the ledger that {state_dir} was used with, so the budgets "
        "would be spent again. Restore the ledger, or the setting that names it. To start anew, move the "
        "whole state directory away."
    )


def bind(db: Connection, name: object, state_dir: Path) -> None:
    """Refuse a ledger other than the one that the directory knows. Remember the first."""
    path, ids = private_file(state_dir, _FILE_NAME), set(db.scalars(select(lineage.c.id)))
    if not (known := path.read_text().strip()):
        path.write_text(min(ids))
    elif known not in ids:
        raise lost(name, state_dir)


def carry_over(source: Connection, target: Connection) -> None:
    """Add a ledger to one in PostgreSQL, once. Where both know a turn, the target's rows stay."""
    if set(source.scalars(select(lineage.c.id))) <= set(target.scalars(select(lineage.c.id))):
        return
    for table in metadata.sorted_tables:
        if table in (schema_version, signals):
            continue
        add = postgresql.insert(table)
        if table is spending:
            sums = {c.key: c + add.excluded[c.key] for c in table.c if not c.primary_key}
            add = add.on_conflict_do_update(index_elements=list(table.primary_key), set_=sums)
        else:
            add = add.on_conflict_do_nothing()
        for rows in source.execute(select(table)).partitions(_SLICE):
            target.execute(add, [dict(zip(table.c.keys(), row, strict=True)) for row in rows])
