"""Attention and the low-rank kernels on AVX-512's bfloat16 instructions."""

import pytest
import torch
from harness.judge import assert_passes, name_of

from peft_kernels.backends import native
from peft_kernels.check.compare import evaluate
from peft_kernels.check.problems import Attention, Lora, LowRank

HALF, FOUND = torch.bfloat16, torch.cpu.get_capabilities()
HAS_THEM = FOUND.get("avx512_bf16") and FOUND["cpu_name"].startswith("AMD")
pytestmark = [
    pytest.mark.skipif(not HAS_THEM or "avx512" not in native.instruction_sets(), reason="needs AMD's"),
    pytest.mark.parametrize("target", native.instruction_sets()[:1], indirect=True),
    pytest.mark.usefixtures("poisoned_memory"),
    pytest.mark.sanitizers,
]
IN_PAIRS = [
    Attention("odd sizes", queries=67, keys=301, size=19, prefix=7, dropout=0.2, return_gate=True),
    Attention("wide heads", queries=130, size=200, prefix=0, causal=True, heads=4, kv_heads=2, scale=-0.05),
    Attention("terms", queries=99, mask="holes", bias="hqk", softcap=5.0, own_prefixes=True),
    Attention("window", queries=203, causal=True, window=33, gated=False),
    Attention("shared keys", packed=(150, 1, 77, 0, 131), shared=(0, 149, 33, 0, 0), causal=True, dropout=0.1),
    LowRank("ragged", rows=131, width=301, rank=17, activation="gelu", dropout=0.1),
    LowRank("large rank", rows=407, width=99, rank=271),
    Lora("three", 53, 531, (33, 290, 1), (16, 3, 97), (0.1, 0.0, 0.3)),
]
IN_FLOATS = [
    Attention("short", queries=40),
    LowRank("small rank", rank=8),
    Lora("float32", ranks=(32,), float32_update=True),
]


def differs_without_them(problem, monkeypatch):
    def results():
        return evaluate(problem.run, problem.inputs(torch.device("cpu"), HALF), "cpu", HALF)

    first = results()
    monkeypatch.undo()  # the target's watch, which would refuse another instruction set
    monkeypatch.setenv(native.ISA_VARIABLE, "avx512_vnni")
    names = [name for name in first if not isinstance(problem, Lora) or name.startswith(("d_down", "d_up"))]
    return not all(map(torch.equal, map(first.get, names), map(results().get, names)))


@pytest.mark.parametrize("problem", IN_PAIRS, ids=name_of)
def test_they_run_and_keep_the_tolerance(target, problem, threads, monkeypatch):
    threads(3)
    assert_passes(problem, target, HALF)
    assert differs_without_them(problem, monkeypatch)


@pytest.mark.parametrize("problem", IN_FLOATS, ids=name_of)
def test_small_calls_and_float32_adapters_do_without(target, problem, monkeypatch):
    assert not differs_without_them(problem, monkeypatch)
