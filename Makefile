PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
CPU_TESTS := CUDA_VISIBLE_DEVICES= $(BIN)/pytest -n 2 --dist worksteal --durations 10
# The tests start hundreds of processes, and each would compile the package again.
unexport PYTHONDONTWRITEBYTECODE
export PATH := $(abspath $(BIN)):$(PATH)

.PHONY: setup demo test test-slow lint bench bench-toy gpu-check

setup: $(VENV)/.installed

$(VENV)/.installed: requirements-dev.txt pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet -r requirements-dev.txt
	$(BIN)/pip install --quiet --no-deps --editable .
	touch $@

demo: setup
	$(BIN)/python examples/demo.py

test: setup
	$(CPU_TESTS) -m "not slow" $(ARGS)

test-slow: setup
	$(CPU_TESTS) -m slow $(ARGS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	tools/typecheck

bench: setup
	$(BIN)/pytest bench -s $(ARGS)

bench-toy: setup
	STAGECUT_BENCH_TOY=1 $(BIN)/pytest bench $(ARGS)

# It installs nothing, so that it runs on a host with no network.
gpu-check:
	$(firstword $(wildcard $(BIN)/python) $(PYTHON)) -m bench.gpu_check $(ARGS)
