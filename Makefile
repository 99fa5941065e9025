PYTHON ?= python3
BIN := .venv/bin
PROTOS := $(wildcard proto/otel_eval_forwarder/records/v1/*.proto)
CRASH_TESTS := tests/soak tests/fleet/test_processes.py
PROTOC := $(BIN)/python -m grpc_tools.protoc --proto_path=proto

# Tests start the program a hundred times, and compiling it anew would double their time.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-crashes soak fuzz trial bench lint docs proto proto-check install-check

demo: .venv/.installed
	$(BIN)/otel-eval-forwarder demo

test: .venv/.installed-dev
	$(BIN)/pytest -n 4 --dist worksteal $(addprefix --ignore=,$(CRASH_TESTS))

test-crashes: .venv/.installed-dev
	$(BIN)/pytest -n 4 --dist worksteal $(CRASH_TESTS)

soak: .venv/.installed-dev
	$(BIN)/pytest tests/soak --soak --capture=no --timeout=3600

fuzz: .venv/.installed-dev
	$(BIN)/python -m tests.fuzz

trial: .venv/.installed-dev
	$(BIN)/python -m pip install --quiet gguf huggingface-hub safetensors
	$(BIN)/python -m tests.trial.real_model

bench: .venv/.installed-dev
	$(if $(CORPORA),,$(error Give the corpora's folder as CORPORA=DIR. docs/benchmarks.md lists them))
	status=0; for name in agents scoreboard failures findings conversations redaction throughput; do \
		$(BIN)/python -m benchmarks.$$name --corpora "$(CORPORA)" || status=1; \
	done; exit $$status

docs: .venv/.installed-dev
	$(BIN)/python -m tests.docs.reference

install-check: $(BIN)/python
	.ci/install-check

lint: .venv/.installed-dev proto-check
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

proto: .venv/.installed-dev
	$(PROTOC) --python_out=. --pyi_out=. $(PROTOS)

proto-check: .venv/.installed-dev
	out=$$(mktemp -d) && $(PROTOC) --python_out=$$out --pyi_out=$$out $(PROTOS) && \
	diff -r -x __init__.py -x __pycache__ $$out/otel_eval_forwarder/records otel_eval_forwarder/records; \
	status=$$?; rm -r $$out; exit $$status

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

.venv/.installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@ .venv/.installed
