#!/usr/bin/env bash
# Runs the GPU checks and benchmarks from a bare copy of the tree, with no network and no installation.
#
#   scripts/gpu.sh RESULTS_FOLDER [PART]...      parts: check tests bench (the default three), and tiles
#
# Each part is stopped before eight minutes, and leaves PART.log and PART.json or .xml.
# DEVICE=cpu tries the script itself on a machine without a GPU. Needed: torch, triton, transformers, rich,
# pybind11, ninja, setuptools, pytest, pytest-xdist and hypothesis.
set -uo pipefail

[ $# -ge 1 ] || { sed -n '2,8s/^# \?//p' "$0" >&2; exit 2; }
mkdir -p "$1" && results=$(cd "$1" && pwd) || exit 2
shift
[ $# -ge 1 ] || set -- check tests bench
cd "$(dirname "$0")/.." || exit 2
python=${PYTHON:-python3} device=${DEVICE:-cuda}
export PYTHONPATH=$PWD${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1

if [ "$device" = cuda ]; then
  "$python" -c 'import sys, torch; sys.exit(0 if torch.cuda.is_available() else "torch sees no GPU")' || exit 2
  suite=gpu tests=() workers=auto
else
  suite=smoke tests=(-k "opcheck") workers=0
fi
"$python" setup.py --quiet build_ext --inplace >"$results/build.log" 2>&1 || { cat "$results/build.log"; exit 2; }

run_part() {
  local limit=(timeout 470 "$python")
  case $1 in
    tests) "${limit[@]}" -m pytest -q --tb=short -n $workers --junitxml "$results/tests.xml" "${tests[@]}" tests/ops tests/models ;;
    check) "${limit[@]}" -m peft_kernels check --device "$device" --dtype bfloat16 --json "$results/check.json" ;;
    bench) "${limit[@]}" -m peft_kernels bench ops --device "$device" --suite $suite --json "$results/bench.json" ;;
    tiles) "${limit[@]}" benchmarks/sweep_tiles.py --json "$results/tiles.json" ;;
    *) echo "no part is called '$1'; there are check, tests, bench and tiles" && return 2 ;;
  esac
}

status=0
for part in "$@"; do
  SECONDS=0
  if run_part "$part" 2>&1 | tee "$results/$part.log"; then outcome=passed; else outcome=FAILED status=1; fi
  echo "== $part $outcome in $SECONDS s"
done
exit $status
