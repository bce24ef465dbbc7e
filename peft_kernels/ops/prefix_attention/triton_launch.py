"""Launching the Triton attention kernels."""

import functools
from typing import Any

import torch
from torch import Tensor

from peft_kernels.backends import rng
from peft_kernels.backends.compiling import start
from peft_kernels.backends.tiles import SHARED, Tile
from peft_kernels.backends.triton_runtime import addressable, block, cdiv, launch, precision, processors
from peft_kernels.ops.prefix_attention.call import Call, Upstream
from peft_kernels.ops.prefix_attention.triton_backward import (
    attention_key_grad,
    attention_prefix_grad,
    attention_query_grad,
)
from peft_kernels.ops.prefix_attention.triton_forward import attention_forward
from peft_kernels.ops.prefix_attention.triton_merge import attention_merge
from peft_kernels.ops.prefix_attention.triton_merge_grad import attention_merge_grad
from peft_kernels.ops.prefix_attention.triton_scores import Heads, Spec, Term

ONE_TILE = 64  # the longest prefix that `attention_merge_grad` takes


def _strides(tensor: Tensor) -> list[int]:
    return [0 if n == 1 else s for n, s in zip(tensor.shape, tensor.stride(), strict=True)]


def _heads(tensor: Tensor) -> Heads:
    batch, head, row, _ = tensor.stride()
    return Heads._make((tensor, 0 if tensor.shape[0] == 1 else batch, head, row))


def _term(tensor: Tensor | None, stand_in: Tensor) -> Term:
    return Term(stand_in, 0, 0, 0, 0) if tensor is None else Term(tensor, *_strides(tensor))


@functools.lru_cache(maxsize=1024)
def _spec(
    queries: int, keys: int, size: int, decodes: bool, length: int, group: int, mask: torch.dtype | None,
    mask_per_query: bool, bias: bool, banded: bool, softcap: bool, positive_scale: bool, dropout: bool, packed: bool,
    shared: bool, dot_precision: str,
) -> Spec:  # fmt: skip
    mask_adds = mask not in (None, torch.bool)
    return Spec(
        D=size,
        BD=block(size),
        BQ=16 if decodes else queries,
        BK=keys,
        BL=min(block(length), keys) if length else 0,
        LONG_PREFIX=length > keys,
        GROUP=group,
        MASK=mask is not None,
        MASK_ADDS=mask_adds,
        MASK_PER_QUERY=mask_per_query,
        BIAS=bias,
        BANDED=banded,
        SOFTCAP=softcap,
        RAW=positive_scale and not (softcap or mask_adds or bias),
        DROPOUT=dropout,
        PACKED=packed,
        SHARED=shared,
        PRECISION=dot_precision,
    )


class _Launcher:
    """The arguments with which every kernel begins. Absent tensors are stood in for by q, and never read."""

    def __init__(self, call: Call) -> None:
        self.call, mask, bias, seed = call, call.mask, call.bias, call.seed
        q = _heads(addressable(call.q))
        others = [_heads(addressable(t)) if t.numel() else q for t in call[1:5]]
        (_, heads, queries, size), (_, kv_heads, keys, _), length = call.q.shape, call.k.shape, call.prefix_k.shape[2]
        masked, biased, packed = _term(mask, q.ptr), _term(bias, q.ptr), call.cu_seqlens is not None
        self.arguments = (
            q, *others, masked, biased, *((call.cu_seqlens, call.cu_seqlens_k) if packed else (q.ptr, q.ptr)),
            call.shared_lengths, q.ptr if seed is None else seed, heads, queries, keys, length, call.sequences,
            *call.reach, rng.half_threshold(call.dropout), call.scale, call.softcap, 1 / (1 - call.dropout),
        )  # fmt: skip
        self.traits = (
            size, queries <= 16, length, heads // kv_heads, None if mask is None else mask.dtype, masked.row != 0,
            bias is not None, call.causal or call.window > 0, call.softcap > 0, call.scale > 0, seed is not None,
            packed, call.shared_lengths is not None, precision(call.q.dtype),
        )  # fmt: skip

    def spec(self, queries: int, keys: int) -> Spec:
        return _spec(queries, keys, *self.traits)

    def over_tiles(self, name: str, kernel: Any, *arguments: Any, of_keys: bool = False, **constants: bool) -> None:
        """Run one program for each tile of queries, or of keys, in each head."""
        call = self.call
        batch, heads, length, size = (call.k if of_keys else call.q).shape

        def run(tile: Tile) -> None:
            spec = self.spec(tile.rows, tile.cols)
            edge = spec.BK if of_keys else spec.BQ
            tiles = length // edge + call.sequences if spec.PACKED else cdiv(length, edge)
            start(kernel, tiles * heads * batch)(*self.arguments, *arguments, S=spec, **constants, **tile.options)

        launch(name if call.shared_lengths is None else name + SHARED, size, call.q, run)

    def prefix_grads(self, upstream: tuple[Any, ...], d_prefix_k: Tensor | None, d_prefix_v: Tensor | None) -> None:
        call = self.call
        prefixes, _, length, size = call.prefix_k.shape
        heads = call.q.shape[1]

        def run(tile: Tile) -> Tensor:
            spec = self.spec(tile.rows, min(tile.cols, block(length)))
            programs = cdiv(length, spec.BK) * heads
            slots = min(call.sequences, cdiv(4 * processors(call.q.device), programs)) if prefixes == 1 else prefixes
            parts = call.q.new_empty(2, slots, heads, length, size, dtype=torch.float32)
            start(attention_prefix_grad, programs * slots)(
                *self.arguments, *upstream, *map(_heads, parts.unbind()), slots,
                S=spec, WANT_K=d_prefix_k is not None, WANT_V=d_prefix_v is not None, **tile.options,
            )  # fmt: skip
            return parts

        parts = launch("attention_prefix_grad", size, call.q, run)
        _sum_parts(call, parts, d_prefix_k, d_prefix_v)


def _sum_parts(call: Call, parts: Tensor, *grads: Tensor | None) -> None:
    prefixes, kv_heads, length, size = call.prefix_k.shape
    sums = parts.view(2, prefixes, -1, kv_heads, call.q.shape[1] // kv_heads, length, size).sum((2, 4))
    if pairs := [(grad, total) for grad, total in zip(grads, sums.unbind(), strict=True) if grad is not None]:
        torch._foreach_copy_([grad for grad, _ in pairs], [total for _, total in pairs])  # one launch


def forward(call: Call, out: Tensor, lse: Tensor, gate: Tensor | None) -> None:
    _Launcher(call).over_tiles("attention_forward", attention_forward, _heads(out), lse, gate)


def merge(call: Call, out: Tensor, lse: Tensor) -> None:
    """Takes the result over the real keys on to the prefix, in place."""
    launcher, (batch, heads, queries, size) = _Launcher(call.prefix_only()), call.q.shape
    q, _, _, prefix_k, prefix_v = launcher.arguments[:5]

    def run(tile: Tile) -> None:
        spec = launcher.spec(tile.rows, tile.cols)
        start(attention_merge, cdiv(queries, spec.BQ) * heads * batch)(
            q, prefix_k, prefix_v, _heads(out), lse, heads, queries, call.prefix_k.shape[2], call.scale, S=spec,
            **tile.options,
        )  # fmt: skip

    launch("attention_merge", size, call.q, run)


def merge_grad(
    call: Call, upstream: Upstream, d_q: Tensor, d_prefix_k: Tensor | None, d_prefix_v: Tensor | None
) -> None:
    """Adds the prefix's share to `d_q`."""
    if call.prefix_k.shape[2] > ONE_TILE:
        backward(call.prefix_only(), upstream, d_q, None, None, d_prefix_k, d_prefix_v, None, adds=True)
        return
    launcher, (batch, heads, queries, size) = _Launcher(call.prefix_only()), call.q.shape
    (q, _, _, prefix_k, prefix_v), (prefixes, _, length, _) = launcher.arguments[:5], call.prefix_k.shape
    out, d_out = (_heads(addressable(tensor)) for tensor in (upstream.out, upstream.d_out))

    def run(tile: Tile) -> Tensor:
        spec, shares = launcher.spec(tile.rows, ONE_TILE), batch // prefixes
        slots = min(shares * cdiv(queries, spec.BQ), cdiv(4 * processors(call.q.device), heads * prefixes))
        parts = call.q.new_empty(2, prefixes * slots, heads, length, size, dtype=torch.float32)
        start(attention_merge_grad, prefixes * slots * heads)(
            q, prefix_k, prefix_v, out, d_out, _heads(d_q), upstream.lse, _heads(parts[0]), _heads(parts[1]),
            heads, queries, length, shares, slots, call.scale, S=spec, **tile.options,
        )  # fmt: skip
        return parts

    _sum_parts(call, launch("attention_merge_grad", size, call.q, run), d_prefix_k, d_prefix_v)


def backward(
    call: Call, upstream: Upstream, d_q: Tensor | None, d_k: Tensor | None, d_v: Tensor | None,
    d_prefix_k: Tensor | None, d_prefix_v: Tensor | None, d_bias: Tensor | None, partial: bool = False,
    adds: bool = False,
) -> None:  # fmt: skip
    """These kernels take `upstream` as it is, so it may be `partial`: over more keys than the call has.

    With `adds`, they add to what `d_q` holds.
    """
    launcher = _Launcher(call)
    d_out, out = _heads(addressable(upstream.d_out)), _heads(addressable(upstream.out))
    lse, delta = upstream.lse, torch.empty_like(upstream.lse)

    bias_sums = None
    if d_bias is not None:  # at full size no two atomics meet, and torch does the sum in a fixed order
        exact = torch.are_deterministic_algorithms_enabled()
        bias_sums = lse.new_zeros((*lse.shape, call.k.shape[2]) if exact else d_bias.shape)
    launcher.over_tiles(
        "attention_query_grad", attention_query_grad, d_out, lse, delta, out, upstream.gate, upstream.d_gate,
        out if d_q is None else _heads(d_q), _term(bias_sums, lse),
        WANT_Q=d_q is not None, WANT_BIAS=d_bias is not None, ADDS=adds,
    )  # fmt: skip
    if d_bias is not None and bias_sums is not None:
        d_bias.copy_(bias_sums.sum_to_size(d_bias.shape))

    if d_k is not None or d_v is not None:
        launcher.over_tiles(
            "attention_key_grad", attention_key_grad, d_out, lse, delta,
            out if d_k is None else _heads(d_k), out if d_v is None else _heads(d_v),
            of_keys=True, WANT_K=d_k is not None, WANT_V=d_v is not None,
        )  # fmt: skip
    if d_prefix_k is not None or d_prefix_v is not None:
        prefix_delta = delta if upstream.d_gate is None else delta - upstream.d_gate
        launcher.prefix_grads((d_out, lse, prefix_delta), d_prefix_k, d_prefix_v)
