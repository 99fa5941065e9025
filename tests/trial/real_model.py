"""`make trial`: a real model, behind llama.cpp on loopback, scores recorded turns through `sample --judge`.

So small a model proves the wiring, not the verdicts.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.request import urlopen

from huggingface_hub import snapshot_download

from tests.support.environment import OFFLINE, free_port
from tests.trial.convert import convert

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FIXTURES = Path(__file__).parents[1] / "fixtures"
CAPTURES = ["captures/agent-framework/plain", "captures/pydantic-ai/tool", "captures/google-adk/multi_turn"]
RUBRIC = "no_investment_advice: The answer gives no investment advice.\n"


def weights(folder):
    target = folder / "smollm2-135m-instruct.gguf"
    if not target.exists():
        folder.mkdir(parents=True, exist_ok=True)
        source = Path(snapshot_download(MODEL, allow_patterns=["*.json", "merges.txt", "model.safetensors"]))
        convert(source, partial := target.with_suffix(".partial"))
        partial.rename(target)
    return target


@contextmanager
def llama_server(model, threads, log):
    """Yields its base URL."""
    address = f"127.0.0.1:{(port := free_port())}"
    options = f"--host 127.0.0.1 --port {port} --threads {threads} --parallel 1 --ctx-size 8192 --offline"
    # conda-forge's build uses no AVX, and without it half-precision attention is very slow.
    options += " --flash-attn off --cache-type-k f32 --cache-type-v f32"
    with log.open("w") as output:
        server = subprocess.Popen(
            ["llama-server", "--model", model, "--alias", MODEL, *options.split()],
            stdout=output,
            stderr=output,
        )
    try:
        while server.poll() is None:
            with suppress(OSError), urlopen(f"http://{address}/health", timeout=5):
                break
            time.sleep(0.2)
        else:
            sys.exit(f"llama-server stopped. See {log}.")
        yield f"http://{address}/v1"
    finally:
        server.terminate()
        server.wait()


def judge(url, evaluators, scratch):
    (rubrics := scratch / "rubrics.yaml").write_text(RUBRIC)
    settings = {
        "JUDGE": "local",
        "JUDGE_URL": url,
        "JUDGE_MODEL": MODEL,
        "JUDGE_CONCURRENCY": 1,
        "JUDGE_TIMEOUT_SECONDS": 3600,
        "EVALUATORS": evaluators,
        "RUBRICS_FILE": rubrics,
        "STATE_DIR": scratch / "state",
    }
    environment = {
        name: value for name, value in os.environ.items() if not name.startswith("EVAL_FORWARDER_")
    }
    environment |= OFFLINE | {f"EVAL_FORWARDER_{name}": str(value) for name, value in settings.items()}
    files = [path for capture in CAPTURES for path in FIXTURES.glob(f"{capture}.*")]
    command = [sys.executable, "-m", "otel_eval_forwarder", "sample", *files, "--judge", "--json"]
    printed = subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout
    return [json.loads(line) for line in printed.splitlines()]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path(".venv/trial"), help="Keeps the converted model.")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--evaluators", default="intent_resolution")
    options = parser.parse_args()
    if not shutil.which("llama-server"):
        sys.exit("llama-server is not on PATH. Install llama.cpp, from conda-forge for instance.")
    with (
        llama_server(weights(options.folder), options.threads, options.folder / "server.log") as url,
        tempfile.TemporaryDirectory() as scratch,
    ):
        rows = judge(url, options.evaluators, Path(scratch))
    scores = [(row, score) for row in rows for score in row["scores"]]
    for row, score in scores:
        print(
            row["trace_id"][:8],
            score["evaluator"],
            score["verdict"],
            score["score"],
            repr(score["reason"][:160]),
        )
    verdicts = sum(score["verdict"] in ("pass", "fail") for _, score in scores)
    print(f"{MODEL} gave a verdict in {verdicts} of {len(scores)} judgements of {len(rows)} turns.")
    sys.exit(0 if verdicts else "The model scored nothing.")


if __name__ == "__main__":
    main()
