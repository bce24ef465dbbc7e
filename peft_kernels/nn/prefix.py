"""Learned prefixes, and attention over one."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from peft_kernels import ops
from peft_kernels.ops.arguments import FLOATS, check_count, check_rate, check_tensor

KeysAndValues = tuple[Tensor, Tensor]  # each [Hkv, L, D]


def _as_vectors(prefixes: Sequence[KeysAndValues]) -> Tensor:
    return torch.cat([torch.stack(pair).permute(2, 0, 1, 3).flatten(1) for pair in prefixes], dim=1)


class PrefixNetwork(nn.Module):
    """The prefixes of several layers, made once for a forward pass.

    Embedding(length, width) → Linear(width, hidden) → tanh → Linear(hidden, every key and value).

    Args:
        shapes: (KV heads, head size) of each layer.
        length: of each prefix.
        width: of the embedding; the model's width, by convention.
        hidden: None learns the vectors themselves. Either way, weights start from N(0, 0.02).

    Example:
        >>> [(k, v), _] = PrefixNetwork([(4, 16), (2, 16)], length=5, width=64)()
        >>> k.shape
        torch.Size([4, 5, 16])
    """

    def __init__(
        self,
        shapes: Sequence[tuple[int, int]],
        length: int,
        width: int,
        hidden: int | None = 800,
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        for name, count in (("the number of shapes", len(shapes)), ("length", length), ("width", width)):
            check_count(name, count)
        for heads, size in shapes:
            check_count("kv_heads", heads)
            check_count("head_size", size)
        self.shapes, self.length = tuple(shapes), length
        self.features = sum(2 * heads * size for heads, size in shapes)
        self.embedding = nn.Parameter(
            torch.empty(length, self.features if hidden is None else width, device=device, dtype=dtype)
        )
        self.start: Tensor | None
        self.register_buffer("start", None)
        self.mlp = None
        if hidden is not None:
            check_count("hidden", hidden)
            self.mlp = nn.Sequential(
                nn.Linear(width, hidden, device=device, dtype=dtype),
                nn.Tanh(),
                nn.Linear(hidden, self.features, device=device, dtype=dtype),
            )
        self.reset_parameters()

    def reset_parameters(self) -> None:
        # With PyTorch's N(0, 1) embedding the hidden units start large, and one Adam step then moves a prefix by
        # hundreds of times the learning rate.
        for name, parameter in self.named_parameters():
            if name.endswith("bias"):
                nn.init.zeros_(parameter)
            else:
                nn.init.normal_(parameter, std=0.02)

    @torch.no_grad()
    def start_from(self, prefixes: Sequence[KeysAndValues]) -> None:
        """Make these the prefixes. A network cannot be solved for them, so it learns the change from them."""
        vectors = _as_vectors(prefixes)
        if self.mlp is None:
            self.embedding.copy_(vectors)
        else:
            self.start = vectors.to(self.embedding)
            for parameter in self.mlp[-1].parameters():
                parameter.zero_()

    @torch.no_grad()
    def shift(self, by: Sequence[KeysAndValues]) -> None:
        """Add one key and one value, each `[Hkv, 1, D]`, to all of a layer's."""
        shifted: Any = self.embedding if self.mlp is None else self.mlp[-1].bias
        shifted += _as_vectors(by)[0].to(shifted)

    def vectors(self) -> Tensor:
        """`[L, features]`: what `embedding` holds where there is no network."""
        vectors = self.embedding if self.mlp is None else self.mlp(self.embedding)
        return vectors if self.start is None else vectors + self.start

    def forward(self) -> list[KeysAndValues]:
        vectors = self.vectors()
        vectors = vectors.clone() if vectors is self.embedding else vectors  # FSDP frees that once this call is over
        runs = [(2 * len(list(alike)), *shape) for shape, alike in itertools.groupby(self.shapes)]
        parts = zip(vectors.split(list(map(math.prod, runs)), dim=1), runs, strict=True)
        sides = [side for part, run in parts for side in part.unflatten(1, run).permute(1, 2, 0, 3).unbind()]
        return list(zip(sides[::2], sides[1::2], strict=True))

    def extra_repr(self) -> str:
        return f"length={self.length}, layers={len(self.shapes)}"


class PrefixAttention(nn.Module):
    """One attention with a prefix of its own. `forward(q, k, v, **options)` takes the op's options.

    Example:
        >>> q, k, v = torch.randn(3, 2, 4, 10, 16)
        >>> PrefixAttention(kv_heads=4, head_size=16, length=5)(q, k, v, causal=True).shape
        torch.Size([2, 4, 10, 16])
    """

    def __init__(
        self,
        kv_heads: int,
        head_size: int,
        length: int,
        *,
        hidden: int | None = None,
        dropout: float = 0.0,
        gated: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_rate("dropout", dropout)
        shapes = [(kv_heads, head_size)]
        self.prefix = PrefixNetwork(shapes, length, kv_heads * head_size, hidden, device=device, dtype=dtype)
        self.dropout, self.gated = dropout, gated

    def forward(self, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Any:
        check_tensor("q", q, None, FLOATS)
        [(prefix_k, prefix_v)] = self.prefix()
        dropout = self.dropout if self.training else 0.0
        return ops.prefix_attention(
            q, k, v, prefix_k.to(q.dtype), prefix_v.to(q.dtype), dropout=dropout, gated=self.gated, **options
        )
