#!/usr/bin/env bash
# Runs the GPU checks and benchmarks from a bare copy of the tree, with no network and no installation.
#
#   scripts/gpu.sh RESULTS_FOLDER [PART]...
#
# Tests: bfloat16 float16 float32 other models, and check. Benchmarks: prefix_attention low_rank lora_linear
# hypergrid_linear. The default is all of those; the part "tiles" times candidate tiles. Each part is stopped before
# eight minutes, and leaves PART.log and PART.json or .xml. Compiling takes most of the time, and "check" compiles on
# one core, so run it after "bfloat16". DEVICE=cpu tries the script itself on a machine without a GPU. Needed: torch,
# triton, transformers, matplotlib, peft, rich, pybind11, ninja, setuptools, pytest, pytest-xdist and hypothesis.
set -uo pipefail

[ $# -ge 1 ] || { sed -n '2,10s/^# \?//p' "$0" >&2; exit 2; }
mkdir -p "$1" && results=$(cd "$1" && pwd) || exit 2
shift
[ $# -ge 1 ] || set -- bfloat16 check prefix_attention low_rank lora_linear hypergrid_linear other models float16 float32
cd "$(dirname "$0")/.." || exit 2
python=${PYTHON:-python3} device=${DEVICE:-cuda}
export PYTHONPATH=$PWD${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1

if [ "$device" = cuda ]; then
  "$python" -c 'import sys, torch; sys.exit(0 if torch.cuda.is_available() else "torch sees no GPU")' || exit 2
  suite=gpu chosen=gpu workers=auto
else
  suite=smoke chosen="test_small and plain or size_one or test_merging" workers=0
fi
"$python" setup.py --quiet build_ext --inplace >"$results/build.log" 2>&1 || { cat "$results/build.log"; exit 2; }

# An interrupted pytest still reports, and -v names each test as it ends.
limited() { timeout --signal INT --kill-after 15 460 "$python" "$@"; }
tests() { limited -m pytest -v --tb=short -n $workers --junitxml "$results/$part.xml" -k "($chosen) and ($1)" "${@:2}"; }

run_part() {
  local options=(--device "$device" --json "$results/$part.json")
  case $part in
    bfloat16 | float32) tests "$part" tests/ops ;;
    float16) tests "float16 and not bfloat16" tests/ops ;;
    other) tests "not float16 and not float32" tests/ops ;;
    models) tests "not real_models" tests/models tests/fuse tests/steps ;;
    check) limited -m peft_kernels check --dtype bfloat16 "${options[@]}" ;;
    prefix_attention | low_rank | lora_linear | hypergrid_linear)
      limited -m peft_kernels bench ops --suite $suite --filter "$part" "${options[@]}" ;;
    tiles) limited benchmarks/sweep_tiles.py --json "$results/tiles.json" ;;
    *) echo "no part is called '$part'; run the script without arguments for the list" && return 2 ;;
  esac
}

status=0
for part in "$@"; do
  SECONDS=0
  if run_part 2>&1 | tee "$results/$part.log"; then outcome=passed; else outcome=FAILED status=1; fi
  echo "== $part $outcome in $SECONDS s"
done
exit $status
