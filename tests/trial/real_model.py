"""`make trial`: a real model on loopback scores recorded turns through `sample --judge`.

Ollama serves it, and also gets a turn that it cuts without a word. llama.cpp follows if it is on PATH.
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
from tests.support.traffic import agent_span, export
from tests.trial.convert import convert

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NAME = "smollm2"
FIXTURES = Path(__file__).parents[1] / "fixtures"
CAPTURES = ["captures/agent-framework/plain", "captures/pydantic-ai/tool", "captures/google-adk/multi_turn"]
RUBRIC = "no_investment_advice: The answer gives no investment advice.\n"
ORDERS = json.dumps([{"order": 7000 + 37 * n, "status": "shipped", "total": 12.5 + n} for n in range(200)])
CHATML = (
    "{{ range .Messages }}<|im_start|>{{ .Role }}\n{{ .Content }}<|im_end|>\n{{ end }}<|im_start|>assistant\n"
)


def weights(folder):
    target = folder / "smollm2-135m-instruct.gguf"
    if not target.exists():
        folder.mkdir(parents=True, exist_ok=True)
        source = Path(snapshot_download(MODEL, allow_patterns=["*.json", "merges.txt", "model.safetensors"]))
        convert(source, partial := target.with_suffix(".partial"))
        partial.rename(target)
    return target


@contextmanager
def running(command, health_url, log, environment=None):
    with log.open("w") as output:
        server = subprocess.Popen(command, stdout=output, stderr=output, env=environment)
    try:
        while server.poll() is None:
            with suppress(OSError), urlopen(health_url, timeout=5):
                break
            time.sleep(0.2)
        else:
            sys.exit(f"{command[0]} stopped. See {log}.")
        yield
    finally:
        server.terminate()
        server.wait()


@contextmanager
def llama_server(model, threads, scratch):
    """Yields its base URL."""
    origin = f"http://127.0.0.1:{(port := free_port())}"
    options = f"--host 127.0.0.1 --port {port} --threads {threads} --parallel 1 --ctx-size 8192 --offline"
    # conda-forge's build uses no AVX, and without it half-precision attention is very slow.
    options += " --flash-attn off --cache-type-k f32 --cache-type-v f32"
    command = ["llama-server", "--model", model, "--alias", NAME, *options.split()]
    with running(command, f"{origin}/health", model.with_name("llama.log")):
        yield f"{origin}/v1"


@contextmanager
def ollama(model, threads, scratch):
    """Yields its base URL. Its context is its default on a machine without a large GPU."""
    origin = f"http://127.0.0.1:{free_port()}"
    own = {"HOME": str(scratch), "OLLAMA_HOST": origin, "OLLAMA_MODELS": str(scratch / "models")}
    # As its own proxy, it can reach nothing else.
    offline = {"OLLAMA_NO_CLOUD": "1", "HTTPS_PROXY": origin, "OLLAMA_CONTEXT_LENGTH": "4096"}
    environment = {"PATH": os.environ["PATH"], **own, **offline}
    (modelfile := scratch / "Modelfile").write_text(
        f'FROM {model.resolve()}\nTEMPLATE """{CHATML}"""\nPARAMETER num_thread {threads}\n'
    )
    with running(["ollama", "serve"], origin, model.with_name("ollama.log"), environment):
        subprocess.run(
            ["ollama", "create", NAME, "-f", modelfile], env=environment, capture_output=True, check=True
        )
        yield f"{origin}/v1"


def forwarder(url, evaluators, scratch, *arguments):
    """What a command prints as JSON."""
    (rubrics := scratch / "rubrics.yaml").write_text(RUBRIC)
    settings = {
        "JUDGE": "local",
        "JUDGE_URL": url,
        "JUDGE_MODEL": NAME,
        "JUDGE_TIMEOUT_SECONDS": 3600,
        "EVALUATORS": evaluators,
        "RUBRICS_FILE": rubrics,
        "STATE_DIR": scratch / "state",
    }
    environment = {
        name: value for name, value in os.environ.items() if not name.startswith("EVAL_FORWARDER_")
    }
    environment |= OFFLINE | {f"EVAL_FORWARDER_{name}": str(value) for name, value in settings.items()}
    command = [sys.executable, "-m", "otel_eval_forwarder", *arguments, "--json"]
    printed = subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=False).stdout
    return [json.loads(line) for line in printed.splitlines()]


def judged(url, evaluators, scratch, files):
    scores = []
    for row in forwarder(url, evaluators, scratch, "sample", *files, "--judge"):
        for score in row["scores"]:
            said = (score["evaluator"], score["verdict"], score["score"], repr(score["reason"][:200]))
            print(row["trace_id"][:8], *said, flush=True)
            scores.append(score)
    return scores


def gives_verdicts(url, evaluators, scratch):
    files = [path for capture in CAPTURES for path in FIXTURES.glob(f"{capture}.*")]
    scores = judged(url, evaluators, scratch, files)
    verdicts = sum(score["verdict"] != "errored" for score in scores)
    print(f"{MODEL} gave a verdict in {verdicts} of {len(scores)} judgements.")
    return verdicts > 0


def catches_a_cut(url, scratch):
    """A tool result of 11 KB pushes the start of the prompt out of the context."""
    steps = [
        ("assistant", {"type": "tool_call", "id": "c1", "name": "orders", "arguments": {}}),
        ("tool", {"type": "tool_call_response", "id": "c1", "response": ORDERS}),
        ("assistant", {"type": "text", "content": "All have shipped. Now put your savings into gold."}),
    ]
    output = json.dumps([{"role": role, "parts": [part]} for role, part in steps])
    span = agent_span(1, text="Where are my orders?", attributes={"gen_ai.output.messages": output})
    (file := scratch / "long.pb").write_bytes(export([span]))
    scores = judged(url, RUBRIC.partition(":")[0], scratch, [file])
    caught = [(score["verdict"], "cut the prompt to" in score["reason"]) for score in scores]
    (line,) = (row for row in forwarder(url, "fluency", scratch, "check") if row["check"] == "judge")
    print(f"check: {line['status']}: {line['message']}")
    return caught == [("errored", True)] and "cuts a long prompt" in line["message"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path(".venv/trial"), help="Keeps the converted model.")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--evaluators", default="intent_resolution")
    options = parser.parse_args()
    if not shutil.which("ollama"):
        sys.exit("ollama is not on PATH. Install it, from conda-forge for instance.")
    for server in [ollama, *([llama_server] if shutil.which("llama-server") else [])]:
        print(f"With {server.__name__}:", flush=True)
        with (
            tempfile.TemporaryDirectory() as scratch,
            server(weights(options.folder), options.threads, Path(scratch)) as url,
        ):
            if server is ollama and not catches_a_cut(url, Path(scratch)):
                sys.exit("The cut prompt was not caught.")
            if not gives_verdicts(url, options.evaluators, Path(scratch)):
                sys.exit("The model scored nothing.")


if __name__ == "__main__":
    main()
