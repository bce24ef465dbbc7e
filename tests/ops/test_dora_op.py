"""DoRA's op, against the formula with its whole updated weight."""

import pytest
import torch
import torch.nn.functional as F
from harness.families import ran
from harness.judge import DTYPES, name_of

import peft_kernels as pk
from peft_kernels.backends import rng
from peft_kernels.bench.timing import saved_for_backward
from peft_kernels.ops import dora
from peft_kernels.ops.dora import Dora, dora_linears

SCALE = 1.5


def tensors(device, dtype, update=None, rows=(3, 23), width=40, out=56, rank=5):
    """x, weight, bias, down, up and magnitude."""
    frozen = torch.randn(*rows, width), torch.randn(out, width) / width**0.5, torch.randn(out)
    own = torch.randn(rank, width) / width**0.5, torch.randn(out, rank) / 4, torch.randn(out)
    own[2][0] = 0
    return [t.to(device, d).requires_grad_() for some, d in ((frozen, dtype), (own, update or dtype)) for t in some]


def formula(x, weight, bias, down, up, magnitude, rate=0.0, seed=None):
    """In the dtypes that peft takes, except that no matmul by the weight is wider than the weight."""
    base, wide = F.linear(x, weight, bias), weight.to(down.dtype)
    gain = magnitude / (wide + SCALE * (up @ down)).norm(dim=1).detach()
    dropped = rng.dropped(x.to(down.dtype).flatten(0, -2), seed, rate).view(x.shape)
    plain = F.linear(dropped.to(x.dtype), weight) if rate else base if bias is None else base - bias
    return (base + ((gain - 1) * plain + gain * F.linear(F.linear(dropped, down), up) * SCALE)).to(x.dtype)


def with_gradients(y, inputs, d_y):
    return y, *torch.autograd.grad(y, [t for t in inputs if t is not None], d_y.to(y.dtype))


@pytest.mark.parametrize("way", ["bias", "no bias", "kept", "base", "dropout"])
@pytest.mark.parametrize("wide", [False, True], ids=["same", "float32 update"])
@pytest.mark.parametrize("dtype", DTYPES, ids=name_of)
def test_the_error_against_float64_is_that_of_plain_pytorch(target, monkeypatch, dtype, wide, way):
    seed, rate = rng.draw_seed(target.device), 0.25 if way == "dropout" else 0.0
    monkeypatch.setattr(rng, "draw_seed", lambda device: seed)
    inputs = tensors(target.device, dtype, torch.float32 if wide else None)
    inputs[2] = None if way in ("no bias", "kept") else inputs[2]
    doubles = [t if t is None else t.detach().double().requires_grad_() for t in inputs]
    base = F.linear(*inputs[:3]) if way == "base" else None
    [y] = dora_linears(inputs[0], [Dora(*inputs[1:], base, SCALE, rate)], results_are_kept=way == "kept")
    d_y = torch.randn_like(y)
    exact, plain = (with_gradients(formula(*some, rate, seed), some, d_y) for some in (doubles, inputs))
    for index, (ours, theirs, true) in enumerate(zip(with_gradients(y, inputs, d_y), plain, exact, strict=True)):
        assert ours.dtype == theirs.dtype
        assert (ours - true).norm() <= (3 if index else 2) * (theirs - true).norm(), index
    assert ran(target, "lora") == 1


@pytest.mark.parametrize("turned", [False, True])
@pytest.mark.parametrize("dtype", DTYPES, ids=name_of)
def test_the_norm_is_exact_to_float32_under_autocast_too(monkeypatch, dtype, turned):
    monkeypatch.setattr(dora, "_CPU_BLOCK", 40 * 9)
    _, weight, _, down, up, _ = tensors("cpu", dtype)
    with torch.autocast("cpu", torch.bfloat16):
        norm = dora.weight_norm(weight.T.contiguous().T if turned else weight, down, up, SCALE)
    assert norm.dtype == torch.float32 and not norm.requires_grad
    exact = (weight.double() + SCALE * up.double() @ down.double()).norm(dim=1)
    torch.testing.assert_close(norm.double(), exact, rtol=1e-6, atol=0)


def largest_allocation(step):
    """The profiler sees inside ops, where a dispatch mode does not."""
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        step()
    return max(event.nbytes() for event in profile.kineto_results.events() if event.name() == "[memory]")


@pytest.mark.on("cpu")
@pytest.mark.parametrize("rate", [0.0, 0.25])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=name_of)
def test_nothing_as_large_as_the_weight_is_made(target, dtype, rate):
    x, weight, *rest = tensors("cpu", dtype, torch.float32, rows=(8,), width=1024, out=1536)
    weight.requires_grad_(False)
    ours = largest_allocation(lambda: dora_linears(x, [Dora(weight, *rest, dropout=rate)])[0].sum().backward())
    assert ours < weight.numel() < largest_allocation(lambda: formula(x, weight, *rest))  # under a byte an element


@pytest.mark.on("cpu", "gpu")
def test_a_result_that_is_kept_anyway_is_the_only_one_saved_and_any_other_may_be_edited(target):
    x, weight, _, *rest = inputs = tensors(target.device, torch.float32)
    inputs[2], d_y = None, torch.randn(3, 23, 56, device=target.device)
    for kept in (True, False):
        with saved_for_backward() as saved:
            [y] = dora_linears(x, [Dora(weight, None, *rest, scale=SCALE)], results_are_kept=kept)
        assert list(saved.values()).count(y.nbytes) == 1
        assert (y.data_ptr() in saved) == kept
    expected = with_gradients(formula(*inputs).mul_(2), inputs, d_y)
    torch.testing.assert_close(with_gradients(y.mul_(2), inputs, d_y), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.on("cpu", "gpu")
def test_a_row_of_zeros_and_no_rows(target):
    update, weight = pk.nn.LoRAUpdate(8, 4, 2, dora=True).to(target.device), torch.randn(4, 8, device=target.device)
    weight[1] = 0
    update.reset_magnitude(weight)
    for x in (target.randn(5, 8), target.randn(0, 8)):
        torch.testing.assert_close(y := update(x, weight), F.linear(x, weight))
        assert all(grad.isfinite().all() for grad in torch.autograd.grad(y.sum(), [x, *update.parameters()]))


def test_the_reference_has_second_derivatives():
    x, weight, bias, down, up, magnitude = tensors("cpu", torch.float64, rows=(2,), width=3, out=4, rank=2)

    def run(x, bias, magnitude):
        return dora_linears(x, [Dora(weight, bias, down, up, magnitude)])[0]

    assert torch.autograd.gradgradcheck(run, (x, bias, magnitude))


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda update, x: update(x, base=x[:, :4]), "DoRA needs the layer's weight"),
        (lambda update, x: update(x, torch.ones(5, 8)), r"weight has shape \[5, 8\]"),
        (lambda update, x: update(x, torch.ones(4, 8), torch.ones(1)), r"bias has shape \[1\]"),
        (lambda update, x: update.projection(torch.ones(4, 8), None), "no place for DoRA's magnitude"),
        (lambda update, x: update.as_update(), "no place for DoRA's magnitude"),
        (lambda update, x: pk.nn.LoRAUpdate(8, 4, 2).reset_magnitude(x), "make it with dora=True"),
    ],
)
def test_bad_calls_are_named(call, words):
    with pytest.raises(ValueError, match=words):
        call(pk.nn.LoRAUpdate(8, 4, 2, dora=True), torch.ones(3, 8))
