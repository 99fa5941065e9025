"""The manual names only what exists, and its commands work."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import typer

from otel_eval_forwarder import metrics
from otel_eval_forwarder.cli import app
from otel_eval_forwarder.settings import load_settings
from otel_eval_forwarder.settings.environment import KNOWN
from tests.docs.reference import DOCS, PAGES, metrics_page
from tests.standins.appinsights import AppInsightsStandIn
from tests.standins.foundry import FoundryStandIn
from tests.standins.model import MODEL, ModelStandIn
from tests.support.commands import invoke
from tests.support.sidecar import Sidecar, until
from tests.support.traffic import traces

ROOT = DOCS.parent
MANUAL = {path: path.read_text(encoding="utf-8") for path in [ROOT / "README.md", *sorted(DOCS.glob("*.md"))]}
every_page = pytest.mark.parametrize("path", MANUAL, ids=lambda path: path.name)


def shell_lines(text):
    blocks = re.findall(r"```sh\n(.*?)```", text, re.DOTALL)
    return [line for block in blocks for line in block.replace("\\\n", " ").splitlines()]


def anchors(path):
    headings = re.findall(r"^#+ (.*)", MANUAL.get(path, ""), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("name", PAGES)
def test_the_reference_is_that_of_the_declarations(name):
    assert MANUAL[DOCS / name] == PAGES[name](), "run `make docs`"


@every_page
def test_links_lead_somewhere(path):
    prose = re.sub(r"`[^`\n]*`", "", MANUAL[path])
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        linked = (path.parent / target).resolve() if target else path
        assert linked.exists(), target
        assert not anchor or anchor in anchors(linked), anchor


def test_the_readme_lists_every_page():
    assert [
        page.name for page in DOCS.glob("*.md") if f"(docs/{page.name})" not in MANUAL[ROOT / "README.md"]
    ] == []


@every_page
def test_settings_metrics_and_make_targets_exist(path):
    text = MANUAL[path]
    assert set(re.findall(r"EVAL_FORWARDER_[A-Z_]+", text)) <= KNOWN
    assert {*re.findall(rf"\b{metrics.PREFIX}(\w+)", text)} <= {*re.findall(r"`(\w+)", metrics_page())}
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    assert set(re.findall(r"(?:`|^)make ([\w-]+)", text, re.MULTILINE)) <= set(targets)


@every_page
def test_exported_settings_load(path):
    pairs = [
        shlex.split(line)[1].split("=", 1) for line in shell_lines(MANUAL[path]) if line.startswith("export ")
    ]
    given = {name: value for name, value in pairs if name in KNOWN and not name.endswith("_FILE")}
    assert load_settings(given) != load_settings({}) or not given


@every_page
def test_commands_parse(path):
    for line in shell_lines(MANUAL[path]):
        if found := re.search(r"(?:^|\s)otel-eval-forwarder ([a-z][^|>#&']*)", line):
            command, words = typer.main.get_command(app), shlex.split(found[1])
            while hasattr(command, "commands"):
                command = command.commands[words.pop(0)]
            flags = {
                flag for parameter in command.params for flag in parameter.opts + parameter.secondary_opts
            }
            assert {word.partition("=")[0] for word in words if word.startswith("--")} <= flags, line


def test_no_summary_in_the_help_is_cut(capfd):
    assert not re.search(r"\w\.\.\.$", invoke(capfd, "--help").out, re.MULTILINE)


def test_the_readme_s_way_to_a_score_without_azure(capfd, monkeypatch):
    section = MANUAL[ROOT / "README.md"].partition("## Get a real score")[2].partition("\n## ")[0]
    *exports, command = map(shlex.split, shell_lines(section))
    monkeypatch.chdir(ROOT)
    with ModelStandIn() as model:
        for _, pair in exports:
            monkeypatch.setenv(*pair.split("=", 1))
        monkeypatch.setenv("EVAL_FORWARDER_JUDGE_URL", model.url)
        monkeypatch.setenv("EVAL_FORWARDER_JUDGE_MODEL", MODEL)
        assert re.search(r"intent_resolution\b.*\bpass", invoke(capfd, *command[1:]).out)


def test_the_readme_s_way_to_a_first_score(tmp_path):
    section = MANUAL[ROOT / "README.md"].partition("## Connect a Foundry project")[2].partition("\n## ")[0]
    commands = [line for line in shell_lines(section) if line.startswith("otel-eval-forwarder")]
    with AppInsightsStandIn() as insights, FoundryStandIn(insights) as foundry:
        sidecar = Sidecar(tmp_path, foundry.environment() | insights.environment(), deliver="chosen")
        env = (
            os.environ
            | sidecar.env
            | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
        )
        try:
            for line in commands:
                if " serve" in line:
                    sidecar.start().send(traces(range(30)))
                    continue
                if " results" in line:
                    until(lambda: sidecar.metric("picks", state="scored") == 25)
                done = subprocess.run(line, shell=True, env=env, capture_output=True, text=True, timeout=120)
                assert done.returncode == 0, done.stdout + done.stderr
        finally:
            sidecar.kill()
    assert "intent_resolution" in done.stdout
