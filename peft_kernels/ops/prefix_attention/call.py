"""One checked call, as every backend receives it."""

from typing import NamedTuple

import torch
from torch import Tensor

MAX_HEAD_SIZE = 256

# An additive mask or bias at or below this hides a key exactly as False does. It covers every dtype's
# minimum, so that a row which such a mask hides whole means the same as under a bool mask.
HIDDEN = -6e4


class Call(NamedTuple):
    q: Tensor  # [B, H, Sq, D]
    k: Tensor  # [B, Hkv, Sk, D]
    v: Tensor
    prefix_k: Tensor  # [1 or sequences, Hkv, L, D]
    prefix_v: Tensor
    mask: Tensor | None  # four axes that broadcast to [B, H, Sq, Sk]; bool or additive; no gradient
    bias: Tensor | None  # the same shape; additive
    cu_seqlens: Tensor | None  # int32 [sequences + 1]; B is then 1
    cu_seqlens_k: Tensor | None
    shared_lengths: Tensor | None  # int32 [sequences]: the keys of the sequence before that come ahead of its own
    seed: Tensor | None  # None without dropout
    causal: bool
    window: int  # 0: none
    scale: float
    softcap: float  # 0: none
    dropout: float

    @property
    def sequences(self) -> int:
        return self.q.shape[0] if self.cu_seqlens is None else self.cu_seqlens.shape[0] - 1

    @property
    def reach(self) -> tuple[int, int]:
        """How many keys a query sees behind and ahead of its own position."""
        everything = self.q.shape[2] + self.k.shape[2]
        behind = min(self.window - 1, everything) if self.window else everything
        return behind, 0 if self.causal else behind

    def keys_only(self) -> "Call":
        return self._replace(prefix_k=self.prefix_k[:, :, :0], prefix_v=self.prefix_v[:, :, :0])

    def prefix_only(self) -> "Call":
        no_keys = None if self.cu_seqlens_k is None else self.cu_seqlens_k.new_zeros(self.cu_seqlens_k.shape)
        return self._replace(
            k=self.k[:, :, :0], v=self.v[:, :, :0], mask=None, bias=None, cu_seqlens_k=no_keys, shared_lengths=None,
            causal=False, window=0,
        )  # fmt: skip


class Wanted(NamedTuple):
    """Which gradients were asked for."""

    q: bool
    k: bool
    v: bool
    prefix_k: bool
    prefix_v: bool
    bias: bool


class Upstream(NamedTuple):
    """What a backward pass gets besides the call. With p a softmax weight, a score's gradient is

    p * (d_out . v - delta), where delta = d_out . out + d_gate * gate, less d_gate on the prefix.
    """

    d_out: Tensor
    out: Tensor
    lse: Tensor  # float32 [B, H, Sq], in base 2; +inf where a query sees nothing, which makes its p zero
    gate: Tensor | None  # float32 [B, H, Sq]; both are None where the gate has no gradient
    d_gate: Tensor | None


def empty_heads(like: Tensor) -> Tensor:
    """A dense [B, H, S, D] tensor, heads innermost if `like`'s are, so that merging heads copies nothing."""
    batch, heads, length, size = like.shape
    if like.stride(1) < like.stride(2):
        return like.new_empty_strided(like.shape, (length * heads * size, size, heads * size, 1))
    return like.new_empty(batch, heads, length, size)


def aligned(tensor: Tensor) -> Tensor:
    """The tensor itself where 16-byte loads can read its rows; else a copy."""
    *outer, last = tensor.stride()
    fits = last == 1 and all(outer) and not (tensor.data_ptr() % 16 or any(stride % 8 for stride in outer))
    return tensor if fits else tensor.clone(memory_format=torch.contiguous_format)
