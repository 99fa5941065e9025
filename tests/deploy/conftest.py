import os
import shutil
import subprocess

import pytest

from tests.deploy.files import DEPLOY


@pytest.fixture(scope="session")
def tool(tmp_path_factory):
    """Runs a validator, in a way that needs no cluster, engine or network, and returns its output."""
    home = tmp_path_factory.mktemp("home")
    environment = {
        "PATH": os.environ["PATH"],
        "HOME": str(home),
        "KUBECONFIG": os.devnull,
        "DOCKER_HOST": f"unix://{home}/no-engine.sock",
        "DOTNET_CLI_TELEMETRY_OPTOUT": "1",
    } | {name: os.environ[name] for name in ("CONDA_PREFIX", "DOTNET_ROOT") if name in os.environ}

    def run(program, *arguments):
        if not shutil.which(program):
            pytest.skip(f"{program} is not on PATH; see .ci/tools")
        command = [program, *arguments]
        done = subprocess.run(command, cwd=DEPLOY, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done

    return run
