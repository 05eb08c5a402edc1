PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL ?= $(BIN)/pip install --quiet
# DeepSpeed looks for ninja on PATH.
export PATH := $(abspath $(BIN)):$(PATH)

SOURCES := pyproject.toml setup.py kernels/build_native.py $(wildcard csrc/*.h csrc/*/*)

.PHONY: torch env demo test lint asan bench report gpu-check rehearse
env: $(VENV)/.installed

torch:
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(INSTALL) torch==2.13.0

$(VENV)/.installed: $(SOURCES)
	$(MAKE) torch
	$(INSTALL) --editable '.[dev]'
	touch $@

demo: env
	$(BIN)/amgn predict amgn/sample/dev.json --out runs/demo/predictions.json
	$(BIN)/amgn evaluate runs/demo/predictions.json amgn/sample/dev.json
	$(BIN)/amgn explain amgn/sample/dev.json --id dev-1 --out runs/demo/explanation.html
	@echo "The explanation is in runs/demo/explanation.html"

test asan rehearse: export PYTHONPATH := $(abspath tests/brief)

test: env
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q --numprocesses auto --maxprocesses 8 --dist loadgroup $(ARGS)

lint: env
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

asan: env
	$(BIN)/python -m tests.kernels.asan

bench: env
	$(BIN)/python -m pytest -q bench $(ARGS)

report: env
	$(BIN)/python -m bench.report

# Installs nothing, so that it runs offline: it uses the environment if there is one, else $(PYTHON).
gpu-check:
	$(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON)) -m bench.gpu_check $(ARGS)

# Every step of gpu-check without a GPU, in a fresh copy that sees only a GPU image's packages.
rehearse: env
	$(BIN)/python -m tests.bench.rehearsal
