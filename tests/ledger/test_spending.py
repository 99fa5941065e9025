from otel_eval_forwarder.ledger.spending import Spent, spend, spent_on
from otel_eval_forwarder.model.windows import DAY_SECONDS


def test_days_and_dry_runs_keep_separate_accounts(ledger):
    with ledger.write() as db:
        spend(db, 10, traces=3)
        spend(db, DAY_SECONDS - 1, traces=2, tokens=7)
        spend(db, 10, traces=100, dry_run=True)
    with ledger.read() as db:
        assert spent_on(db, 0) == Spent(5, 7)
        assert spent_on(db, DAY_SECONDS) == Spent()
