"""The commit that wrote format 1, taken from the repository's history and run as it was."""

import io
import os
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

from tests.support.environment import OFFLINE

FORMAT_1 = "5801f98"


def unpack_release(folder):
    archive = ["git", "archive", FORMAT_1, "otel_eval_forwarder", "tests/support", "tests/outbox"]
    done = subprocess.run(archive, cwd=Path(__file__).parents[2], capture_output=True, check=False)
    if done.returncode:
        pytest.skip(f"This checkout lacks commit {FORMAT_1}, so upgrading from it is not tested")
    with tarfile.open(fileobj=io.BytesIO(done.stdout)) as files:
        files.extractall(folder, filter="data")
    return folder


def released_python(folder):
    """A command line and the variables with which it imports the release, and not this checkout."""
    return [sys.executable, "-P"], {"PYTHONPATH": os.pathsep.join([str(folder), OFFLINE["PYTHONPATH"]])}
