"""The public functions: they check their arguments, then hand one `Call` to a backend."""

from collections.abc import Sequence

import torch
from torch import Tensor

from peft_kernels.backends import choice, rng, trust, tuning
from peft_kernels.ops.arguments import (
    as_rows,
    check_choice,
    check_number,
    check_rate,
    check_shape,
    check_tensor,
    mixable,
    operand,
)
from peft_kernels.ops.lora_linear import library, reference
from peft_kernels.ops.lora_linear.call import FROZEN_LAYERS, MAX_PROJECTIONS, ROUTES, Call, Projection
from peft_kernels.ops.low_rank.api import kernel_limit

_MOST_CHECKED_OUTPUTS = 1 << 15  # an LM head in float64 would take gigabytes


def _update_operand(name: str, value: Tensor, x: Tensor) -> Tensor:
    """As `operand`, but it may be float32 under a half-precision x, as peft keeps its adapters."""
    value = operand(name, value)
    wider = value.dtype == torch.float32 and x.itemsize == 2 and value.device == x.device
    return value if wider else operand(name, value, x)


def _checked(p: Projection, x: Tensor) -> Projection:
    if not isinstance(p, Projection):
        raise TypeError(f"each of projections must be a Projection, not {type(p).__name__}")
    down = _update_operand("down", p.down, x)
    up = _update_operand("up", p.up, x)
    if up.dtype != down.dtype:
        raise TypeError(f"up has dtype {up.dtype}, but down has {down.dtype}")
    check_shape("down", down, "rank, in", None, x.shape[-1])
    if down.shape[0] == 0:
        raise ValueError(f"down has shape {list(down.shape)}; the rank must be at least 1")

    weight, base, bias = p.weight, p.base, p.bias
    if base is None:
        weight = operand("weight", weight, x)  # type: ignore[arg-type]
        check_shape("weight", weight, "out, in", None, x.shape[-1])
    elif weight is not None:
        raise ValueError("base is given beside weight; it stands for the product with a weight, so give one of them")
    check_shape("up", up, "out, rank", None if weight is None else weight.shape[0], down.shape[0])
    out = up.shape[0]
    if out == 0:
        raise ValueError(f"up has shape {list(up.shape)}; it must have at least one output")
    if base is not None:
        check_tensor("base", base, x.device, mixable(x.dtype))
        check_shape("base", base, "..., out", *x.shape[:-1], out)
        base = base.reshape(-1, out)
    if bias is not None:
        bias = _update_operand("bias", bias, x)
        check_shape("bias", bias, "out", out)
    check_number("scale", p.scale)
    check_rate("dropout", p.dropout)
    return Projection(weight, bias, down, up, base, float(p.scale), float(p.dropout))


def _variant(x: Tensor, projections: Sequence[Projection]) -> trust.Variant:
    first = projections[0]
    return trust.variant(
        width=x.shape[-1],
        outs=tuple(min(p.up.shape[0], _MOST_CHECKED_OUTPUTS) for p in projections),
        ranks=tuple(p.up.shape[1] for p in projections),
        dropouts=tuple(0.1 if p.dropout else 0.0 for p in projections),
        biases=first.bias is not None,
        quantised=first.base is not None,
        float32_update=first.down.dtype == torch.float32,
        frozen=FROZEN_LAYERS,
    )


def route_key(rows: Tensor, rank: int) -> str:
    """Of the calls that one timing stands for."""
    sizes = f"{'few' if rows.shape[0] <= 256 else 'many'} rows, {'low' if rank <= 32 else 'high'} rank"
    return f"lora_linear, {rows.dtype}, {sizes}"


def lora_linears(
    x: Tensor, projections: Sequence[Projection], *, route: str | None = None, backend: str | None = None
) -> list[Tensor]:
    """`lora_linear` for up to three projections of one input, such as q, k and v.

    Their updates share one pass over x, and their gradients add up in one tensor. Each has its own sizes,
    scale and dropout mask.

    Example:
        >>> x, weight, down, up = torch.randn(10, 32), torch.randn(8, 32), torch.randn(4, 32), torch.randn(8, 4)
        >>> q, v = lora_linears(x, [Projection(weight, None, down, up, dropout=0.1)] * 2)
        >>> torch.equal(q, v)
        False
    """
    return seeded_lora_linears(x, projections, None, route, backend)


def seeded_lora_linears(
    x: Tensor,
    projections: Sequence[Projection],
    seed: Tensor | None,
    route: str | None = None,
    backend: str | None = None,
) -> list[Tensor]:
    """For a caller that needs the same dropout mask elsewhere. Without a seed, one is drawn."""
    x = operand("x", x)
    rows = as_rows("x", x)
    if not 1 <= len(projections) <= MAX_PROJECTIONS:
        raise ValueError(f"projections has {len(projections)} items; it must have from 1 to {MAX_PROJECTIONS}")
    projections = [_checked(p, x) for p in projections]
    if len({p.down.dtype for p in projections}) > 1:
        raise TypeError("down has different dtypes in the projections; call lora_linear for each")
    check_choice("route", route, (None, *ROUTES))

    rank, out = (max([p.up.shape[axis] for p in projections]) for axis in (1, 0))
    requested, limit = choice.requested_backend(backend), kernel_limit(rank, max(x.shape[-1], out))
    variant = _variant(x, projections) if trust.wants_variant(x.device) else ()
    name = choice.backend_for(requested, x.device, x.dtype, limit, "lora_linear", variant=variant)
    if route == "single" and name != "triton":
        raise choice.BackendError(f"route is {route!r}, which only the triton backend has; this call runs on {name!r}")
    chosen = route
    if route is None and name == "triton" and tuning.has_routes(x.device):
        chosen = tuning.route(x.device, route_key(rows, rank))
    single = "lora_linear by the single route", name, x.device, x.dtype, route is not None, "the vendor route"
    route = "single" if chosen == "single" and choice.is_trusted(*single, variant) else "vendor"
    if seed is None and any(p.dropout for p in projections) and not choice.falls_back(name, requested, x.dtype):
        seed = rng.draw_seed(x.device)
    call = Call(rows, projections, seed, route)
    outs = reference.lora_linears(call) if name == "reference" else library.lora_linears(call, name)
    return [out.view(*x.shape[:-1], out.shape[1]) for out in outs]


def lora_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    down: Tensor,
    up: Tensor,
    *,
    scale: float = 1.0,
    dropout: float = 0.0,
    route: str | None = None,
    backend: str | None = None,
) -> Tensor:
    """`x weight^T + bias + scale * drop(x) down^T up^T`.

    Under a half-precision x, `down` and `up` may be float32. The update is then computed in float32, and
    the result has x's dtype.

    Args:
        x: `[..., in]`.
        weight: `[out, in]`.
        bias: `[out]`, or None.
        down: `[rank, in]`.
        up: `[out, rank]`.
        scale: multiplies the update.
        dropout: the rate at which the update's input is dropped. Pass 0 when evaluating.
        route: "vendor" leaves the products with `weight` to BLAS or cuBLAS. "single", on the triton backend,
            makes each of them and its update in one kernel. The default is "vendor", or what was tuned.
        backend: overrides `use_backend` for this call.

    Example:
        >>> x, weight, down, up = torch.randn(2, 10, 32), torch.randn(8, 32), torch.randn(4, 32), torch.randn(8, 4)
        >>> lora_linear(x, weight, None, down, up, scale=2.0).shape
        torch.Size([2, 10, 8])
    """
    return lora_linears(x, [Projection(weight, bias, down, up, None, scale, dropout)], route=route, backend=backend)[0]
