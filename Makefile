PYTHON ?= python3
VENV ?= .venv
TIER := and not exhaustive
BIN := $(VENV)/bin
OLDEST := $(VENV)-oldest
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check --no-compile
PYTEST := $(BIN)/python -m pytest -q -n auto --maxprocesses 8 --dist worksteal
CSRC := $(wildcard csrc/*.cpp csrc/*.h csrc/*/* tests/harness/cuda_on_host/* tests/harness/arm/*)
ARM_CXX ?= aarch64-linux-gnu-g++

.PHONY: demo test test-all build lint format test-native test-interpreter test-oldest test-sanitizers test-arm bench
.NOTPARALLEL:
# pip compiles nothing, so without a cache every process would compile torch and transformers again.
unexport PYTHONDONTWRITEBYTECODE

demo: build
	@$(BIN)/python examples/demo.py

test: lint test-native test-interpreter test-oldest test-sanitizers

test-all:
	$(MAKE) test test-arm TIER=

# No compiler here, since `build` compiles the extensions, and would do it a second time.
$(VENV)/installed: pyproject.toml constraints.txt
	@echo "Installing into $(VENV), which takes a few minutes."
	@$(PYTHON) -m venv $(VENV)
	@CXX=none NVCC=none $(PIP) --constraint constraints.txt --editable '.[dev]'
	@touch $@

build: $(VENV)/installed
	@echo "Building the extensions."
	@$(BIN)/python setup.py --quiet build_ext --inplace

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
	$(PYTEST) -m 'not interpreter $(TIER)' tests --doctest-modules peft_kernels/nn peft_kernels/models/spec/families.py peft_kernels/ops/*/api.py

test-interpreter: export PEFT_KERNELS_LANE = interpreter
test-interpreter: build
	TRITON_INTERPRET=1 $(PYTEST) -m 'interpreter $(TIER)' tests/ops tests/steps

# Only the packages that differ are installed; the rest, and the extension, are those of the first environment.
$(OLDEST)/installed: $(VENV)/installed constraints-oldest.txt
	rm -rf $(OLDEST)
	$(PIP) --target $(OLDEST) --requirement constraints-oldest.txt
	touch $@

test-oldest: export PEFT_KERNELS_LANE = oldest
test-oldest: export PYTHONPATH = $(abspath $(OLDEST))
test-oldest: export PYTEST_DISABLE_PLUGIN_AUTOLOAD = 1
test-oldest: export PYTEST_PLUGINS = xdist.plugin
test-oldest: build $(OLDEST)/installed
	$(BIN)/python -c 'import transformers as t, triton; assert (t.__version__[:4], triton.__version__[:3]) == ("5.17", "3.6")'
	$(PYTEST) -m 'oldest and not newest $(TIER)'
	TRITON_INTERPRET=1 $(PYTEST) -m 'oldest and interpreter $(TIER)' tests/ops

test-sanitizers: $(VENV)/installed
	PYTHON=$(BIN)/python scripts/sanitize.sh -m 'sanitizers $(TIER)'

# The NEON kernels, cross-compiled and run under qemu, for this machine's Python and bindings. Large cases take too long.
test-arm: export PEFT_KERNELS_LANE = arm
test-arm: build
	@command -v $(ARM_CXX) >/dev/null && command -v qemu-aarch64 >/dev/null || \
	  { echo "This needs a cross-compiler and qemu. On Debian: apt install g++-aarch64-linux-gnu qemu-user"; exit 1; }
	$(MAKE) -s -j 4 -f tests/harness/arm.mk ARM_CXX=$(ARM_CXX) PYTHON=$(BIN)/python
	$(PYTEST) -m 'sanitizers $(TIER)' -k 'not (test_large or bit_for_bit or two_to_the_31)' \
	  tests/ops/test_cases.py tests/ops/test_layouts.py tests/ops/test_products.py

bench: build
	$(BIN)/peft-kernels bench ops
