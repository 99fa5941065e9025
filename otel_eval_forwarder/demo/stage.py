"""A real `serve` process, with stand-ins for Foundry and Application Insights, all on loopback."""

import os
import shlex
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from otel_eval_forwarder.demo.bookshop import ADVISER_AGENT, flaw
from otel_eval_forwarder.demo.standins import DemoAppInsights, DemoFoundry
from otel_eval_forwarder.errors import ForwarderError
from otel_eval_forwarder.settings import PREFIX, Settings, load_settings
from otel_eval_forwarder.settings.environment import KNOWN
from otel_eval_forwarder.settings.types import Address

NOTICE = "Demo: Foundry and Application Insights are stand-ins. No model judged, and the scores are made up."
_PROGRAM = (sys.executable, "-m", "otel_eval_forwarder")
_PATIENCE_SECONDS = 120
_ACCESS = (f"{PREFIX}ADMIN_TOKEN", f"{PREFIX}ADMIN_HOSTS")  # They guard an address beyond loopback.
_SETTINGS = {
    "WINDOW_SECONDS": 2,
    "SETTLE_SECONDS": 0.2,
    "INGESTION_DELAY_SECONDS": 0,
    "POLL_SECONDS": 0.2,
    "EVALUATORS": "intent_resolution,violence",
    "AGENT_BUDGETS": f"{ADVISER_AGENT}=5",
    "DELIVER": "chosen",
    "DAILY_LIMIT": 2500,
    "INPUT_PRICE": 2.5,
    "OUTPUT_PRICE": 10,
    "PAGE_BANNER": NOTICE,
}


@dataclass(frozen=True)
class Stage:
    settings: Settings
    foundry: DemoFoundry
    insights: DemoAppInsights
    process: subprocess.Popen[bytes]
    log: Path
    variables: Mapping[str, str]
    """The environment that points a command at this sidecar and its stand-ins."""
    ignored: Sequence[str]
    """The names of the user's own variables that the demo leaves out."""

    def run(self, *arguments: str) -> subprocess.CompletedProcess[str]:
        """Runs one of the program's commands in the state directory, as a user would."""
        done = subprocess.run(
            [*_PROGRAM, *arguments],
            env=os.environ | self.variables | {"PYTHONUTF8": "1"},
            cwd=self.settings.state_dir,
            capture_output=True,
            encoding="utf-8",
        )
        if done.returncode:
            raise ForwarderError(f"The demo's `{arguments[0]}` failed: {done.stderr}")
        return done

    def shell_script(self) -> Path:
        """A file that a shell can source, after which its commands go to the demo."""
        lines = [f"unset {shlex.quote(name)}" for name in self.ignored]
        lines += [f"export {name}={shlex.quote(value)}" for name, value in self.variables.items()]
        path = self.settings.state_dir / "demo.env"
        path.write_text("\n".join(lines) + "\n")
        return path

    def wait_until(self, condition: Callable[[], bool]) -> None:
        latest = time.monotonic() + _PATIENCE_SECONDS
        while not condition():
            if self.process.poll() is not None or time.monotonic() > latest:
                raise ForwarderError(f"The demo's sidecar did not finish. Its log: {self.log.read_text()}")
            time.sleep(0.1)

    def next_window(self) -> None:
        seconds = self.settings.window_seconds
        time.sleep(seconds - time.time() % seconds)


@contextmanager
def stage(admin: Address | None) -> Iterator[Stage]:
    """The admin address is used if it is free. The user's other settings and credentials are left out."""
    access = {name: value for name, value in os.environ.items() if name.startswith(_ACCESS)} if admin else {}
    ignored = [
        name
        for name in os.environ
        if name in KNOWN or name.startswith((PREFIX, "AZURE_", "OTEL_")) or name.lower().endswith("_proxy")
    ]
    for name in ignored:
        del os.environ[name]
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="otel-eval-forwarder-demo-")))
        insights = stack.enter_context(DemoAppInsights())
        foundry = stack.enter_context(DemoFoundry(insights))
        foundry.flaw = flaw
        own = _SETTINGS | _addresses(admin) | {"STATE_DIR": folder}
        variables = (
            foundry.environment()
            | insights.environment()
            | access
            | {PREFIX + k: str(v) for k, v in own.items()}
        )
        log = folder / "serve.log"
        output = stack.enter_context(log.open("wb"))
        process = subprocess.Popen(
            [*_PROGRAM, "serve"], env=os.environ | variables, stdout=output, stderr=output, cwd=folder
        )
        stack.callback(process.wait)
        stack.callback(process.kill)
        running = Stage(load_settings(variables), foundry, insights, process, log, variables, ignored)
        running.wait_until(lambda: "Receiving OTLP" in log.read_text())
        yield running


def _addresses(admin: Address | None) -> dict[str, str]:
    with ExitStack() as stack:
        probes = {
            name: stack.enter_context(socket.create_server(("127.0.0.1", 0)))
            for name in ("GRPC", "HTTP", "ADMIN")
        }
        found = {f"{name}_ADDRESS": f"127.0.0.1:{probe.getsockname()[1]}" for name, probe in probes.items()}
        if admin:
            family = socket.AF_INET6 if ":" in admin.host else socket.AF_INET
            with suppress(OSError), socket.create_server((admin.host, admin.port), family=family):
                found["ADMIN_ADDRESS"] = str(admin)
        return found
