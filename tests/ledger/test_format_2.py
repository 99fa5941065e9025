"""State that the release of format 2 wrote opens whole."""

import json
import os
import subprocess
from collections import Counter
from pathlib import Path

from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from otel_eval_forwarder.ledger import tables
from tests.standins.foundry import FaultyRun
from tests.support.commands import invoke
from tests.support.released import released_python

SETTINGS = {
    "evaluators": "coherence",
    "baseline_share": 1,
    "ingestion_delay_seconds": 0,
    "merge_grace_seconds": 0,
}
UNFINISHED = {"submitted": 2, "created": 2, "never created": 2, "chosen": 2, "pooled": 3, "open": 1}


def kept(old, new):
    """The part of `new` that has the keys of `old`, since a release may add keys."""
    if isinstance(old, dict) and isinstance(new, dict):
        return {key: kept(old[key], new[key]) for key in old if key in new}
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return [kept(*pair) for pair in zip(old, new, strict=True)]
    return new


def counts(rates):
    named = ("agent", "evaluator", "judge", "model", "rubric_version")
    return {
        tuple(map(rate.get, named)): (rate["n"], rate["valid"], rate["unanswered"], rate["mean_score"])
        for rate in rates
    }


def test_scores_reviews_and_findings_are_kept_and_no_unfinished_pick_is_billed_again(
    release_2, store_settings, start, foundry, time, tmp_path, capfd, monkeypatch
):
    (tmp_path / "rubrics.yaml").write_text("polite: The answer is polite.")
    given = store_settings | SETTINGS | {"rubrics_file": tmp_path / "rubrics.yaml"}
    python, env = released_python(release_2)
    script = [*python, Path(__file__).with_name("write_format_2.py"), json.dumps(given, default=str)]
    old = json.loads(subprocess.check_output(script, env=os.environ | env))
    for name, value in given.items():
        monkeypatch.setenv(f"EVAL_FORWARDER_{name.upper()}", str(value or ""))

    exported = invoke(capfd, "export", "--format", "agent", "--since", "3d").rows
    assert len(exported) == 60
    assert kept(old["export"], exported) == old["export"]
    rates = invoke(capfd, "results", "--json", "--since", "3d").rows
    assert len(counts(old["results"])) == 6
    assert kept(counts(old["results"]), counts(rates)) == counts(old["results"])
    assert old["findings"]
    found = invoke(capfd, "findings", "--all", "--json").rows
    assert {(f["id"], f["label"]) for f in found} == {(f["id"], f["label"]) for f in old["findings"]}
    # Format 2 had a finding for each evaluator that fails a kind. The oldest now speaks for them all.
    failing = [name for f in found if f["state"] == "open" for name in (f["evaluator"], *f["also_fails"])]
    assert sorted(failing, key=str) == sorted((f["evaluator"] for f in old["findings"]), key=str)

    time.now = old["now"]
    foundry.evals.update(old["evals"])
    foundry.runs.extend(FaultyRun(**run) for run in old["runs"])
    sidecar = start(**given)
    with sidecar.ledger.read() as db:
        context = MigrationContext.configure(db, opts={"compare_type": False})
        assert compare_metadata(context, tables.metadata) == []
    for name in ("selections", "picks", "contents", "decisions", "scores", "reviews"):
        assert len(sidecar.rows(tables.metadata.tables[name])) == old["rows"][name]

    sidecar.wait(10)
    sidecar.close_window()
    sidecar.forward_for(900, every=150)
    passed = Counter(row["agent"] for row in invoke(capfd, "export", "--verdict", "pass").rows)
    assert {agent: passed[agent] for agent in UNFINISHED} == UNFINISHED
    assert set(foundry.billed().values()) == {1}
