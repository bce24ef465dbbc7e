#!/usr/bin/env bash
# Runs the op tests on a build with AddressSanitizer and UBSan, on every instruction set that the machine has.
set -euo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python3} compiler=${CXX:-c++} folder=build/sanitize

PEFT_KERNELS_SANITIZE=1 NVCC=none "$python" setup.py --quiet build --build-temp $folder/temp --build-lib $folder/lib
# Python is not instrumented, so the runtime has to be loaded first; what the interpreter leaks is not ours.
LD_PRELOAD="$("$compiler" -print-file-name=libasan.so) $("$compiler" -print-file-name=libstdc++.so)" \
  ASAN_OPTIONS=detect_leaks=0 PEFT_KERNELS_SANITIZE=1 CUDA_VISIBLE_DEVICES= \
  "$python" -m pytest -q -n auto --maxprocesses 8 --dist worksteal --capture=sys -o "pythonpath=$folder/lib tests" \
  tests/ops/test_cases.py tests/ops/test_layouts.py tests/ops/test_cuda.py tests/steps/test_blocks.py::test_our_product \
  -k "not (test_large and float16)"
