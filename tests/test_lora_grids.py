"""How LoRA's Triton kernels share out a layer on an H100, and what they ask Triton to compile."""

import math
from dataclasses import replace

import pytest
import torch

pytest.importorskip("triton")

import triton
from harness.judge import name_of

from peft_kernels.backends import handles, triton_runtime
from peft_kernels.bench import launches
from peft_kernels.bench.stub_driver import stub_driver
from peft_kernels.check.problems import Lora
from peft_kernels.ops.lora_linear.call import FROZEN_LAYERS


def layer(name, width, outs, rank):
    count = len(outs)
    return Lora(
        name, 4096, width, outs, (rank,) * count, (0.1,) * count, quantised=True, float32_update=True,
        frozen=FROZEN_LAYERS,
    )  # fmt: skip


GATE_AND_UP = layer("Llama 1B, gate and up", 2048, (8192, 8192), 16)
LAYERS = [
    layer("Llama 1B, q, k and v", 2048, (2048, 512, 512), 16),
    layer("Llama 1B, o", 2048, (2048,), 16),
    GATE_AND_UP,
    layer("Llama 1B, down", 8192, (2048,), 16),
    layer("RoBERTa, q and v", 768, (768, 768), 8),
]


def step(problem):
    inputs = replace(problem, rows=1).inputs(torch.device("cpu"), torch.bfloat16)
    for name in ("x", *(f"base{end}" for end in problem.endings)):  # nothing reads them, so their pages cost nothing
        inputs[name] = inputs[name].new_empty(problem.rows, inputs[name].shape[1]).requires_grad_(name == "x")
    outs = list(problem.run(inputs, "triton").values())
    leaves = [tensor for tensor in inputs.values() if tensor.requires_grad]
    torch.autograd.grad(outs, leaves, [torch.empty_like(out) for out in outs])


@pytest.fixture
def launched(monkeypatch):
    """Each kernel's grid and arguments."""
    found = {}
    monkeypatch.setattr(handles, "launch", lambda kernel, *args, **_: found.update({kernel.__name__: args}))
    monkeypatch.setattr(triton_runtime, "PROCESSORS_WITHOUT_A_GPU", launches.H100_PROCESSORS)
    with stub_driver("sm_90"):
        yield found


@pytest.mark.parametrize("problem", LAYERS, ids=name_of)
def test_the_sums_over_rows_give_each_processor_about_two_programs_or_more(problem, launched):
    step(problem)
    for kernel in ("low_rank_up_grad", "lora_down_grad"):
        assert math.prod(launched[kernel][0]) >= 256, kernel


def test_the_parts_are_small_beside_a_wide_gradient(launched):
    step(GATE_AND_UP)
    _, d_outs, *_, d_hidden, parts = launched["low_rank_up_grad"]
    wide = launches.size_of(d_outs)
    assert launches.size_of(d_hidden) <= wide / 32 and parts.nbytes <= wide / 5


@pytest.mark.oldest
def test_no_compilation_depends_on_the_number_of_rows(monkeypatch):
    asked = set()
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda *, fn, key, **_: asked.add((fn.name, key)) or 1)
    monkeypatch.setattr(triton_runtime, "PROCESSORS_WITHOUT_A_GPU", launches.H100_PROCESSORS)
    with stub_driver("sm_90", fresh=True):
        for rows in (1, 2, 16, 33, 512, 1024, 4099):
            step(replace(LAYERS[0], rows=rows))
    assert len(asked) == 5


def test_the_counter_sees_a_draw_of_the_seed_and_an_addend_that_is_written():
    d_x = torch.empty(4, 8)
    with launches.Counter() as counter:
        torch.randint(9, (1,))
        counter.kernel("lora_down_grad", d_x, d_x)
    assert [size for _, size in counter.launches] == [8, 2 * d_x.nbytes]
