"""What a block computes. A plan holds no tensor: it names each by its place among the block's `Weights`.

Whoever makes a plan has checked shapes, dtypes and devices, and nothing checks them again.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

ABSENT = -1  # the place of the None that ends a block's tensors
BESIDE_FFN = -2


class Linear(NamedTuple):
    """A frozen linear layer, perhaps with a LoRA."""

    out: int
    weight: int
    bias: int = ABSENT
    down: int = ABSENT
    up: int = ABSENT
    scale: float = 1.0
    dropout: float = 0.0


class Linears(NamedTuple):
    """Up to three of them that read one input."""

    members: tuple[Linear, ...]
    updated: tuple[int, ...]  # those that have a LoRA
    hidden_width: int  # of their rank-r activations together
    drops: bool
    route: str

    @classmethod
    def of(cls, members: tuple[Linear, ...], ranks: tuple[int, ...], route: str = "vendor") -> "Linears":
        updated = tuple(index for index, linear in enumerate(members) if linear.down != ABSENT)
        width = sum((rank + 7) // 8 * 8 for rank in ranks)
        return cls(members, updated, width, any(linear.dropout for linear in members), route)


class Norm(NamedTuple):
    weight: int
    bias: int
    eps: float
    rms: bool
    shift: float = 0.0  # is added to the weight
    dropout: float = 0.0  # of what joins the residual here


class Rotary(NamedTuple):
    """RoPE, perhaps after an RMSNorm over each head."""

    q_weight: int = ABSENT
    k_weight: int = ABSENT
    eps: float = 0.0
    shift: float = 0.0


class Adapter(NamedTuple):
    """A bottleneck beside the FFN."""

    down: int
    up: int
    down_bias: int
    up_bias: int
    scale: float
    activation: str
    dropout: float


class BeforeAttention(NamedTuple):
    """From the layer's input to q, k and v."""

    dtype: torch.dtype  # of the matmuls' operands. The residual stream has that, or float32
    norm: Norm | None
    qkv: Linears
    head_size: int
    rotary: Rotary | None

    @property
    def seeds(self) -> int:
        return int(self.qkv.drops)


class AfterAttention(NamedTuple):
    """From the attention's result and the layer's input to the layer's output."""

    dtype: torch.dtype
    pre_norm: bool
    output: Linears
    output_norm: Norm | None  # Gemma's, before the residual
    norm: Norm  # between the two sub-layers
    first: Linears  # the FFN's activated matrix, and then the one that it gates, if any
    activation: str
    last: Linears
    last_norm: Norm | None  # after the residual; or with `pre_norm`, before it
    adapter: Adapter | None

    @property
    def seeds(self) -> int:
        parts = self.norm, self.last_norm, self.adapter
        return self.output.drops + self.first.drops + self.last.drops + sum(bool(p and p.dropout) for p in parts)


class Gathered(NamedTuple):
    """Each row's own LoRA or adapter, in a mixed batch."""

    beside: int  # the place of a linear layer's weight, or BESIDE_FFN
    first: int  # the place of its bank's down, up and their biases, and then of the ids and the table
    hidden_width: int
    backend: str


class Weights(NamedTuple):
    """Of one call."""

    tensors: tuple[Tensor | None, ...]
    # By the place of a linear layer's weight, which is None there: its size, and what fills a buffer of that size.
    # A size of 0 means that the matmul unpacks it, and the function then gives a `FourBit`.
    quantised: Mapping[int, tuple[int, Callable[..., Any]]] = {}
    gathered: tuple[Gathered, ...] = ()  # without gradients
    rounds: bool = True  # as `products.multiply` takes it


Seeds = Iterator[Tensor]  # one for each dropout, in the order in which the layer's own modules would draw them
