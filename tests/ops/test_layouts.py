"""Tensors as users really pass them: transposed, sliced, empty, far apart."""

import math

import pytest
import torch
from harness.judge import DTYPES, assert_passes, name_of

from peft_kernels.backends import native
from peft_kernels.check.problems import Activate, AddNorm, Attention, Gathered, Grid, Lora, Loss, LowRank, Rope

pytestmark = [pytest.mark.usefixtures("poisoned_memory"), pytest.mark.sanitizers]

PROBLEMS = [
    Attention("", queries=20, size=16, mask="random", bias="hqk", return_gate=True),
    LowRank("narrow", rows=20, width=32),
    LowRank("wide", rows=20, width=32, rank=72),
    Lora("pair", rows=20, width=32, outs=(24, 16), ranks=(8, 72), dropouts=(0.0, 0.0), given_base=True),
    Lora("single", rows=20, width=32, outs=(24,), route="single"),
    Grid("", batch=2, length=20, width=32, out=24, grid=(3, 4)),
    Grid("short", batch=3, length=1, width=32, out=24, grid=(3, 4)),
    Activate("", rows=20, width=32),
    Gathered("", length=7, width=32, out=24),
    AddNorm("", rows=20, width=32),
    Rope("", length=5, size=16, norm=True, own_positions=True),
    Loss("", rows=20, width=32, classes=90, smoothing=0.1),
]


def transposed(tensor):
    order = list(reversed(range(tensor.dim())))
    return tensor.permute(order).contiguous().permute(order)


def every_other(tensor):
    return torch.stack([tensor, tensor], dim=-1)[..., 0]


def sliced(tensor):
    """Rows that start off their alignment, inside a larger tensor of rubbish."""
    rubbish = math.nan if tensor.is_floating_point() else 1
    return torch.nn.functional.pad(tensor, (1, 2), value=rubbish)[..., 1:-2]


def sliced_aligned(tensor):
    return torch.cat([tensor, tensor, tensor], dim=-1).chunk(3, dim=-1)[1]


def broadcast(tensor):
    return tensor[:1].expand_as(tensor)


def rearranged(inputs, change):
    return {name: change(tensor.detach()).requires_grad_(tensor.requires_grad) for name, tensor in inputs.items()}


@pytest.mark.parametrize(
    "change", [transposed, every_other, sliced, sliced_aligned, broadcast, torch.Tensor.contiguous]
)
@pytest.mark.parametrize("dtype", DTYPES[:2], ids=name_of)
@pytest.mark.parametrize("problem", PROBLEMS, ids=name_of)
def test_any_strides(target, problem, dtype, change):
    assert_passes(problem, target, inputs=rearranged(problem.inputs(target.device, dtype), change))


@pytest.mark.parametrize(
    "problem",
    [
        Attention("ones", batch=1, heads=1, queries=1, size=1, prefix=1, mask="right", bias="bhqk"),
        Attention("one key", queries=3, keys=1, prefix=0),
        Attention("bias along queries", bias="hq", queries=9),
        LowRank("ones", rows=1, width=1, rank=1, activation="silu"),
        Lora("ones", rows=1, width=1, outs=(1,), ranks=(1,)),
        Grid("ones", batch=1, length=1, width=1, out=1, grid=(1, 1)),
        Gathered("ones", ids=(0,), length=1, width=1, out=1, ranks=(1,)),
        Activate("ones", rows=1, width=1),
        AddNorm("one row", rows=1, width=5, rms=True),
        Rope("ones", batch=1, length=1, heads=1, size=2),
    ],
    ids=name_of,
)
def test_axes_of_size_one(target, problem):
    assert_passes(problem, target)


@pytest.mark.on(*native.instruction_sets())
@pytest.mark.parametrize(
    "problem",
    [
        Attention("two keys", batch=1, heads=1, queries=2, size=8, prefix=0, bias="bhk", causal=True),
        Attention("one key each", batch=1, heads=1, queries=150, keys=3, prefix=0, mask="blocks", dropout=0.2),
        Attention("one prefix key", queries=150, keys=0, prefix=1),
    ],
    ids=name_of,
)
def test_a_key_that_takes_all_of_the_weight_leaves_no_noise_in_the_gradients(target, problem):
    assert_passes(problem, target)


@pytest.mark.may_launch_nothing
@pytest.mark.parametrize(
    "problem",
    [
        Attention("no rows", batch=0, bias="hqk"),
        Attention("no queries", queries=0, keys=5, return_gate=True),
        Attention("nothing to see", keys=0, prefix=0, return_gate=True),
        Attention("nothing to see, ungated", keys=0, prefix=0, return_gate=True, gated=False),
        Attention("no keys, with a mask", keys=0, mask="right", bias="hqk"),
        LowRank("no rows", rows=0),
        Lora("no rows", rows=0),
        Grid("no rows", batch=0),
        Grid("no tokens", length=0),
        Activate("no rows", rows=0),
        Gathered("no tokens", length=0),
        AddNorm("no rows", rows=0),
        Rope("no tokens", length=0, norm=True),
        Rope("no rows", batch=0),
        Loss("no rows", rows=0),
    ],
    ids=name_of,
)
def test_empty_inputs(target, problem):
    assert_passes(problem, target)


@pytest.mark.parametrize("problem", PROBLEMS, ids=name_of)
def test_stride_zero_incoming_gradient(target, problem):
    inputs = problem.inputs(target.device, torch.float32)
    leaves = [tensor for tensor in inputs.values() if tensor.requires_grad]
    ours, plain = (
        torch.autograd.grad(sum(out.sum() for out in problem.run(inputs, backend).values()), leaves)
        for backend in (target.backend, "reference")
    )
    torch.testing.assert_close(ours, plain, rtol=1e-5, atol=2e-5)


def far_apart(tensor, axis):
    """The same values, with the last index of one axis more than 2**31 elements from the first."""
    strides = list(tensor.contiguous().stride())
    strides[axis] = (2**31 // (tensor.shape[axis] - 1) // 16 + 1) * 16
    size = 1 + sum((n - 1) * stride for n, stride in zip(tensor.shape, strides, strict=True))
    storage = torch.empty(size, dtype=tensor.dtype, device=tensor.device)  # untouched pages cost nothing
    return storage.as_strided(tensor.shape, strides).copy_(tensor.detach()).requires_grad_(tensor.requires_grad)


FAR_ATTENTION = Attention("", batch=3, heads=3, queries=5, size=16, own_prefixes=True, mask="random", bias="bhqk")
LONG_ATTENTION = Attention("", batch=1, heads=1, queries=3, keys=1100, size=16)  # too close for a launcher to copy


@pytest.mark.on("cpu", "gpu", "interpreter")
@pytest.mark.parametrize(
    ("problem", "name", "axis"),
    [
        *((FAR_ATTENTION, name, axis) for name in ("q", "k", "position_bias") for axis in (0, 1, 2)),
        (FAR_ATTENTION, "prefix_v", 0),
        (FAR_ATTENTION, "mask", 2),
        (FAR_ATTENTION, "mask", 3),
        (LONG_ATTENTION, "v", 2),
        (LowRank("", rows=3, width=32), "x", 0),
        (LowRank("", rows=1100, width=32), "x", 0),
        (LowRank("", rows=1100, width=32), "residual", 0),
        (LowRank("", rows=9, width=32), "up", 0),
        (Lora("", rows=1100, width=32, outs=(16,), route="single"), "x", 0),
        (Lora("", rows=1100, width=32, outs=(16,), given_base=True), "base", 0),
        (Grid("", batch=1, length=1100, width=32, out=16, grid=(2, 4)), "x", 1),
        (Grid("", batch=1, length=3, width=32, out=1100, grid=(2, 4)), "weight", 0),
        (Activate("", rows=3, width=32), "up", 0),
        (AddNorm("", rows=3, width=32), "x", 0),
    ],
    ids=lambda value: getattr(value, "op", str(value)),
)
def test_offsets_past_two_to_the_31(target, problem, name, axis):
    inputs = problem.inputs(target.device, torch.float16)
    inputs[name] = far_apart(inputs[name], axis)
    assert_passes(problem, target, inputs=inputs)
