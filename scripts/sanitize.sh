#!/usr/bin/env bash
# Runs the op tests on a build with AddressSanitizer and UBSan, on every instruction set that the machine has.
# Its arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python3} compiler=${CXX:-c++} folder=build/sanitize

PEFT_KERNELS_SANITIZE=1 NVCC=none "$python" setup.py --quiet build --build-temp $folder/temp --build-lib $folder/lib
# Python is not instrumented, so the runtime has to be loaded first; what the interpreter leaks is not ours.
LD_PRELOAD="$("$compiler" -print-file-name=libasan.so) $("$compiler" -print-file-name=libstdc++.so)" \
  ASAN_OPTIONS=detect_leaks=0 PEFT_KERNELS_SANITIZE=1 PEFT_KERNELS_LANE=sanitizers CUDA_VISIBLE_DEVICES= \
  "$python" -m pytest -q -n auto --maxprocesses 8 --dist worksteal --capture=sys -o "pythonpath=$folder/lib tests" \
  -m sanitizers "$@" tests/ops/test_cases.py tests/ops/test_layouts.py tests/ops/test_cuda.py tests/ops/test_products.py \
  tests/ops/test_pairs.py
