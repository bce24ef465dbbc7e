"""The public function: checks its arguments, then hands one `Call` to a backend."""

import torch
from torch import Tensor

from peft_kernels.backends import choice, cuda, trust
from peft_kernels.ops.arguments import FLOATS, autocast_dtype, check_shape, check_tensor, operand
from peft_kernels.ops.hypergrid_linear import library, reference
from peft_kernels.ops.hypergrid_linear.call import Call
from peft_kernels.ops.low_rank.api import kernel_limit as _limit
from peft_kernels.ops.packing import checked_offsets


def kernel_limit(width: int) -> str | None:
    """Why no kernel takes this size, or None."""
    return _limit(1, width)


def check_grid(rows: int, cols: int, out_features: int, in_features: int) -> None:
    """Raise unless the grid divides an [out, in] matrix, and name the nearest sizes that do."""
    faults = []
    for name, count, size in (("rows", rows, out_features), ("cols", cols, in_features)):
        if count < 1 or size % count:
            divisors = [n for n in range(1, size + 1) if size % n == 0]
            nearby = [n for n in divisors if n < count][-2:] + [n for n in divisors if n > count][:2]
            faults.append(f"for {name}, nearby sizes that divide {size} are {', '.join(map(str, nearby))}")
    if faults:
        raise ValueError(
            f"a grid of {rows} × {cols} does not divide the {out_features} × {in_features} weight; {'; '.join(faults)}"
        )


def _variant(call: Call) -> trust.Variant:
    """Short, middling and long sequences have tiles of their own."""
    mean = len(call.x) // max(len(call.gate), 1)
    length = 10 if mean <= 16 else 40 if mean <= 128 else 150
    return trust.variant(
        batch=2, length=length, packed=None if call.offsets is None else (length + 3, length - 3),
        width=call.weight.shape[1], out=len(call.weight), grid=tuple(call.gate.shape[1:]), bias=call.bias is not None,
        float32_gate=call.gate.dtype == torch.float32, frozen=() if call.weight.requires_grad else ("weight",),
    )  # fmt: skip


def hypergrid_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    gate: Tensor,
    *,
    cu_seqlens: Tensor | None = None,
    backend: str | None = None,
) -> Tensor:
    """`y_b = x_b (weight * blocks(gate_b))^T + bias`, where each gate value covers one contiguous block.

    Args:
        x: `[B, S, in]`.
        weight: `[out, in]`.
        bias: `[out]`, or None.
        gate: `[B, rows, cols]`, the whole multiplier, in x's dtype or float32. rows divides out, and cols divides in.
        cu_seqlens: for N packed sequences, `[N + 1]` offsets into x's B × S tokens, row after row. The gate
            is then `[N, rows, cols]`.
        backend: overrides `use_backend` for this call.

    Example:
        >>> x, weight, gate = torch.randn(2, 10, 48), torch.randn(32, 48), torch.rand(2, 4, 6)
        >>> hypergrid_linear(x, weight, None, gate).shape
        torch.Size([2, 10, 32])
    """
    x = operand("x", x)
    check_shape("x", x, "B, S, in", None, None, None)
    weight = operand("weight", weight, x)
    check_shape("weight", weight, "out, in", None, x.shape[2])
    if 0 in weight.shape:
        raise ValueError(f"weight has shape {list(weight.shape)}; it must have at least one input and one output")
    if bias is not None:
        bias = operand("bias", bias, x)
        check_shape("bias", bias, "out", weight.shape[0])
    mixed = autocast_dtype(x.device) is not None and x.dtype != torch.float64
    check_tensor("gate", gate, x.device, FLOATS[:3] if mixed else tuple(dict.fromkeys((x.dtype, torch.float32))))
    if cu_seqlens is None:
        check_shape("gate", gate, "B, rows, cols", x.shape[0], None, None)
    else:
        cu_seqlens = checked_offsets("cu_seqlens", cu_seqlens, x.device, x.shape[0] * x.shape[1])
        check_shape("gate", gate, "sequences, rows, cols", cu_seqlens.shape[0] - 1, None, None)
    check_grid(gate.shape[1], gate.shape[2], *weight.shape)

    no_cuda = cuda.obstacle(x.shape[0], x.shape[1], x.shape[2:], x, weight, bias, gate)
    no_cuda, limit = no_cuda if cu_seqlens is None else "its kernel takes no offsets", kernel_limit(max(weight.shape))
    call, requested = Call(x.flatten(0, 1), weight, bias, gate, cu_seqlens), choice.requested_backend(backend)
    variant = _variant(call) if trust.wants_variant(x.device) else ()
    name = choice.backend_for(requested, x.device, x.dtype, limit, "hypergrid_linear", no_cuda, variant)
    y = reference.hypergrid_linear(call) if name == "reference" else library.forward(*call, name)[0]
    return y.unflatten(0, x.shape[:2])
