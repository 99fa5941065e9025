import gzip
import json
import subprocess
import sys
from collections import Counter

import pytest

from otel_eval_forwarder.otlp.signals import Signal
from tests.receiver.clients import otlp_json
from tests.standins.foundry import FoundryStandIn
from tests.support.commands import invoke
from tests.support.sidecar import run
from tests.support.traffic import agent_span, child_span, export, trace_id
from tests.turns.captures import CAPTURES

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


def test_logs_alone_are_no_traces(sample):
    ran = sample([CAPTURES["google-adk/event_only"].export(Signal.LOGS)])
    assert (ran.status, "no usable span" in ran.err, "Give the traces' file" in ran.err) == (1, True, True)


def test_a_file_past_the_limit_is_refused_unread(capfd, tmp_path):
    with (tmp_path / "huge").open("wb") as huge:
        huge.truncate(2**30 + 1)
    assert "over 1 GiB" in invoke(capfd, "sample", tmp_path / "huge").err


def test_text_cannot_drive_the_terminal(sample):
    sent = [export([agent_span(1, text=(text := "[bold]hello\x1b[2J \u202eabc \x9b2J"))])]
    for options in ((), ("--json",)):
        out = sample(sent, *options).out
        assert "[bold]hello" in out
        assert set(out).isdisjoint("\x1b\u202e\x9b")
    assert text in json.loads(out).values()


def test_standard_input_is_read_and_a_narrow_encoding_can_be_printed_to():
    result = run("sample", "-", "--all", input=LINES, encoding="utf-8", env={"PYTHONIOENCODING": "ascii"})
    assert (result.returncode, result.stdout.count("support")) == (0, 30)


def test_each_turn_of_a_trace_has_a_row_and_a_verdict_of_its_own(sample, tmp_path):
    spans = [
        agent_span(1, text=f"Question {'abc'[n]}?", span_id=bytes([n + 1] * 8), end=START + 9 * n)
        for n in range(3)
    ]
    verdicts = tmp_path / "verdicts.jsonl"
    verdicts.write_text(json.dumps({"trace_id": trace_id(1).hex(), "span_id": "02" * 8, "passed": False}))
    rows = sample([export(spans)], "--json", "--verdicts", verdicts).rows
    assert {row["span_id"]: len(row["scores"]) for row in rows} == {"01" * 8: 0, "02" * 8: 1, "03" * 8: 0}
    assert {row["trace_id"] for row in rows} == {trace_id(1).hex()}


def test_an_exact_copy_names_its_pick(sample):
    rows = sample([export(agent_span(n, text="Hi") for n in range(40))], "--budget=1", "--all", "--json").rows
    assert [row["nearest"] for row in rows[1:]] == [rows[0]["trace_id"]] * 39


def test_keys_that_never_repeat_share_one_budget(sample):
    ran = sample(
        [export(agent_span(n, f"helper for {chr(0x4E00 + n)}") for n in range(30))], "--budget=3", "--json"
    )
    assert len(ran.rows) == 3
    assert "27 one_off:" in ran.err


ROWS = [{"trace_id": trace_id(n).hex(), "passed": n != 0} for n in range(3)]
VERDICTS = "".join(json.dumps(row) + "\n" for row in ROWS)
EXPORTED = [
    {
        "trace_id": row["trace_id"],
        "scores": [
            {"evaluator": "verdict", "verdict": ("fail", "pass")[row["passed"]]},
            {"evaluator": "other", "verdict": "errored"},
        ],
    }
    for row in ROWS
]
VERDICT_FILES = {
    "lines": VERDICTS.encode(),
    "crlf and bom": VERDICTS.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
    "powershell": VERDICTS.encode("utf-16"),
    "upper case": VERDICTS.upper().replace("TRUE", "true").replace("FALSE", '"False"').encode(),
    "numbers": VERDICTS.replace("true", "1").replace("false", "0").encode(),
    "array": json.dumps(ROWS, indent=2).encode(),
    "corrected": (json.dumps(ROWS[0] | {"passed": True}) + "\n" + VERDICTS).encode(),
    "exported": "\n".join(map(json.dumps, EXPORTED)).encode(),
}


@pytest.mark.parametrize("form", VERDICT_FILES)
def test_every_form_of_verdicts_is_read_alike(sample, tmp_path, form):
    (tmp_path / "verdicts").write_bytes(VERDICT_FILES[form])
    ran = sample([export(SPANS[:4])], "--json", "--verdicts", tmp_path / "verdicts")
    found = {row["trace_id"]: [score["verdict"] for score in row["scores"]] for row in ran.rows}
    assert [found[trace_id(n).hex()] for n in range(4)] == [["fail"], ["pass"], ["pass"], []]
    assert "3 of the 4 picks have a verdict, and 1 failed." in ran.err


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "no verdict"),
        (VERDICTS + "trace_id,passed", "line 4 is not JSON"),
        (VERDICTS + '{"passed": true}', "line 4: `trace_id` is missing"),
        ('\n{"trace_id": "ab"}', "line 2: it has neither"),
        ('{"trace_id": "ab", "passed": "maybe"}', "'maybe' is neither true nor false"),
    ],
)
def test_a_bad_file_of_verdicts_is_refused_with_its_line(sample, tmp_path, content, cause):
    (tmp_path / "verdicts").write_text(content)
    ran = sample([export(SPANS)], "--verdicts", tmp_path / "verdicts")
    assert (ran.status, ran.out, cause in ran.err) == (1, "", True)


@pytest.mark.parametrize(
    "flags", [["--findings"], ["--judge", "--verdicts=x"], ["--verdicts=x", "--findings", "--all"]]
)
def test_flags_that_do_not_go_together_are_refused(sample, flags):
    assert sample([export(SPANS)], *flags).status == 2


def test_picks_are_judged_now_and_their_rows_serve_as_verdicts(sample, monkeypatch, tmp_path):
    with FoundryStandIn() as foundry:
        own = {"JUDGE": "inline", "EVALUATORS": "coherence", "POLL_SECONDS": "0.05"}
        for name, value in (
            foundry.environment() | {f"EVAL_FORWARDER_{k}": v for k, v in own.items()}
        ).items():
            monkeypatch.setenv(name, value)
        judged = sample([export(SPANS)], "--budget=3", "--judge", "--format=agent")
    assert [(len(row["scores"]), row["response"][-1]["role"]) for row in judged.rows] == [
        (1, "assistant")
    ] * 3
    assert "Judging 3 turns: at most" in judged.err
    (tmp_path / "verdicts").write_text(judged.out)
    assert (
        "3 of the 3 picks have"
        in sample([export(SPANS)], "--budget=3", "--verdicts", tmp_path / "verdicts").err
    )


def test_a_command_that_is_not_run_loads_no_heavy_library():
    heavy = {"numpy", "scipy", "sqlalchemy", "grpc"}
    script = f"import sys, otel_eval_forwarder.cli; print(*{heavy} & set(sys.modules), end='')"
    assert subprocess.check_output([sys.executable, "-c", script]) == b""
