"""The public function: checks its arguments, then hands one `Call` to a backend."""

import torch
from torch import Tensor

from peft_kernels.backends import choice, rng, trust
from peft_kernels.ops.arguments import (
    FLOATS,
    autocast_dtype,
    check_choice,
    check_number,
    check_rate,
    check_shape,
    check_tensor,
    operand,
)
from peft_kernels.ops.low_rank import library, reference
from peft_kernels.ops.low_rank.call import ACTIVATIONS, MAX_RANK, MAX_WIDTH, Call


def kernel_limit(rank: int, width: int) -> str | None:
    """Why no kernel takes this size, or None."""
    if width > MAX_WIDTH:
        return f"the kernels take widths up to {MAX_WIDTH}"
    return f"the kernels take ranks up to {MAX_RANK}" if rank > MAX_RANK else None


def check_activation(activation: str | None) -> None:
    check_choice("activation", activation, (None, *ACTIVATIONS[1:]))


def _as_rows(tensor: Tensor) -> Tensor:
    return tensor if tensor.dim() == 2 else tensor.reshape(-1, tensor.shape[-1])


def _variant(call: Call) -> trust.Variant:
    """In float32 an input next to zero may fall on the other side of a ReLU, so a smooth function stands for that."""
    activation = {"none": None, "relu": "gelu" if call.x.itemsize > 2 else "relu"}.get(call.activation, call.activation)
    residual = None if call.residual is None else "own" if call.residual.dtype == call.x.dtype else "float32"
    return trust.variant(
        call.dropout, width=call.x.shape[1], rank=len(call.down), out=len(call.up), activation=activation,
        biases=call.up_bias is not None, residual="x" if call.adds_x else residual,
    )  # fmt: skip


def low_rank(
    x: Tensor,
    down: Tensor,
    up: Tensor,
    *,
    residual: Tensor | None = None,
    scale: float | Tensor = 1.0,
    activation: str | None = None,
    down_bias: Tensor | None = None,
    up_bias: Tensor | None = None,
    dropout: float = 0.0,
    backend: str | None = None,
) -> Tensor:
    """`residual + scale * (drop(f(x down^T + down_bias)) up^T + up_bias)`.

    Args:
        x: `[..., in]`.
        down: `[rank, in]`.
        up: `[out, rank]`.
        residual: `[..., out]`, in x's dtype or float32; the result takes the wider of the two.
        scale: a number, or a one-element tensor that gets a gradient.
        activation: f: None, "relu", "gelu" (the exact one) or "silu".
        down_bias: `[rank]`.
        up_bias: `[out]`.
        dropout: the rate at which the rank-r activations are dropped. Pass 0 when evaluating.
        backend: overrides `use_backend` for this call.

    Example:
        >>> x, down, up = torch.randn(2, 10, 32), torch.randn(4, 32), torch.randn(32, 4)
        >>> low_rank(x, down, up, residual=x, scale=4.0, activation="relu").shape
        torch.Size([2, 10, 32])
    """
    given_x, x = x, operand("x", x)
    if x.dim() == 0 or x.shape[-1] == 0:
        raise ValueError(f"x has shape {list(x.shape)}; it must be [..., in] with at least one feature")
    down, up = operand("down", down, x), operand("up", up, x)
    check_shape("down", down, "rank, in", None, x.shape[-1])
    rank = down.shape[0]
    if rank == 0:
        raise ValueError(f"down has shape {list(down.shape)}; the rank must be at least 1")
    check_shape("up", up, "out, rank", None, rank)
    if up.shape[0] == 0:
        raise ValueError(f"up has shape {list(up.shape)}; it must have at least one output")
    shape = (*x.shape[:-1], up.shape[0])
    if down_bias is not None:
        down_bias = operand("down_bias", down_bias, x)
        check_shape("down_bias", down_bias, "rank", rank)
    if up_bias is not None:
        up_bias = operand("up_bias", up_bias, x)
        check_shape("up_bias", up_bias, "out", shape[-1])

    adds_x = residual is given_x and given_x.dtype == x.dtype
    if residual is not None:
        mixed = autocast_dtype(x.device) is not None and x.dtype != torch.float64
        check_tensor("residual", residual, x.device, FLOATS[:3] if mixed else (x.dtype, torch.float32))
        check_shape("residual", residual, "..., out", *shape)
        dtype = torch.promote_types(residual.dtype, x.dtype)
        residual = None if adds_x else _as_rows(residual.to(dtype))

    check_activation(activation)
    check_rate("dropout", dropout)
    if isinstance(scale, Tensor):  # folded into the rank-r side, where autograd finds its gradient cheaply
        check_tensor("scale", scale, x.device, FLOATS)
        if scale.numel() != 1:
            raise ValueError(f"scale has shape {list(scale.shape)}; it must have one element")
        factor = scale.reshape(1).to(torch.promote_types(x.dtype, torch.float32))
        up, up_bias = (up * factor).to(x.dtype), None if up_bias is None else (up_bias * factor).to(x.dtype)
        scale = 1.0
    check_number("scale", scale)

    call = Call(
        _as_rows(x), down, up, down_bias, up_bias, residual,
        seed=None,
        adds_x=adds_x,
        scale=float(scale),
        activation=activation or "none",
        dropout=float(dropout),
    )  # fmt: skip
    requested, limit = choice.requested_backend(backend), kernel_limit(rank, max(x.shape[-1], shape[-1]))
    variant = _variant(call) if trust.wants_variant(x.device) else ()
    name = choice.backend_for(requested, x.device, x.dtype, limit, "low_rank", variant=variant)
    if dropout and not choice.falls_back(name, requested, x.dtype):
        call = call._replace(seed=rng.draw_seed(x.device))
    out = reference.low_rank(call) if name == "reference" else library.forward(*call, name)[0]
    return out if len(shape) == 2 else out.reshape(shape)
