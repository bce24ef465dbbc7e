"""The public function: checks its arguments, then hands one `Call` to a backend."""

import torch
from torch import Tensor

from peft_kernels.backends import choice, trust
from peft_kernels.ops.arguments import FLOATS, check_number, check_shape, check_tensor, mixable
from peft_kernels.ops.rope import library, reference
from peft_kernels.ops.rope.call import MAX_HEAD_SIZE, Call


def kernel_limit(size: int) -> str | None:
    """Why no kernel takes this head size, or None."""
    return f"the kernels take heads of up to {MAX_HEAD_SIZE} values" if size > MAX_HEAD_SIZE else None


def backend_of(
    q: Tensor, k: Tensor, cos: Tensor, size: int, q_weight: Tensor | None, backend: str | None = None
) -> str:
    """The backend for a `Call` with these fields. On a GPU, the kernels are checked at their first use."""
    variant: trust.Variant = ()
    if trust.wants_variant(q.device):
        variant = trust.variant(
            heads=q.shape[1] // size,
            kv_heads=k.shape[1] // size,
            size=size,
            norm=q_weight is not None,
            table_dtype=cos.dtype,
            weight_dtype=None if q_weight is None else q_weight.dtype,
        )
    requested = choice.requested_backend(backend)
    return choice.backend_for(requested, q.device, q.dtype, kernel_limit(size), "rope", variant=variant)


def _check_constant(name: str, value: Tensor, q: Tensor) -> None:
    check_tensor(name, value, q.device, mixable(q.dtype))
    if value.requires_grad and torch.is_grad_enabled():
        raise ValueError(f"{name} requires a gradient, and rope gives one to q and k alone; freeze or detach it")


def _check_heads(q: Tensor, k: Tensor) -> None:
    check_tensor("q", q, None, FLOATS)
    check_shape("q", q, "B, H, S, D", None, None, None, None)
    batch, _, length, size = q.shape
    check_tensor("k", k, q.device, (q.dtype,))
    check_shape("k", k, "B, Hkv, S, D", batch, None, length, size)
    if size == 0 or size % 2:
        raise ValueError(f"q has a head size of {size}; it must be even and positive")
    for name, tensor in (("q", q), ("k", k)):
        if tensor.shape[1] == 0:
            raise ValueError(f"{name} has shape {list(tensor.shape)}; it must have at least one head")


def _check_tables(cos: Tensor, sin: Tensor, q: Tensor) -> None:
    batch, _, length, size = q.shape
    _check_constant("cos", cos, q)
    _check_constant("sin", sin, q)
    if cos.dim() == 3:
        check_shape("cos", cos, "B or 1, S, D", 1 if cos.shape[0] == 1 else batch, length, size)
    else:
        check_shape("cos", cos, "S, D", length, size)
    check_shape("sin", sin, "the axes of cos", *cos.shape)


def _check_norm(q_weight: Tensor | None, k_weight: Tensor | None, eps: float, shift: float, q: Tensor) -> None:
    check_number("eps", eps)
    check_number("shift", shift)
    if eps < 0:
        raise ValueError(f"eps is {eps}; it must not be negative")
    if (q_weight is None) != (k_weight is None):
        raise ValueError("only one of q_weight and k_weight is given; pass both, or neither for no norm")
    if q_weight is None and shift:
        raise ValueError(f"shift is {shift}, but there is no norm; pass q_weight and k_weight")
    for name, weight in (("q_weight", q_weight), ("k_weight", k_weight)):
        if weight is not None:
            _check_constant(name, weight, q)
            check_shape(name, weight, "D", q.shape[3])


def rope(
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    q_weight: Tensor | None = None,
    k_weight: Tensor | None = None,
    eps: float = 1e-6,
    shift: float = 0.0,
    backend: str | None = None,
) -> tuple[Tensor, Tensor]:
    """`x * cos + rotate_half(x) * sin` for x in q and k, as in Llama, in one launch and in float32.

    The results have q's dtype, and their heads innermost. Only q and k get gradients.

    Args:
        q, k: `[B, H, S, D]` and `[B, Hkv, S, D]`, with D even. Each is copied first unless its heads are innermost,
            as a projection leaves them.
        cos, sin: `[S, D]`, `[1, S, D]` or `[B, S, D]`, in float32 or half precision; under a float64 q, in that.
        q_weight, k_weight: `[D]`, in any such dtype. With them, each head first goes through an RMSNorm.
        eps: is added to that norm's mean square.
        shift: the norm's scale is `shift + weight`. Qwen3 has 0, and Gemma 3 has 1.
        backend: overrides `use_backend` for this call.

    Example:
        >>> q, k = torch.randn(2, 4, 10, 16), torch.randn(2, 2, 10, 16)
        >>> angles = torch.outer(torch.arange(10.0), 0.3 ** torch.arange(8.0)).repeat(1, 2)
        >>> turned, _ = rope(q, k, angles.cos(), angles.sin())
        >>> torch.allclose(turned.norm(dim=-1), q.norm(dim=-1))
        True
    """
    _check_heads(q, k)
    _check_tables(cos, sin, q)
    _check_norm(q_weight, k_weight, eps, shift, q)
    batch, _, length, size = q.shape
    q_rows, k_rows = (x.transpose(1, 2).reshape(batch * length, x.shape[1] * size) for x in (q, k))
    cos, sin = cos.flatten(0, -2), sin.flatten(0, -2)
    call = Call(q_rows, k_rows, cos, sin, q_weight, k_weight, size, float(eps), float(shift))
    name = backend_of(q_rows, k_rows, cos, size, q_weight, backend)
    q_out, k_out = reference.rope(call) if name == "reference" else library.forward(*call, name)
    return (
        q_out.view(batch, length, q.shape[1], size).transpose(1, 2),
        k_out.view(batch, length, k.shape[1], size).transpose(1, 2),
    )
