import gzip
import json
from collections import Counter

import pytest

from tests.receiver.clients import otlp_json
from tests.support.commands import invoke
from tests.support.sidecar import run
from tests.support.traffic import agent_span, child_span, export, trace_id

START = 1_800_000_000
SPANS = [agent_span(n, text="注文はどこですか" if n == 0 else None, end=START + n) for n in range(30)]
LINES = "".join(json.dumps(otlp_json([span]), ensure_ascii=False) + "\n" for span in SPANS)
FILES = {
    "json": json.dumps(otlp_json(SPANS)).encode(),
    "indented": b"\n" + json.dumps(otlp_json(SPANS), indent=2).encode(),
    "lines": LINES.encode(),
    "crlf and bom": LINES.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
    "powershell": LINES.encode("utf-16"),
    "with metrics": ('{"resourceMetrics":[]}\n' + LINES).encode(),
    "resent": (LINES + LINES).encode(),
    "gzip": gzip.compress(export(SPANS)),
    "joined exports": export(SPANS[:9]) + export(SPANS[9:]),
}


@pytest.fixture
def sample(tmp_path, capfd):
    def over(contents, *flags):
        paths = [tmp_path / f"{n}.otlp" for n in range(len(contents))]
        for path, content in zip(paths, contents, strict=True):
            path.write_bytes(content)
        return invoke(capfd, "sample", *paths, *flags)

    return over


@pytest.mark.parametrize("form", FILES)
def test_every_form_of_a_file_gives_the_same_picks(sample, form):
    flags = "--budget=10", "--all", "--json"
    expected = sample([export(SPANS)], *flags).rows
    assert Counter(row["chosen"] for row in expected) == {"baseline": 2, "diverse": 8, None: 20}
    assert sample([FILES[form]], *flags).rows == expected


def test_every_trace_has_an_outcome_and_a_reason(sample):
    spans = [agent_span(1, text="Hi"), agent_span(2, text="Hi"), agent_span(3, answer=""), child_span(4)]
    ran = sample([export(spans)], "--all", "--json")
    assert {row["trace_id"]: row["outcome"] for row in ran.rows} == {
        trace_id(1).hex(): "eligible",
        trace_id(2).hex(): "duplicate",
        trace_id(3).hex(): "no_response",
        trace_id(4).hex(): "no_agent_span",
    }
    assert all(row["why"] for row in ran.rows)
    assert "1 no_response:" in ran.err


def test_each_window_and_agent_has_its_own_budget(sample):
    other = [agent_span(100 + n, "other", end=START) for n in range(5)]
    ran = sample([export(SPANS), export(other)], "--budget=3", "--window-seconds=10", "--json")
    assert Counter((row["agent"], row["window_start"] - START) for row in ran.rows) == {
        ("support", 0): 3,
        ("support", 10): 3,
        ("support", 20): 3,
        ("other", 0): 3,
    }


def test_a_line_cut_short_costs_only_itself(sample):
    ran = sample([LINES.encode()[:-40]], "--all", "--json")
    assert len(ran.rows) == 29
    assert "line 30" in ran.err


@pytest.mark.parametrize(
    "content",
    [b"", b"[{}]", b"trace_id,text\n", b'{"spans": []}', export(SPANS)[:-5]],
)
def test_a_file_that_is_not_otlp_is_named(sample, content):
    ran = sample([content])
    assert (ran.status, ran.out, "0.otlp" in ran.err) == (1, "", True)


@pytest.mark.parametrize(("name", "cause"), [("absent", "No such file"), (".", "Is a directory")])
def test_an_unreadable_file_is_named(capfd, tmp_path, name, cause):
    ran = invoke(capfd, "sample", tmp_path / name)
    assert (ran.status, cause in ran.err) == (1, True)


def test_a_file_past_the_limit_is_refused_unread(capfd, tmp_path):
    with (tmp_path / "huge").open("wb") as huge:
        huge.truncate(2**30 + 1)
    assert "over 1 GiB" in invoke(capfd, "sample", tmp_path / "huge").err


def test_text_cannot_drive_the_terminal(sample):
    ran = sample([export([agent_span(1, text="[bold]hello\x1b[2J")])])
    assert "[bold]hello" in ran.out
    assert "\x1b" not in ran.out


def test_standard_input_is_read_and_a_narrow_encoding_can_be_printed_to():
    result = run("sample", "-", "--all", input=LINES, encoding="utf-8", env={"PYTHONIOENCODING": "ascii"})
    assert (result.returncode, result.stdout.count("support")) == (0, 30)
