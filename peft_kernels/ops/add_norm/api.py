"""The public function: checks its arguments, then hands one call to a backend."""

import torch
from torch import Tensor

from peft_kernels.backends import choice, rng, trust
from peft_kernels.ops.add_norm import library, reference
from peft_kernels.ops.add_norm.call import MAX_WIDTH, Norm
from peft_kernels.ops.arguments import (
    FLOATS,
    as_rows,
    check_flag,
    check_number,
    check_rate,
    check_shape,
    check_tensor,
    mixable,
    or_float32,
)


def kernel_limit(width: int) -> str | None:
    """Why no kernel takes this size, or None."""
    return f"the kernels take rows of up to {MAX_WIDTH} values" if width > MAX_WIDTH else None


def _variant(x: Tensor, weight: Tensor, residual: Tensor | None, dropout: float, rms: bool) -> trust.Variant:
    tensors = {"weight": weight, "bias": weight, "residual": residual}
    return trust.variant(
        dropout,
        width=x.shape[-1],
        rms=rms,
        residual=residual is not None,
        float32=tuple(name for name, t in tensors.items() if t is not None and t.dtype == torch.float32),
        frozen=() if weight.requires_grad else ("weight", "bias"),
    )


def add_norm(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    residual: Tensor | None = None,
    dropout: float = 0.0,
    eps: float = 1e-5,
    rms: bool = False,
    backend: str | None = None,
) -> Tensor:
    """`norm(residual + drop(x)) * weight + bias`, over the last axis. Backward keeps the sum alone.

    Args:
        x: `[..., width]`.
        weight, bias: `[width]`, in float32 or half precision, whatever x is in; under a float64 x, in that.
        residual: of x's shape. It may be float32 under a half-precision x, and the result has its dtype.
        dropout: the rate at which x is dropped. Pass 0 when evaluating.
        eps: is added to the variance.
        rms: True leaves the mean in, as RMSNorm does.
        backend: overrides `use_backend` for this call.

    Example:
        >>> import torch
        >>> (x, residual), norm = torch.randn(2, 10, 48), torch.nn.LayerNorm(48)
        >>> torch.allclose(add_norm(x, norm.weight, norm.bias, residual=residual), norm(x + residual), atol=1e-5)
        True
    """
    check_tensor("x", x, None, FLOATS)
    rows, dtype = as_rows("x", x), x.dtype
    if residual is not None:
        check_tensor("residual", residual, x.device, or_float32(dtype))
        check_shape("residual", residual, "..., width", *x.shape)
        residual, dtype = as_rows("residual", residual), residual.dtype
    for name, vector in (("weight", weight), *([] if bias is None else [("bias", bias)])):
        check_tensor(name, vector, x.device, mixable(dtype))
        check_shape(name, vector, "width", x.shape[-1])
    check_rate("dropout", dropout)
    check_flag("rms", rms)
    check_number("eps", eps)
    if eps < 0:
        raise ValueError(f"eps is {eps}; it must not be negative")
    variant = _variant(x, weight, residual, dropout, rms) if trust.wants_variant(x.device) else ()
    requested, limit = choice.requested_backend(backend), kernel_limit(x.shape[-1])
    name = choice.backend_for(requested, x.device, x.dtype, limit, "add_norm", variant=variant)
    call = rows, residual, bias, Norm(weight, rng.draw_seed(x.device) if dropout else None, float(dropout), eps, rms)
    return (reference.add_norm(*call) if name == "reference" else library.add_norm(*call, name)).view(x.shape)
