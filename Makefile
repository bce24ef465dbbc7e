PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/python -m pytest -q -n auto --maxprocesses 8
CSRC := $(wildcard csrc/*.cpp csrc/*/*.cpp csrc/*/*.h)

.PHONY: demo test build lint format test-native test-interpreter test-sanitizers bench
.NOTPARALLEL:

demo: build
	$(BIN)/python examples/demo.py

test: lint test-native test-interpreter test-sanitizers

$(VENV)/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --constraint constraints.txt --editable '.[dev]'
	touch $@

build: $(VENV)/installed
	$(BIN)/python setup.py --quiet build_ext --inplace

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(CSRC)
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(VENV)/installed
	$(BIN)/ruff check --fix-only --quiet .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(CSRC)

# The cpu backend, a GPU if there is one, models, commands, packaging, and compiling Triton for five GPUs.
test-native: build
	$(PYTEST) tests --doctest-modules peft_kernels/nn peft_kernels/ops/*/api.py

test-interpreter: build
	TRITON_INTERPRET=1 $(PYTEST) tests/ops

test-sanitizers: $(VENV)/installed
	PYTHON=$(BIN)/python scripts/sanitize.sh

bench: build
	$(BIN)/peft-kernels bench ops
