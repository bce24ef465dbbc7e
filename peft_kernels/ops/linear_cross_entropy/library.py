"""The loss over chunks of the vocabulary, with a running softmax, as attention goes over tiles of keys.

The gradient of x is the softmax's mean of the weight's rows, less the label's row. So forward finds it in the same
pass, and a frozen head takes two products in all. They are the vendor's on every backend, as are the few passes over a
chunk between them.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from peft_kernels.ops import products
from peft_kernels.ops.linear_cross_entropy.call import IGNORED, Call
from peft_kernels.ops.registration import register, spread

CHUNK = {"cpu": 1 << 20, "cuda": 1 << 26}  # logits at a time: within a CPU's cache, and worth a GPU's launches
FEWEST_CLASSES = 512  # of a chunk, so that its products stay deep


def _product(a: Tensor, b: Tensor) -> Tensor:
    """In float32, from half-precision operands too."""
    if products.takes(len(a), b):
        return products.multiply(a, b, a.new_empty(len(a), b.shape[1], dtype=torch.float32))
    if b.is_cuda and b.dtype != torch.float32:
        return torch.mm(a.to(b.dtype), b, out_dtype=torch.float32)
    return torch.mm(a.to(b.dtype), b).float()


def _chunks(call: Call) -> Iterator[tuple[slice, Tensor, Tensor | None, Tensor, Tensor]]:
    """Each one's classes, its logits, the soft cap's slope, each label's column, and whether the label is there."""
    size = max(CHUNK[call.x.device.type] // max(len(call.x), 1), FEWEST_CLASSES) // 64 * 64
    for first in range(0, len(call.weight), size):
        classes = slice(first, first + size)
        logits, slope = _product(call.x, call.weight[classes].T), None
        if call.bias is not None:
            logits += call.bias[classes]
        if call.softcap:
            slope = 1 - logits.div_(call.softcap).tanh_().square()
            logits *= call.softcap
        column = call.labels[:, None] - first
        inside = column.clamp(0, logits.shape[1] - 1)
        yield classes, logits, slope, inside, inside == column


def _empty_outputs(x: Tensor, *rest: Any) -> tuple[Tensor, Tensor, Tensor]:
    losses = x.new_empty(x.shape[0], dtype=torch.float32)
    return losses, losses.new_empty(x.shape[0], 1), losses.new_empty(x.shape if rest[-1] else 0)


def _forward(
    x: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, smoothing: float, softcap: float, with_slopes: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's loss, the logarithm of its sum of exponentials, and the loss's gradient by the row."""
    call, spread_share = Call(x, weight, bias, labels, smoothing, softcap), smoothing / len(weight)
    top = x.new_full((len(x), 1), torch.finfo(torch.float32).min, dtype=torch.float32)
    mass, aimed, label_slope = torch.zeros_like(top), torch.zeros_like(top), torch.ones_like(top)
    mean, spread_rows = top.new_zeros(x.shape if with_slopes else 0), top.new_zeros(())
    with torch.autocast(x.device.type, enabled=False):
        for classes, logits, slope, column, inside in _chunks(call):
            aimed += (1 - smoothing) * torch.where(inside, logits.gather(1, column), 0)
            if smoothing:
                aimed += spread_share * logits.sum(1, keepdim=True)
            top, earlier = torch.maximum(top, logits.amax(1, keepdim=True)), top
            decay, weights = (earlier - top).exp_(), logits.sub_(top).exp_()
            mass = mass * decay + weights.sum(1, keepdim=True)
            if not with_slopes:
                continue
            rows = weight[classes]
            mean.mul_(decay).add_(_product(weights if slope is None else weights.mul_(slope), rows))
            if slope is not None:
                label_slope = torch.where(inside, slope.gather(1, column), label_slope)
            if smoothing:
                spread_rows = spread_rows + (rows.float().sum(0) if slope is None else _product(slope, rows))
    counted = labels[:, None] != IGNORED
    if with_slopes:
        mean.div_(mass).sub_((1 - smoothing) * label_slope * weight[labels.clamp(min=0)] + spread_share * spread_rows)
        mean.masked_fill_(~counted, 0)
    return torch.where(counted[:, 0], ((top - aimed) + mass.log())[:, 0], 0), top + mass.log(), mean


def _empty_grads(wanted: Sequence[bool], d_losses: Tensor, lse: Tensor, x: Tensor, *rest: Any) -> list[Tensor]:
    return [like.new_empty(like.shape) for like, want in zip(rest, wanted, strict=False) if want]


def _head_backward(
    wanted: Sequence[bool], d_losses: Tensor, lse: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None,
    labels: Tensor, smoothing: float, softcap: float,
) -> list[Tensor]:  # fmt: skip
    """For a head that trains, each chunk's logits are made again."""
    grads = _empty_grads(wanted, d_losses, lse, x, weight, bias)
    d_weight, d_bias = spread(wanted, grads)
    shares = torch.where(labels != IGNORED, d_losses, 0)[:, None]
    with torch.autocast(x.device.type, enabled=False):
        for classes, logits, slope, column, inside in _chunks(Call(x, weight, bias, labels, smoothing, softcap)):
            d = logits.sub_(lse).exp_().sub_(smoothing / len(weight))
            d.scatter_add_(1, column, inside.float() * (smoothing - 1)).mul_(
                shares if slope is None else slope * shares
            )
            if d_weight is not None:
                d_weight[classes] = _product(d.T, x)
            if d_bias is not None:
                d_bias[classes] = d.sum(0)
    return grads


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor]) -> None:
    x, weight, bias, labels, *ctx.options, _ = inputs
    ctx.wanted = [weight.requires_grad, bias is not None and bias.requires_grad]
    ctx.save_for_backward(output[2], *((output[1], x, weight, bias, labels) if any(ctx.wanted) else ()))
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, d_losses: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
    if d_losses is None:
        return (None,) * 7
    if torch.is_grad_enabled() and not torch.compiler.is_compiling():
        raise RuntimeError('the fused loss has no second derivative; run the forward under use_backend("reference")')
    slopes, *saved = ctx.saved_tensors
    grads = spread(ctx.wanted, head_backward(ctx.wanted, d_losses, *saved, *ctx.options) if saved else [])
    return slopes * d_losses[:, None] if ctx.needs_input_grad[0] else None, *grads, None, None, None, None


forward = register("linear_cross_entropy", _forward, _empty_outputs, _save, _differentiate)
head_backward = register("linear_cross_entropy_backward", _head_backward, _empty_grads)
