# Every target sets up what it needs, in $(VENV).
PYTHON ?= python3
VENV ?= .venv
export PATH := $(abspath $(VENV))/bin:$(PATH)
export PYTHONPATH := $(CURDIR)
BIN := $(abspath $(VENV))/bin
RUN := $(BIN)/python
NATIVE := $(wildcard csrc/*/* tests/native/*)

.PHONY: demo test bench build lint format clean

demo: build
	$(RUN) examples/train.py

test: build
	$(RUN) -m pytest -q -n 2 $(ARGS)

bench: build
	$(RUN) benchmarks/cpu.py $(ARGS)

build: torchrand/_cpu.abi3.so

torchrand/_cpu.abi3.so: $(VENV)/ready setup.py $(wildcard csrc/*/* tools/*.py)
	@echo "Compiling the kernels"
	$(RUN) setup.py -q build_ext --inplace
	@touch $@

$(VENV)/ready: requirements-dev.txt
	$(PYTHON) -m venv $(VENV)
	$(RUN) -m pip install -r requirements-dev.txt
	@touch $@

lint: $(VENV)/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)

format: $(VENV)/ready
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(NATIVE)

clean:
	rm -rf build torchrand/*.so
