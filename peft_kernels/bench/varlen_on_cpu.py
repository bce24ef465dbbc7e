"""Varlen flash attention for CPU tensors, with the GPU kernel's layouts and limits, for steps that run as on a GPU.

It attends over the whole packed row under a mask.
"""

import contextlib
import functools
import math
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor

from peft_kernels.ops.prefix_attention import varlen

_aten = torch.ops.aten


@functools.lru_cache(maxsize=8)
def _mask_of(
    queries: tuple[int, ...], keys: tuple[int, ...], longest: tuple[int, int], behind: float, ahead: float,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor | None]:  # fmt: skip
    """What is added to the scores, and the queries that see nothing, if any."""
    with torch.inference_mode(False):
        ends = torch.tensor([queries, keys])
        if (ends.diff().amax(1) > torch.tensor(longest)).any():
            raise ValueError(f"a sequence is longer than {longest}")
        own, theirs = (torch.repeat_interleave(lengths) for lengths in ends.diff())
        distance = (torch.arange(len(own)) + (ends[1] - ends[0])[own + 1])[:, None] - torch.arange(len(theirs))
        seen = (own[:, None] == theirs) & (distance <= behind) & (-distance <= ahead)
        blind = ~seen.any(1)
        return torch.where(seen, 0, -math.inf).to(dtype), blind if blind.any() else None


def _mask(
    q: Tensor, cu_q: Tensor, cu_k: Tensor, longest: tuple[int, int], causal: bool,
    window_size_left: float = math.inf, window_size_right: float = math.inf,
) -> tuple[Tensor, Tensor | None]:  # fmt: skip
    if q.dim() != 3 or q.itemsize != 2 or q.shape[2] % 8 or not cu_q.dtype == cu_k.dtype == torch.int32:
        raise ValueError("the kernel takes [T, H, D] in half precision, with D a multiple of 8, and int32 offsets")
    ahead = 0 if causal else window_size_right
    return _mask_of(tuple(cu_q.tolist()), tuple(cu_k.tolist()), longest, window_size_left, ahead, q.dtype)


def _heads(*tensors: Tensor) -> list[Tensor]:
    return [tensor.transpose(0, 1).unsqueeze(0) for tensor in tensors]


def _widened(q: Tensor, *others: Tensor) -> list[Tensor]:
    """[H, T, D] in float32, with a head for each of q's."""
    repeated = (t if t.shape[1] == q.shape[1] else t.repeat_interleave(q.shape[1] // t.shape[1], 1) for t in others)
    return [tensor.transpose(0, 1).float() for tensor in (q, *repeated)]


def _kept(state: Tensor, weights: Tensor, rate: float) -> Tensor:
    generator = torch.Generator().manual_seed(state.tolist()[0])
    return torch.empty_like(weights).bernoulli_(1 - rate, generator=generator).div_(1 - rate)


def _forward(
    q: Tensor, k: Tensor, v: Tensor, cu_q: Tensor, cu_k: Tensor, max_q: int, max_k: int, rate: float, causal: bool,
    debug: bool, *, scale: float, **window: Any,
) -> tuple[Tensor, ...]:  # fmt: skip
    (mask, blind), state = _mask(q, cu_q, cu_k, (max_q, max_k), causal, **window), q.new_empty(2, dtype=torch.uint64)
    if rate:
        state.view(torch.int64).random_()
        wide_q, wide_k, wide_v = _widened(q, k, v)
        with torch.autocast("cpu", enabled=False):
            scores = torch.baddbmm(mask.float(), wide_q, wide_k.mT, alpha=scale)
            lse, weights = scores.logsumexp(-1), _aten._safe_softmax(scores, -1)
            out = (weights * _kept(state, weights, rate)) @ wide_v
    else:
        out, lse = _aten._scaled_dot_product_flash_attention_for_cpu(*_heads(q, k, v), attn_mask=mask, scale=scale)
        out, lse = out[0], lse[0].contiguous()
    lse = lse if blind is None else lse.masked_fill_(blind, math.inf)
    return torch.empty_like(q).copy_(out.transpose(0, 1)), lse, state, state.new_empty(()), q.new_empty(0)


def _backward(
    d_out: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, cu_q: Tensor, cu_k: Tensor, max_q: int,
    max_k: int, rate: float, causal: bool, state: Tensor, unused: Tensor, *, scale: float, **window: Any,
) -> tuple[Tensor, ...]:  # fmt: skip
    """Like the kernel, it takes `out` and `lse` as they are given."""
    if lse.shape != (q.shape[1], len(q)) or not lse.is_contiguous():
        raise ValueError(f"lse has shape {list(lse.shape)}; the kernel reads it as a dense [H, T]")
    mask = _mask(q, cu_q, cu_k, (max_q, max_k), causal, **window)[0]
    if not rate:
        grads = _aten._scaled_dot_product_flash_attention_for_cpu_backward(
            *_heads(d_out, q, k, v, out), lse[None], 0.0, False, attn_mask=mask, scale=scale
        )
        return tuple(grad[0].transpose(0, 1) for grad in grads)
    wide_q, wide_k, wide_v, d_out, out = _widened(q, k, v, d_out, out)
    with torch.autocast("cpu", enabled=False):
        weights = torch.baddbmm(mask - lse[..., None], wide_q, wide_k.mT, alpha=scale).exp_()
        kept = _kept(state, weights, rate)
        d_scores = weights * (d_out @ wide_v.mT * kept - (d_out * out).sum(-1, keepdim=True)) * scale
        grads = d_scores @ wide_k, d_scores.mT @ wide_q, (weights * kept).mT @ d_out
    return tuple(
        torch.empty_like(like).copy_(grad.unflatten(0, (like.shape[1], -1)).sum(1).transpose(0, 1))
        for grad, like in zip(grads, (q, k, v), strict=True)
    )


@contextlib.contextmanager
def registered() -> Iterator[None]:
    if "cpu" in varlen.DEVICES:
        yield
        return
    with torch.library._scoped_library("aten", "IMPL") as library, mock.patch.object(varlen, "DEVICES", ("cpu",)):
        library.impl("_flash_attention_forward", _forward, "CPU")
        library.impl("_flash_attention_backward", _backward, "CPU")
        yield


def _sdpa(q: Tensor, k: Tensor, v: Tensor, *rest: Any, **options: Any) -> tuple[Tensor, Tensor]:
    """Tokens stand where heads would, which spares views that a GPU does not make."""
    k, v = (k, v) if len(k) == len(q) else (k[: len(q)], v[: len(q)])
    if rate := rest[4]:  # with dropout, SDPA on a CPU takes any number of axes, and is slower
        return F.scaled_dot_product_attention(q, k, v, dropout_p=rate), q
    return F.scaled_dot_product_attention(q.unsqueeze(0), k.unsqueeze(0), v.unsqueeze(0)).squeeze(0), q


def at_the_cost_of_sdpa() -> contextlib.AbstractContextManager[object]:
    """For timing the host: a call costs what a peer's SDPA does here, and its values mean nothing."""
    return mock.patch.object(_aten._flash_attention_forward, "default", _sdpa)
