import re

from tests.support.sidecar import run


def test_the_demo_beats_a_random_sample_and_says_what_is_made_up():
    result = run("demo", env={"EVAL_FORWARDER_BUDGET": "1", "FOUNDRY_MODEL_NAME": "the user's own"})
    assert result.returncode == 0, result.stderr
    chosen, drawn = re.search(r"covered: (\d+) by the sidecar, ([\d.]+) on average", result.stdout).groups()
    assert int(chosen) > float(drawn)
    assert "stand-ins" in result.stdout
    assert re.search(r"Repair made [1-9]\d* of its traces scorable", result.stdout)
    assert re.search(r"findings\nbookshop: .*\bgift card\b", result.stdout)
    assert "bookshop is worse in version 2 than in version 1" in result.stdout
    assert "No case of 3 fails. The candidate fixed 3 and broke none." in result.stdout
