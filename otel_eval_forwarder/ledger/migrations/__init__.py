"""Brings a ledger to the newest format.

`format_N.upgrade` leads from format N - 1 to N, and is never changed once released. All steps share the
caller's transaction, so a kill leaves either the old format or the newest.
"""

import uuid
from importlib import import_module

from sqlalchemy import Connection, inspect, select

from otel_eval_forwarder.kill_points import kill_point
from otel_eval_forwarder.ledger.tables import VERSION, lineage, metadata, schema_version


def format_of(db: Connection) -> int:
    """0 for an empty database."""
    if not inspect(db).has_table(schema_version.name):
        return 0
    return int(db.execute(select(schema_version.c.version)).scalar_one())


def migrate(db: Connection) -> None:
    """Call it under the write lock. Another process may have done it meanwhile."""
    found = format_of(db)
    if found >= VERSION:
        return
    if found:
        from alembic.migration import MigrationContext
        from alembic.operations import Operations

        for number in range(found + 1, VERSION + 1):
            import_module(f"{__name__}.format_{number}").upgrade(Operations(MigrationContext.configure(db)))
            kill_point("migrating the ledger")
    else:
        metadata.create_all(db)
    db.execute(schema_version.delete())
    db.execute(schema_version.insert().values(version=VERSION))
    if not db.scalar(select(lineage.c.id)):
        db.execute(lineage.insert().values(id=uuid.uuid4().hex))
