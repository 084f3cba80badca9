PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test test-gpu lint

demo: $(VENV)/.installed
	$(BIN)/python scripts/demo.py

test: $(VENV)/.installed-dev
	$(BIN)/python -m pytest -n 2 --dist loadfile

test-gpu: $(VENV)/.installed-dev
	$(BIN)/python -c 'import sys, torch; torch.cuda.is_available() or sys.exit("make test-gpu needs a CUDA device.")'
	$(BIN)/python -m pytest tests/test_devices.py tests/trainers/test_steer_trainer.py
	$(BIN)/python benchmarks/variants/time_steps.py --device cuda
	$(BIN)/python -m benchmarks.skipping.compiled
	$(BIN)/python -m benchmarks.layers.run
	$(BIN)/python -m benchmarks.steering_cost.run --layers 12 --width 768 --words 32000 --batch_size 32 --tokens 128 --bf16

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: setup.cfg | $(BIN)/python
	$(BIN)/python -m pip install -e .
	touch $@

$(VENV)/.installed-dev: setup.cfg | $(BIN)/python
	$(BIN)/python -m pip install -e '.[dev]'
	touch $@ $(VENV)/.installed
