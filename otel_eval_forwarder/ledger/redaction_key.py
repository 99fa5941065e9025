"""The key from which placeholders are made, unless a setting gives one.

A purge finds a masked user ID by masking it again, so a fleet needs one key. Each replica keeps a copy,
with which it can start while PostgreSQL is away.
"""

import logging
import secrets
from functools import partial

from sqlalchemy import select

from otel_eval_forwarder.errors import StoreUnavailableError
from otel_eval_forwarder.ledger.database import Ledger
from otel_eval_forwarder.ledger.tables import redaction_keys
from otel_eval_forwarder.redaction import Redaction, open_redaction
from otel_eval_forwarder.settings import PREFIX, Settings
from otel_eval_forwarder.state import private_file

log = logging.getLogger(__name__)

_FILE_NAME = "redaction.key"


def redaction_for(settings: Settings, ledger: Ledger) -> Redaction:
    """The redaction for what is to be stored. The ledger masks what is read with the same."""
    redaction = open_redaction(settings, partial(_stored_key, settings, ledger))
    ledger.mask_with(lambda: redaction)
    return redaction


def known_keys(settings: Settings, ledger: Ledger) -> set[str]:
    """Every key with which something stored may have been masked."""
    with ledger.read() as db:
        keys = set(db.scalars(select(redaction_keys.c.key)))
    return keys | ({settings.redact_key.get_secret_value()} if settings.redact_key else set())


def _stored_key(settings: Settings, ledger: Ledger) -> bytes:
    path = private_file(settings.state_dir, _FILE_NAME)
    copy = path.read_text().strip()
    key = copy or secrets.token_hex()
    try:
        with ledger.write() as db:
            known = list(db.scalars(select(redaction_keys.c.key).order_by(redaction_keys.c.place)))
            if key not in known and (copy or not known):
                db.execute(redaction_keys.insert().values(key=key, place=len(known)))
        key = known[0] if known else key
    except StoreUnavailableError:
        if not copy:
            log.warning(
                "This replica masks with a key of its own. Until it is restarted, `purge` cannot find the "
                "IDs that it masks. %sREDACT_KEY avoids that.",
                PREFIX,
            )
    if key != copy:
        path.write_text(key)
    return key.encode()
