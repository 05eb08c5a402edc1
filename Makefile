PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# DeepSpeed looks for ninja on PATH.
export PATH := $(abspath $(BIN)):$(PATH)

SOURCES := pyproject.toml setup.py $(wildcard csrc/*.h csrc/*/*)

.PHONY: env demo test lint asan bench report gpu-check
env: $(VENV)/.installed

$(VENV)/.installed: $(SOURCES)
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet torch==2.13.0
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

demo: env
	rm -rf runs/demo
	$(BIN)/amgn-train --recipe tiny --train amgn/sample/train.json --out runs/demo/model \
		--set selector_training.epochs=20 --set reader_training.epochs=20
	$(BIN)/amgn predict amgn/sample/dev.json --model runs/demo/model --out runs/demo/predictions.json
	$(BIN)/amgn evaluate runs/demo/predictions.json amgn/sample/dev.json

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
