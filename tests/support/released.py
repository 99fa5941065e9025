"""The released commits, taken from the repository's history and run as they were."""

import io
import os
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

from tests.support.environment import OFFLINE

# By format: the commit, and the folder of its own test rig.
RELEASES = {1: ("5801f98", "tests/outbox"), 2: ("33e2ded", "tests/judging")}


def unpack_release(number, folder):
    commit, rig = RELEASES[number]
    archive = ["git", "archive", commit, "otel_eval_forwarder", "tests/support", rig]
    done = subprocess.run(archive, cwd=Path(__file__).parents[2], capture_output=True, check=False)
    if done.returncode:
        pytest.skip(f"This checkout lacks commit {commit}, so upgrading from it is not tested")
    with tarfile.open(fileobj=io.BytesIO(done.stdout)) as files:
        files.extractall(folder, filter="data")
    return folder


def released_python(folder):
    """A command line and the variables with which it imports the release, and not this checkout."""
    return [sys.executable, "-P"], {"PYTHONPATH": os.pathsep.join([str(folder), OFFLINE["PYTHONPATH"]])}
