"""DoRA (Liu et al., 2024) on `lora_linears`: LoRA's result, with each output scaled by `magnitude / norm`.

The norm is that of a row of `weight + scale * up down`. It is a constant to autograd, as in peft, and is computed for
every call: nothing tells of a weight that was changed through `.data`.
"""

import contextlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from peft_kernels.backends import choice, rng, trust
from peft_kernels.ops import four_bit, products
from peft_kernels.ops.activate import library, reference
from peft_kernels.ops.activate.call import Call
from peft_kernels.ops.arguments import (
    FLOATS,
    as_rows,
    autocast_dtype,
    check_shape,
    check_tensor,
    operand,
    product_dtype,
)
from peft_kernels.ops.lora_linear.api import seeded_lora_linears
from peft_kernels.ops.lora_linear.call import Projection
from peft_kernels.ops.products import FourBit
from peft_kernels.ops.registration import register

_TINY = 1e-20  # in place of a divisor of zero
_CPU_BLOCK, _GPU_BLOCK = 1 << 18, 1 << 23  # elements of a weight that are widened at once: a CPU's stay in its cache


class Quantised(NamedTuple):
    """A frozen weight that is dequantised once in forward and again in backward, and is never kept."""

    dequantise: Callable[[], Tensor]  # as [out, in]
    dtype: torch.dtype  # of its matmuls, without autocast
    packed: FourBit | None = None  # where the CPU's kernels read it, and it is not dequantised at all


class Dora(NamedTuple):
    """One linear layer with DoRA. With `g = magnitude / norm` and `d = drop(x)` its result is

        x weight^T + bias + (g - 1) * d weight^T + g * scale * d down^T up^T

    `base` stands for the first two terms. Without dropout, `base - bias` then stands for `d weight^T` too.
    """

    weight: Tensor | Quantised  # [out, in]
    bias: Tensor | None
    down: Tensor  # [rank, in]
    up: Tensor  # [out, rank]
    magnitude: Tensor  # [out]
    base: Tensor | None = None  # [..., out]
    scale: float = 1.0
    dropout: float = 0.0
    scales_base: bool = True  # False makes `d weight^T` from the weight, even without dropout
    rounds: bool = True  # as `products.multiply` takes it


def _block_rows(down: Tensor, up: Tensor) -> int:
    return max(min((_CPU_BLOCK if down.is_cpu else _GPU_BLOCK) // down.shape[-1], up.shape[0] // 2), 1)


def _norm(weight: Tensor, down: Tensor, up: Tensor, scale: float) -> list[Tensor]:
    is_wide = weight.dtype == torch.promote_types(down.dtype, torch.float32)
    return _norm_of_blocks([weight] if is_wide else weight.split(_block_rows(down, up)), down, up, scale)


def _norm_of_blocks(blocks: Iterable[Tensor], down: Tensor, up: Tensor, scale: float) -> list[Tensor]:
    """By rows, `|W + s B A|² = |W|² + <B, 2 s W A^T + s² B A A^T>`."""
    wide = torch.promote_types(down.dtype, torch.float32)
    down, up = down.to(wide), up.to(wide)
    lengths, crossed = [], []
    with torch.autocast(down.device.type, enabled=False) if autocast_dtype(down.device) else contextlib.nullcontext():
        for block in blocks:
            block = block.to(wide)
            lengths.append(torch.linalg.vector_norm(block, dim=1))
            crossed.append(F.linear(block, down))
        length, cross = (parts[0] if len(parts) == 1 else torch.cat(parts) for parts in (lengths, crossed))
        cross = torch.addmm(cross, up, F.linear(down, down), beta=2 * scale, alpha=scale * scale)
        return [torch.addcmul((up * cross).sum(1), length, length).clamp_min(0).sqrt()]


def _empty_norm(weight: Tensor, down: Tensor, up: Tensor, scale: float) -> list[Tensor]:
    return [up.new_empty(up.shape[0], dtype=torch.promote_types(down.dtype, torch.float32))]


_norm_op = register("dora_norm", _norm, _empty_norm)  # a compiler would unroll the blocks


def weight_norm(weight: Tensor | FourBit, down: Tensor, up: Tensor, scale: float) -> Tensor:
    """The norm of each row of `weight + scale * up down`, in float32 at least. No tensor of that size is made."""
    if isinstance(weight, FourBit):
        return _norm_of_blocks(four_bit.blocks(weight, _block_rows(down, up)), down.detach(), up.detach(), scale)[0]
    check_tensor("weight", weight, down.device, FLOATS)
    check_shape("weight", weight, "out, in", up.shape[0], down.shape[-1])
    run = _norm_op if torch.compiler.is_compiling() and not choice.is_traced() else _norm
    return run(weight.detach(), down.detach(), up.detach(), scale)[0]


def gain(weight: Tensor | FourBit, down: Tensor, up: Tensor, magnitude: Tensor, scale: float) -> Tensor:
    """`magnitude / norm`. The norm is rounded as the magnitude was, so that a new layer's gain is exactly 1."""
    norm = weight_norm(weight, down, up, scale)
    check_tensor("magnitude", magnitude, down.device, FLOATS)
    check_shape("magnitude", magnitude, "out", up.shape[0])
    return magnitude / norm.to(magnitude.dtype).to(norm.dtype).clamp_min(_TINY)


def _column_sums(a: Tensor, b: Tensor, dtype: torch.dtype) -> Tensor:
    """Of `a * b`. float16 is too narrow for the terms, under a loss scale above all."""
    return (a * (b.float() if b.dtype == torch.float16 else b)).reshape(-1, a.shape[-1]).sum(0, dtype=dtype)


class _Scale(torch.autograd.Function):
    """`z * gain + shift`, with no result in the gain's wider dtype."""

    @staticmethod
    def forward(ctx: Any, z: Tensor, gain: Tensor, shift: Tensor | None, dtype: torch.dtype) -> Tensor:
        ctx.save_for_backward(z if ctx.needs_input_grad[1] else None, gain)
        ctx.dtype, y = z.dtype, torch.empty_like(z, dtype=dtype)
        return torch.mul(z, gain, out=y) if shift is None else torch.addcmul(shift, z, gain, out=y)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_y: Tensor) -> tuple[Tensor | None, ...]:
        (z, gain), (wants_z, _, wants_shift, _) = ctx.saved_tensors, ctx.needs_input_grad
        d_gain = None if z is None else _column_sums(d_y, z, gain.dtype)
        d_z = torch.mul(d_y, gain, out=torch.empty_like(d_y, dtype=ctx.dtype)) if wants_z else None
        return d_z, d_gain, d_y if wants_shift else None, None  # autograd sums a bias's


class _GainFromResult(torch.autograd.Function):
    """Passes on y, which is a multiple of `factor`. That is the gain as a constant, with no zero in it."""

    @staticmethod
    def forward(ctx: Any, y: Tensor, gain: Tensor, factor: Tensor) -> Tensor:
        ctx.save_for_backward(y, factor)
        return y.view_as(y)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_y: Tensor) -> tuple[Tensor | None, ...]:
        y, factor = ctx.saved_tensors
        return d_y, _column_sums(d_y, y, factor.dtype) / factor, None


def _takes_own_nodes(x: Tensor) -> bool:
    transformed = torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active()
    return not transformed and x.dtype != torch.float64 and choice.requested_backend() != "reference"


def _scaled(z: Tensor, gain: Tensor, shift: Tensor | None, dtype: torch.dtype) -> Tensor:
    if _takes_own_nodes(z):
        return _Scale.apply(z, gain, shift, dtype)
    return (z * gain if shift is None else torch.addcmul(shift, z, gain)).to(dtype)


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, rounds: bool = True) -> Tensor:
    eager = not torch.compiler.is_compiling() and choice.requested_backend() in ("auto", "cpu")
    ours = eager and products.takes(x.shape[:-1].numel(), weight)
    return products.linear(x, weight, bias, rounds) if ours else F.linear(x, weight, bias)


class _QuantisedLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, dequantise: Callable[[], Tensor]) -> Tensor:
        ctx.dequantise = dequantise
        return _linear(x, weight)

    @staticmethod
    def backward(ctx: Any, d_y: Tensor) -> tuple[Tensor, None, None]:
        return _linear(d_y, ctx.dequantise().to(d_y.dtype).T), None, None


def _matmul(layer: Dora, weight: Any, x: Tensor) -> Callable[[Tensor, Tensor | None], Tensor]:
    """`F.linear` by the layer's weight, which is cast once. A quantised layer's result has the dtype of x."""
    if not isinstance(source := layer.weight, Quantised):
        weight = operand("weight", weight, first := operand("x", x))
        return lambda x, bias: _linear(
            x.to(first.dtype), weight, None if bias is None else bias.to(first.dtype), layer.rounds
        )
    dtype = autocast_dtype(x.device) or source.dtype
    weight = source.packed or weight.to(dtype)

    def linear(rows: Tensor, bias: Tensor | None) -> Tensor:
        if source.packed:
            y = four_bit.linear(rows.to(dtype), weight, None, layer.rounds)
        else:
            y = _QuantisedLinear.apply(rows.to(dtype), weight, source.dequantise)
        return (y if bias is None else y + bias).to(x.dtype)

    return linear


def _dropped(x: Tensor, seed: Tensor, rate: float) -> Tensor:
    """By the mask that `lora_linears` draws from this seed for its first projection."""
    variant: trust.Variant = ()
    if trust.wants_variant(x.device):
        variant = trust.variant(rate, width=x.shape[-1], activation=None, gated=False)
    name = choice.backend_for(choice.requested_backend(), x.device, x.dtype, None, "activate", variant=variant)
    call = Call(as_rows("x", x), None, seed, "none", rate)
    return (reference.activate(call) if name == "reference" else library.activate(call, name)).view(x.shape)


def _projection(x: Tensor, layer: Dora, weight: Any, g: Tensor, seed: Tensor | None) -> Projection:
    """The terms without the update are its base. The gain goes into `up`, so a float32 update stays in float32."""
    base, bias = layer.base, layer.bias
    if base is not None and seed is None and layer.scales_base:
        base = _scaled(base, g, None if bias is None else bias * (1 - g), base.dtype)
    elif base is None and seed is None:
        z = _matmul(layer, weight, x)(x, None)
        base = _scaled(z, g, bias, z.dtype)
    else:
        linear, dropped = _matmul(layer, weight, x), x if seed is None else _dropped(x, seed, layer.dropout)
        base = linear(x, bias) if base is None else base
        base = _scaled(linear(dropped, None), g - 1, base, base.dtype)
    up = (layer.up * g[:, None]).to(layer.up.dtype)
    return Projection(None, None, layer.down, up, base, layer.scale, layer.dropout)


def dora_linears(x: Tensor, layers: Sequence[Dora], results_are_kept: bool = False) -> list[Tensor]:
    """Up to three layers on one input. Without dropout, their updates share one pass over x.

    `results_are_kept` says that the reader saves the results for backward, and that nobody edits them. Where a result
    is a multiple of the gain, it then gives the magnitude's gradient, and nothing else of its size is saved.
    """
    if len(layers) > 1 and any(layer.dropout for layer in layers):
        return [dora_linears(x, [layer], results_are_kept)[0] for layer in layers]
    check_tensor("x", x, layers[0].down.device, FLOATS)
    seed = rng.draw_seed(x.device) if layers[0].dropout else None
    # float16 has no number that is as good as zero, and from which a result can still be read.
    kept = results_are_kept and seed is None and product_dtype(x) != torch.float16 and _takes_own_nodes(x)
    projections, gains = [], {}
    for index, layer in enumerate(layers):
        check_shape("down", layer.down, "rank, in", None, x.shape[-1])
        weight = own.packed or own.dequantise() if isinstance(own := layer.weight, Quantised) else own
        g = gain(weight, layer.down, layer.up, layer.magnitude, layer.scale)
        if layer.bias is not None:
            check_shape("bias", layer.bias, "out", len(g))
        if layer.base is not None:
            check_shape("base", layer.base, "..., out", *x.shape[:-1], len(g))
        if kept and g.requires_grad and layer.bias is None and (layer.base is None or layer.scales_base):
            gains[index] = g, (g := g.detach().masked_fill(g.abs() < _TINY, _TINY))
        projections.append(_projection(x, layer, weight, g, seed))
    results = seeded_lora_linears(x, projections, seed)
    return [_GainFromResult.apply(y, *gains[i]) if i in gains else y for i, y in enumerate(results)]
