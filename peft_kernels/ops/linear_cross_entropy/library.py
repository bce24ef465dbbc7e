"""The loss over chunks of the vocabulary, with a running softmax, as attention goes over tiles of keys.

The gradient of x is the softmax's mean of the weight's rows, less the label's row. So forward finds it in the same
pass, and a frozen head takes two matmuls in all. A backend's kernel does all the work between them, in place.
"""

from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from peft_kernels.ops import products
from peft_kernels.ops.linear_cross_entropy.call import LIFT, Call, Chunk, Running
from peft_kernels.ops.registration import launcher, register, spread

CHUNK = {"cpu": 1 << 20, "cuda": 1 << 26}  # logits at a time: within a CPU's cache, and worth a GPU's launches
FEWEST_CLASSES = 512  # of a chunk, so that its matmuls stay deep
MOST_CLASSES = 1 << 15  # so that a row is still in the cache for a kernel's second pass over it


def _kernels(backend: str | None, x: Tensor) -> ModuleType:
    return launcher("linear_cross_entropy", backend or ("cpu" if x.is_cpu else "triton"))


def _logit_dtype(call: Call) -> torch.dtype:
    """Where our own matmul widens its operands in any case, float32. Else they are rounded as a plain head's are."""
    widens = products.takes(call.x.shape[0], call.weight) and products.cpu_lacks(call.weight.dtype)
    return torch.float32 if widens else call.x.dtype


def _chunks(call: Call) -> Iterator[tuple[Chunk, Tensor, Tensor]]:
    """Each one, its logits without the padding, and its rows of the weight. All take the same memory in turn."""
    x, weight, bias = call[:3]
    rows, classes, dtype = x.shape[0], weight.shape[0], _logit_dtype(call)
    most = min(max(CHUNK["cpu" if x.is_cpu else "cuda"] // rows, FEWEST_CLASSES), MOST_CLASSES) // 64 * 64
    chunks = -(-classes // most)
    size = -(-classes // (64 * chunks)) * 64
    memory = x.new_empty(rows, size, dtype=dtype)
    for first in range(0, classes, size):
        count = min(size, classes - first)
        logits = memory if count == size else memory[:, :count]
        part = weight if chunks == 1 else weight[first : first + count]
        if bias is None:
            products.multiply(x, part.T, logits)
        elif products.takes(rows, part):
            products.multiply(x, part.T, logits.copy_(bias[first : first + count]), adds=True)
        else:
            torch.addmm(bias[first : first + count], x, part.T, out=logits)
        yield Chunk(memory, count, first), logits, part


def _sum_of_rows(weight: Tensor) -> Tensor:
    """In pieces, since on a CPU PyTorch first makes a float32 copy."""
    pieces = weight.split(max(CHUNK["cpu" if weight.is_cpu else "cuda"] // weight.shape[1], 1))
    return torch.stack([piece.sum(0, dtype=torch.float32) for piece in pieces]).sum(0)


def _empty_outputs(x: Tensor, *rest: Any) -> tuple[Tensor, Tensor, Tensor]:
    losses, with_slopes = x.new_empty(x.shape[0], dtype=torch.float32), rest[5]
    return losses, losses.new_empty(x.shape[0], 1), losses.new_empty(x.shape if with_slopes else 0)


def _forward(
    x: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, smoothing: float, softcap: float, with_slopes: bool,
    backend: str | None = None,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """Each row's loss, the logarithm of its sum of exponentials, and the loss's gradient by the row."""
    call, kernels = Call(x, weight, bias, labels.contiguous(), smoothing, softcap), _kernels(backend, x)
    losses, lse, mean = _empty_outputs(*call, with_slopes)
    if not x.shape[0]:
        return losses, lse, mean
    part = x.new_empty(x.shape, dtype=_logit_dtype(call)) if with_slopes else None
    running = Running(losses.new_empty(x.shape[0], 4), mean if with_slopes else None, part)
    # Smoothing takes a share of the sum of the weight's rows. Under a cap each counts by its logit's slope.
    summed = cap_slopes = None
    if with_slopes and smoothing:
        summed = torch.zeros_like(mean) if softcap else _sum_of_rows(weight)
    for chunk, weights, rows in _chunks(call):
        if summed is not None and softcap and cap_slopes is None:
            cap_slopes = torch.empty_like(chunk.logits)
        kernels.forward(call, chunk, running, cap_slopes)
        if part is None:
            continue
        if summed is not None and cap_slopes is not None:
            summed.add_(products.multiply(cap_slopes[:, : chunk.classes], rows, part), alpha=LIFT)
        products.multiply(weights, rows, part)
    kernels.finish(call, running, summed, losses, lse)
    return losses, lse, mean


def _empty_grads(wanted: Sequence[bool], d_losses: Tensor, lse: Tensor, x: Tensor, *rest: Any) -> list[Tensor]:
    return [like.new_empty(like.shape) for like, want in zip(rest, wanted, strict=False) if want]


def _head_backward(
    wanted: Sequence[bool], d_losses: Tensor, lse: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None,
    labels: Tensor, smoothing: float, softcap: float, backend: str | None = None,
) -> list[Tensor]:  # fmt: skip
    """For a head that trains, each chunk's logits are made again."""
    grads = _empty_grads(wanted, d_losses, lse, x, weight, bias)
    if not x.shape[0]:
        return [grad.zero_() for grad in grads]
    (d_weight, d_bias), d_losses = spread(wanted, grads), d_losses.contiguous()
    call, kernels = Call(x, weight, bias, labels.contiguous(), smoothing, softcap), _kernels(backend, x)
    for chunk, d_logits, _ in _chunks(call):
        kernels.backward(call, chunk, lse, d_losses)
        classes = slice(chunk.first, chunk.first + chunk.classes)
        if d_weight is not None:
            products.multiply(d_logits.T, x, d_weight[classes], rounds=False)
        if d_bias is not None:
            d_bias[classes] = d_logits.sum(0)
    return grads


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor]) -> None:
    x, weight, bias, labels, smoothing, softcap, _, backend = inputs
    ctx.options = smoothing, softcap, backend
    ctx.wanted = [weight.requires_grad, bias is not None and bias.requires_grad]
    ctx.save_for_backward(output[2], *((output[1], x, weight, bias, labels) if any(ctx.wanted) else ()))
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, d_losses: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
    if d_losses is None:
        return (None,) * len(ctx.needs_input_grad)
    if torch.is_grad_enabled() and not torch.compiler.is_compiling():
        raise RuntimeError('the fused loss has no second derivative; run the forward under use_backend("reference")')
    slopes, *saved = ctx.saved_tensors
    grads = spread(ctx.wanted, head_backward(ctx.wanted, d_losses, *saved, *ctx.options) if saved else [])
    d_x = slopes * d_losses[:, None] if ctx.needs_input_grad[0] else None
    return d_x, *grads, *[None] * (len(ctx.needs_input_grad) - 3)


forward = register("linear_cross_entropy", _forward, _empty_outputs, _save, _differentiate)
head_backward = register("linear_cross_entropy_backward", _head_backward, _empty_grads)
