#!/usr/bin/env bash
# Runs the GPU checks and benchmarks from a bare copy of the tree, with no network and no installation.
#
#   scripts/gpu.sh RESULTS_FOLDER [PART]...
#
# The default part, "first", ends within 450 s on 16 cores. It checks the headline kernels, times whole steps and the ops
# beside their peers, and runs the op tests, and it appends each result to first.jsonl when it is known. With
# PEFT_KERNELS_DATA and TEXT_MODEL, a pretrained encoder, it checks steps on real text too.
#
# Tests: bfloat16 float16 float32 other models cuda, and check. Benchmarks: prefix_attention low_rank lora_linear
# hypergrid_linear decode. "routes" and "tiles" time candidates and leave tuning.json, and "info" describes the machine.
# Each of these is stopped before eight minutes, and leaves PART.log and PART.json or .xml. "check" compiles on one core,
# so run it after "bfloat16". "decode" takes MODEL, or makes a random one.
#
# DEVICE=cpu tries the script without a GPU. Needed: nvcc, torch, triton, transformers, matplotlib, peft, rich, pybind11,
# ninja, setuptools, pytest, pytest-xdist and hypothesis. liger-kernel is a second peer where it is installed.
set -uo pipefail

[ $# -ge 1 ] || { sed -n '2,16s/^# \?//p' "$0" >&2; exit 2; }
mkdir -p "$1" && results=$(cd "$1" && pwd) || exit 2
shift
[ $# -ge 1 ] || set -- first
cd "$(dirname "$0")/.." || exit 2
python=${PYTHON:-python3} device=${DEVICE:-cuda}
export PYTHONPATH=$PWD${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1 STARTED=$EPOCHSECONDS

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

# Of SmolLM2-135M's shape, since there may be no network.
random_model() {
  "$python" -c 'import sys, transformers as t
sizes = dict(hidden_size=576, intermediate_size=1536, num_hidden_layers=30, num_attention_heads=9, num_key_value_heads=3)
t.LlamaForCausalLM(t.LlamaConfig(vocab_size=49152, tie_word_embeddings=True, **sizes)).save_pretrained(sys.argv[1])' \
    build/random-model >&2 && echo build/random-model
}

run_part() {
  local options=(--device "$device" --json "$results/$part.json")
  case $part in
    first) "$python" benchmarks/first.py "$results" ;;
    bfloat16 | float32) tests "$part" tests/ops ;;
    float16) tests "float16 and not bfloat16" tests/ops ;;
    other) tests "not float16 and not float32" tests/ops ;;
    models) tests "not real_models" tests/models tests/fuse tests/steps ;;
    check) limited -m peft_kernels check --dtype bfloat16 "${options[@]}" ;;
    prefix_attention | low_rank | lora_linear | hypergrid_linear)
      limited -m peft_kernels bench ops --suite $suite --filter "$part" "${options[@]}" ;;
    info) limited -m peft_kernels info ;;
    cuda) limited -m pytest -v --tb=short --junitxml "$results/cuda.xml" tests/ops/test_cuda.py tests/ops/test_trust.py ;;
    decode) limited -m peft_kernels bench decode --model "${MODEL:-$(random_model)}" "${options[@]}" ;;
    routes) PEFT_KERNELS_TUNING=$results/tuning.json limited -m peft_kernels tune --suite $suite --no-tiles "${options[@]}" ;;
    tiles) PEFT_KERNELS_TUNING=$results/tuning.json limited -m peft_kernels tune --suite $suite "${options[@]}" ;;
    *) echo "no part is called '$part'; run the script without arguments for the list" && return 2 ;;
  esac
}

status=0
for part in "$@"; do
  SECONDS=0
  if run_part 2>&1 | tee "$results/$part.log"; then outcome=passed; else outcome=FAILED status=1; fi
  echo "== $part $outcome in $SECONDS s"
  STARTED=$EPOCHSECONDS
done
exit $status
