PYTHON ?= python3
VENV ?= .venv
MARKS := not exhaustive
BIN := $(VENV)/bin
OLDEST := $(VENV)-oldest
PYTEST := $(BIN)/python -m pytest -q -n auto --maxprocesses 8 --dist worksteal -m '$(MARKS)'
CSRC := $(wildcard csrc/*.cpp csrc/*.h csrc/*/* tests/harness/cuda_on_host/*)

.PHONY: demo test test-all build lint format test-native test-interpreter test-oldest test-sanitizers bench
.NOTPARALLEL:

demo: build
	$(BIN)/python examples/demo.py

test: lint test-native test-interpreter test-oldest test-sanitizers

test-all:
	$(MAKE) test MARKS=

# No compiler here, since `build` compiles the extensions, and would do it a second time.
$(VENV)/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	CXX=none NVCC=none $(BIN)/python -m pip install --no-compile --constraint constraints.txt --editable '.[dev]'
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
	$(PYTEST) tests --doctest-modules peft_kernels/nn peft_kernels/models/families.py peft_kernels/ops/*/api.py

# The interpreter is slow, and float16 takes the paths of bfloat16, so only a few cases run in it.
test-interpreter: build
	TRITON_INTERPRET=1 $(PYTEST) tests/ops -k 'not (test_small and -float16) or plain or adapter or cap or additive or single'

# Only the packages that differ are installed; the rest, and the extension, are those of the first environment.
$(OLDEST)/installed: $(VENV)/installed constraints-oldest.txt
	rm -rf $(OLDEST)
	$(BIN)/python -m pip install --no-compile --target $(OLDEST) --requirement constraints-oldest.txt
	touch $@

test-oldest: export PYTHONPATH = $(abspath $(OLDEST))
test-oldest: export PYTEST_DISABLE_PLUGIN_AUTOLOAD = 1
test-oldest: export PYTEST_PLUGINS = xdist.plugin
test-oldest: build $(OLDEST)/installed
	$(BIN)/python -c 'import transformers as t, triton; assert (t.__version__[:4], triton.__version__[:3]) == ("5.17", "3.6")'
	$(PYTEST) tests/models tests/checkpoint tests/steps tests/prepare/test_vocabulary.py tests/fuse/test_families.py tests/fuse/test_peft_features.py tests/fuse/test_lifecycle.py \
		tests/training/test_resuming.py::test_ctrl_c_and_a_resume_end_where_an_unbroken_run_does \
		tests/test_gpu_code.py -k 'not (32_steps or example or bench or qwen or xlm or mistral or distilbert or gemma or mbart or portable or compile or test_gpu_code) or (benchmark_shapes and sm_90 and (padded or single or 32003))'
	TRITON_INTERPRET=1 $(PYTEST) tests/ops/test_cases.py -k 'bfloat16 and (plain or packed or adapter or route)'

test-sanitizers: $(VENV)/installed
	PYTHON=$(BIN)/python scripts/sanitize.sh

bench: build
	$(BIN)/peft-kernels bench ops
