"""What a fused layer asks of the launchers, beyond what the ops do, and what the C++ extension refuses."""

import pytest
import torch
from harness.judge import DTYPES, name_of

from peft_kernels.backends import rng
from peft_kernels.check.compare import compare_run
from peft_kernels.check.problems import AddNorm, Lora, LowRank
from peft_kernels.ops import products
from peft_kernels.ops.activate.call import Call as Activation
from peft_kernels.ops.add_norm import library as norm_library
from peft_kernels.ops.add_norm import reference as norm_reference
from peft_kernels.ops.add_norm.call import Grads as NormGrads
from peft_kernels.ops.add_norm.call import Norm
from peft_kernels.ops.lora_linear.call import Call as LoraCall
from peft_kernels.ops.lora_linear.call import Grads as LoraGrads
from peft_kernels.ops.low_rank import reference as low_rank_reference
from peft_kernels.ops.low_rank.call import Call as LowRankCall
from peft_kernels.ops.low_rank.call import Grads as LowRankGrads
from peft_kernels.ops.low_rank.call import Saved
from peft_kernels.ops.registration import launcher

pytestmark = [pytest.mark.usefixtures("poisoned_memory"), pytest.mark.sanitizers]
ON_CPUS = pytest.mark.on("avx512", "avx2", "portable")


def assert_rounded(found, exact):
    """Within two roundings of the largest value, or a few of float32's."""
    error = max(2 * torch.finfo(found.dtype).eps, 1e-6) * exact.abs().max().item()
    torch.testing.assert_close(found.double(), exact, rtol=0, atol=error)


def in_float64(*tensors):
    return [tensor.detach().double().requires_grad_() for tensor in tensors]


@pytest.mark.parametrize("rms", [False, True])
@pytest.mark.parametrize("stream", [torch.float32, torch.bfloat16], ids=name_of)
def test_a_norm_inside_the_residual_stream(target, stream, rms):
    """The sum goes on beside the result, which is in half precision even where the sum is not."""
    x, d_out, weight = (target.randn(*shape, dtype=torch.bfloat16) for shape in ((9, 77), (9, 77), (77,)))
    residual, addend = target.randn(9, 77, dtype=stream), target.randn(9, 77, dtype=stream)
    kernels, norm = launcher("add_norm", target.backend), Norm(weight, rng.draw_seed(x.device), 0.2, 1e-5, rms, 1.0)
    total, out = torch.empty_like(residual), torch.empty_like(x)
    parts = x.new_empty(kernels.slots(total), 2, 77, dtype=torch.float32)
    grads = NormGrads(torch.empty_like(total), torch.empty_like(x), parts)
    kernels.forward(x, residual, None, norm, total, out)
    kernels.backward(total, norm, d_out, grads, addend)

    x, residual, weight = in_float64(x, residual, weight)
    exact_total = residual + rng.dropped(x, norm.seed, norm.dropout)
    assert_rounded(total, exact_total)
    stored = exact_total + (total - exact_total).detach()
    normed = (torch.rms_norm if rms else torch.layer_norm)(stored, (77,), 1 + weight, eps=norm.eps)
    exact = torch.autograd.grad([normed, stored], [residual, x, weight], [d_out.double(), addend.double()])
    for found, expected in zip((out, grads.total, grads.x, parts.sum(0)[0]), (normed, *exact), strict=True):
        assert_rounded(found, expected)


def test_the_registered_norm_takes_a_shift(target):
    def run(inputs, backend):
        call = inputs["x"], inputs["residual"], None, Norm(inputs["weight"], None, 0.0, 1e-6, True, 1.0)
        return {
            "out": norm_reference.add_norm(*call) if backend == "reference" else norm_library.add_norm(*call, backend)
        }

    inputs = AddNorm("", rows=5, rms=True).inputs(target.device, torch.bfloat16)
    assert [verdict for verdict in compare_run(run, inputs, target.backend) if not verdict.passed] == []
    unshifted = AddNorm("", rms=True).run(inputs | {"weight": inputs["weight"].float() + 1}, "reference")["out"]
    assert_rounded(run(inputs, target.backend)["out"], unshifted.double())


@ON_CPUS
@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("used", [2, 0])
@pytest.mark.parametrize(("dtype", "width"), [(torch.float32, 96), (torch.float32, 77), (torch.bfloat16, 96)], ids=str)
def test_lora_adds_to_a_gradient(target, dtype, width, used, in_place):
    problem = Lora("", width=width, outs=(40, 24), ranks=(8, 16), dropouts=(0.3, 0.0))
    inputs, kernels = problem.inputs(target.device, dtype), launcher("lora_linear", "cpu")
    call = LoraCall(x := inputs["x"], problem.projections(inputs), rng.draw_seed(target.device), "vendor")
    d_outs, addend = [torch.randn(70, out, dtype=dtype) for out in problem.outs], torch.randn_like(x)
    exact = addend.double()
    for stream, (p, d_out) in enumerate(zip(call.projections[:used], d_outs, strict=False)):
        exact = exact + rng.dropped(
            p.scale * d_out.double() @ p.up.double() @ p.down.double(), call.seed, p.dropout, stream
        )
    grads = [LoraGrads(d_out if used else None, None, None, None) for d_out in d_outs]
    d_x = addend if in_place else torch.empty_like(x)
    kernels.backward(call, x.new_empty(70, 24), grads, d_x, addend)
    assert_rounded(d_x, exact)


@ON_CPUS
@pytest.mark.parametrize("rows", [3, 70])
@pytest.mark.parametrize("dtype", DTYPES[1:], ids=name_of)
def test_low_rank_takes_float32_weights_under_half_precision(target, dtype, rows):
    x, *weights = LowRank("", rows=rows, residual=None).inputs(target.device, torch.float32).values()
    x, kernels, options = x.to(dtype), launcher("low_rank", "cpu"), (None, None, False, 2.0, "gelu", 0.0)
    out, d_out, saved = torch.empty_like(x), torch.randn_like(x), Saved(x.new_empty(rows, 16), x.new_empty(rows, 16))
    grads = LowRankGrads(*map(torch.empty_like, (x, *weights)))
    kernels.forward(LowRankCall(x, *weights, *options), out, saved)
    kernels.backward(LowRankCall(x, *weights, *options), d_out, saved, grads)

    leaves = in_float64(x, *weights)
    exact = low_rank_reference.low_rank(LowRankCall(*leaves, *options))
    for found, expected in zip(
        (out, *grads), (exact, *torch.autograd.grad(exact, leaves, d_out.double())), strict=True
    ):
        assert_rounded(found.to(dtype), expected)


@pytest.mark.on("cpu")
@pytest.mark.parametrize(
    ("x", "out", "words"),
    [
        (torch.ones(3, 4), torch.ones(4, 3).T, r"cannot write a torch.float32 tensor on cpu with strides \(1, 3\)"),
        (torch.ones(3, 4, device="meta"), torch.ones(3, 4), "cannot read a torch.float32 tensor on meta"),
        (torch.ones(3, 4).double(), torch.ones(3, 4), "cannot read a torch.float64 tensor"),
        (torch.ones(1, 1, 1, 3, 4), torch.ones(3, 4), "cannot read a torch.float32 tensor on cpu with strides"),
    ],
    ids=["strided output", "device", "dtype", "five axes"],
)
def test_the_extension_refuses_what_it_cannot_address(target, x, out, words):
    with pytest.raises(ValueError, match=words):
        launcher("activate", "cpu").forward(Activation(x, None, None, "silu", 0.0), out)
    assert (out == 1).all()


@pytest.mark.on("cpu")
@pytest.mark.usefixtures("our_products")
def test_our_matmul_refuses_shapes_that_do_not_match(target):
    with pytest.raises(ValueError, match=r"a matmul of \[3, 4\] and \[5, 6\] does not give \[3, 6\]"):
        products.multiply(torch.ones(3, 4), torch.ones(5, 6), torch.ones(3, 6))
