"""The public function: checks its arguments, then hands one `Call` to a backend."""

from typing import Any, Literal, overload

import torch
from torch import Tensor

from peft_kernels.backends import choice, cuda, rng, trust, tuning
from peft_kernels.ops.arguments import (
    FLOATS,
    check_cap,
    check_choice,
    check_count,
    check_number,
    check_rate,
    check_shape,
    check_tensor,
    operand,
)
from peft_kernels.ops.packing import checked_offsets
from peft_kernels.ops.prefix_attention import library, reference, sdpa, shared_keys, vendor
from peft_kernels.ops.prefix_attention.call import MAX_HEAD_SIZE, Call


def kernel_limit(head_size: int) -> str | None:
    """Why no kernel takes this size, or None."""
    return f"the kernels take head sizes up to {MAX_HEAD_SIZE}" if head_size > MAX_HEAD_SIZE else None


def _prefixes(prefix_k: Any, prefix_v: Any, q: Tensor, kv_heads: int, sequences: int) -> tuple[Tensor, Tensor]:
    size = q.shape[3]
    if prefix_k is None and prefix_v is None:
        return q.new_empty(1, kv_heads, 0, size), q.new_empty(1, kv_heads, 0, size)
    prefix_k, prefix_v = operand("prefix_k", prefix_k, q), operand("prefix_v", prefix_v, q)
    if prefix_k.dim() == 4:
        check_shape(
            "prefix_k", prefix_k, "B, Hkv, L, D", 1 if prefix_k.shape[0] == 1 else sequences, kv_heads, None, size
        )
        check_shape("prefix_v", prefix_v, "B, Hkv, L, D", *prefix_k.shape)
        return prefix_k, prefix_v
    check_shape("prefix_k", prefix_k, "Hkv, L, D", kv_heads, None, size)
    check_shape("prefix_v", prefix_v, "Hkv, L, D", *prefix_k.shape)
    return prefix_k.unsqueeze(0), prefix_v.unsqueeze(0)


def _score_term(name: str, term: Tensor | None, q: Tensor, keys: int, dtypes: tuple[torch.dtype, ...]) -> Tensor | None:
    if term is None:
        return None
    check_tensor(name, term, q.device, dtypes)
    scores = (*q.shape[:3], keys)
    shape = (1,) * (4 - term.dim()) + tuple(term.shape)
    if len(shape) > 4 or any(n != 1 and n != m for n, m in zip(shape, scores, strict=True)):
        raise ValueError(
            f"{name} has shape {list(term.shape)}; it covers the real keys only, "
            f"and must broadcast to [B, H, Sq, Sk] = {list(scores)}"
        )
    if term.dtype == torch.float64 and q.dtype != torch.float64:
        term = term.float()
    return term.view(shape) if term.dim() < 4 else term


def _both_offsets(cu_seqlens: Tensor, cu_seqlens_k: Tensor | None, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
    """Of the queries and of the keys."""
    if q.shape[0] != 1:
        raise ValueError(f"cu_seqlens describes sequences packed into one row, but q has a batch of {q.shape[0]}")
    if cu_seqlens_k is None and q.shape[2] != k.shape[2]:
        raise ValueError(f"there are {q.shape[2]} queries and {k.shape[2]} keys, so cu_seqlens_k is needed too")
    of_queries = checked_offsets("cu_seqlens", cu_seqlens, q.device, q.shape[2])
    if cu_seqlens_k is None:
        return of_queries, of_queries
    of_keys = checked_offsets("cu_seqlens_k", cu_seqlens_k, q.device, k.shape[2])
    if of_keys.shape != of_queries.shape:
        raise ValueError(f"cu_seqlens_k has shape {list(of_keys.shape)}; for N sequences it must be [N + 1]")
    return of_queries, of_keys


def checked_call(
    q: Tensor, k: Tensor, v: Tensor, prefix_k: Tensor | None, prefix_v: Tensor | None, mask: Tensor | None = None,
    causal: bool = False, scale: float | None = None, dropout: float = 0.0, window: int | None = None,
    softcap: float | None = None, position_bias: Tensor | None = None, cu_seqlens: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None, shared_lengths: Tensor | None = None,
) -> Call:  # fmt: skip
    """It has no seed yet."""
    q = operand("q", q)
    k, v = operand("k", k, q), operand("v", v, q)
    check_shape("q", q, "B, H, Sq, D", None, None, None, None)
    batch, heads, _, size = q.shape
    if size == 0:
        raise ValueError(f"q has shape {list(q.shape)}; the head size must be at least 1")
    check_shape("k", k, "B, Hkv, Sk, D", batch, None, None, size)
    check_shape("v", v, "B, Hkv, Sk, D", *k.shape)
    kv_heads, keys = k.shape[1:3]
    if kv_heads == 0 or heads % kv_heads:
        raise ValueError(f"k has {kv_heads} heads; that must divide the {heads} heads of q")

    sequences = batch
    if cu_seqlens is not None:
        cu_seqlens, cu_seqlens_k = _both_offsets(cu_seqlens, cu_seqlens_k, q, k)
        sequences = cu_seqlens.shape[0] - 1
    elif cu_seqlens_k is not None:
        raise ValueError("cu_seqlens_k is given without cu_seqlens, the offsets of the queries")
    if shared_lengths is not None:
        if cu_seqlens_k is None or not causal or mask is not None or position_bias is not None:
            raise ValueError("shared_lengths needs cu_seqlens and causal=True, and takes no mask or position_bias")
        shared_lengths = shared_keys.checked(shared_lengths, cu_seqlens_k)
    prefix_k, prefix_v = _prefixes(prefix_k, prefix_v, q, kv_heads, sequences)

    mask = _score_term("mask", mask, q, keys, (torch.bool, *FLOATS))
    bias = _score_term("position_bias", position_bias, q, keys, FLOATS)
    if mask is not None and mask.requires_grad:  # a mask that learns is a bias
        bias = mask if bias is None else mask.to(torch.promote_types(q.dtype, torch.float32)) + bias
        mask = None

    check_rate("dropout", dropout)
    if scale is not None:
        check_number("scale", scale)
    check_cap(softcap)
    if window is not None:
        check_count("window", window)

    return Call(
        q, k, v, prefix_k, prefix_v, mask, bias, cu_seqlens, cu_seqlens_k, shared_lengths,
        seed=None,
        causal=bool(causal),
        window=window or 0,
        scale=size**-0.5 if scale is None else float(scale),
        softcap=float(softcap or 0),
        dropout=float(dropout),
    )  # fmt: skip


def _variant(call: Call) -> trust.Variant:
    mask = None if call.mask is None else "right" if call.mask.shape[2] == 1 else "random"
    return trust.variant(
        call.dropout,
        heads=2 * call.q.shape[1] // call.k.shape[1],
        size=call.q.shape[3],
        prefix=min(call.prefix_k.shape[2], 256),
        mask="additive" if call.mask is not None and call.mask.is_floating_point() else mask,
        bias=None if call.bias is None else "hqk",
        packed=None if call.cu_seqlens is None else (150, 9, 70),
        shared=None if call.shared_lengths is None else (0, 140, 145),
        causal=call.causal,
        window=50 if call.window else None,
        softcap=5.0 if call.softcap else None,
    )


def trusts_vendor(call: Call, backend: str, named: bool) -> bool:
    q, kernel = call.q, "prefix_attention by the vendor route"
    variant = _variant(call) if trust.wants_variant(q.device) else ()
    return choice.is_trusted(kernel, backend, q.device, q.dtype, named, "its own attention", variant)


def backend_and_route(call: Call, requested: str, route: str | None, obstacle: str | None) -> str:
    """The backend's name, which ends in `library.VENDOR` on that route."""
    q, (batch, _, queries, size) = call.q, call.q.shape
    if route == "vendor" and obstacle is not None:
        raise choice.BackendError(f"route 'vendor' cannot run this call: {obstacle}")
    no_cuda = obstacle or cuda.obstacle(batch, queries, [size], *call[:5])
    no_cuda = "its kernel is a part of the vendor route" if route == "single" else no_cuda
    if call.cu_seqlens is not None:  # without their longest length, the vendor's kernel would launch many idle blocks
        no_cuda, route = "its kernel takes no packed sequences", route or "single"
    chosen = route or (tuning.route(q.device, vendor.key(q, call.causal)) if tuning.has_routes(q.device) else None)
    by_vendor = obstacle is None and (chosen or vendor.DEFAULTS.get(q.device.type)) == "vendor"
    variant = _variant(call) if trust.wants_variant(q.device) else ()
    checked = None if by_vendor and no_cuda else "prefix_attention"  # that route has a check of its own
    name = choice.backend_for(requested, q.device, q.dtype, kernel_limit(size), checked, no_cuda, variant)
    if name == "cuda" and (chosen != "single" or requested != "auto"):
        return name + library.VENDOR
    if name == "reference" or not (by_vendor or name == "cuda"):
        return name
    if by_vendor and trusts_vendor(call, name, named=route is not None):
        return name + library.VENDOR
    return backend_and_route(call, requested, "single", None)


@overload
def prefix_attention(
    q: Tensor, k: Tensor, v: Tensor, prefix_k: Tensor | None, prefix_v: Tensor | None,
    *, return_gate: Literal[True], **options: Any,
) -> tuple[Tensor, Tensor]: ...  # fmt: skip
@overload
def prefix_attention(
    q: Tensor, k: Tensor, v: Tensor, prefix_k: Tensor | None, prefix_v: Tensor | None,
    *, return_gate: Literal[False] = False, **options: Any,
) -> Tensor: ...  # fmt: skip
def prefix_attention(  # type: ignore[misc]
    q: Tensor,
    k: Tensor,
    v: Tensor,
    prefix_k: Tensor | None,
    prefix_v: Tensor | None,
    *,
    mask: Tensor | None = None,
    causal: bool = False,
    scale: float | None = None,
    dropout: float = 0.0,
    gated: bool = True,
    return_gate: bool = False,
    window: int | None = None,
    softcap: float | None = None,
    position_bias: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    shared_lengths: Tensor | None = None,
    route: str | None = None,
    backend: str | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Attention over `[prefix; keys]`: `(1 - λ) Attn(q, k, v) + λ Attn(q, prefix_k, prefix_v)`.

    λ is the softmax mass on the prefix. Every query sees the whole prefix; masks, the window and the
    bias concern the real keys alone. A query that sees nothing at all gives zeros.

    Args:
        q: `[B, H, Sq, D]`.
        k, v: `[B, Hkv, Sk, D]`, where Hkv divides H.
        prefix_k, prefix_v: `[Hkv, L, D]`, or `[B, Hkv, L, D]` for one a sequence. L may be 0, or both None.
        mask: bool (True attends) or additive; broadcasts to `[B, H, Sq, Sk]`. -60000 or less hides a key.
        causal: hide later keys. The last query is aligned with the last key.
        scale: multiplies the scores; `D ** -0.5` by default.
        dropout: the rate at which attention weights are dropped. Pass 0 when evaluating.
        gated: False gives `Attn(q, k, v) + Attn(q, prefix_k, prefix_v)`, each with its own softmax.
        return_gate: also return λ, which is differentiable and is taken before dropout.
        window: a query sees the keys less than `window` positions from its own.
        softcap: scores, the prefix's too, become `softcap * tanh(score / softcap)` before mask and bias.
        position_bias: added to the scores, and differentiable; broadcasts to `[B, H, Sq, Sk]`.
        cu_seqlens: `[N + 1]` rising offsets, from 0 to Sq, of N sequences packed into one row (B is 1).
        cu_seqlens_k: the keys' offsets, where they differ from the queries'.
        shared_lengths: `[N]`. Sequence n begins with so many of the keys of sequence n - 1, which may be shared ones
            in turn, and its own follow them. It needs `causal`, and takes no mask or bias.
        route: "single" is our kernels alone. "vendor" leaves the real keys to PyTorch's fused attention; it is the
            default on a GPU wherever it applies, but for packed sequences, and unless tuning found otherwise.
        backend: overrides `use_backend` for this call.

    Returns:
        `out [B, H, Sq, D]`, or with `return_gate` the pair of it and `λ [B, H, Sq]`.

    Example:
        >>> q, k, v = torch.randn(3, 2, 4, 10, 16)
        >>> prefix_k, prefix_v = torch.randn(2, 4, 5, 16)
        >>> prefix_attention(q, k, v, prefix_k, prefix_v, causal=True).shape
        torch.Size([2, 4, 10, 16])
    """
    call = checked_call(
        q, k, v, prefix_k, prefix_v, mask, causal, scale, dropout, window, softcap, position_bias, cu_seqlens,
        cu_seqlens_k, shared_lengths,
    )  # fmt: skip
    check_choice("route", route, (None, "vendor", "single"))
    q = call.q
    if dropout:
        call = call._replace(seed=rng.draw_seed(q.device))
    requested = choice.requested_backend(backend)
    name = backend_and_route(call, requested, route, vendor.obstacle(call, gated, return_gate))
    gate: Any
    if choice.falls_back(name, requested, q.dtype):
        out, gate = sdpa.prefix_attention(call, bool(gated), bool(return_gate))
    elif name == "reference":
        out, gate = reference.prefix_attention(call, gated)
    else:
        out, _, gate = library.forward(*call, bool(gated), bool(return_gate), name)
    return (out, gate.to(q.dtype)) if return_gate else out
