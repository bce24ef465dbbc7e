"""One checked call, as every backend receives it."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

MAX_PROJECTIONS = 3  # as in csrc/cpu/api.h
ROUTES = ("vendor", "single")


class Projection(NamedTuple):
    """One linear layer with its update: `x weight^T + bias + scale * drop(x) down^T up^T`.

    Where the layer's own product cannot be made from a weight (a quantised one, say), give it as `base`.
    The result then has its dtype, which may differ from x's.
    """

    weight: Tensor | None  # [out, in]
    bias: Tensor | None
    down: Tensor  # [rank, in]
    up: Tensor  # [out, rank]
    base: Tensor | None = None  # [..., out]
    scale: float = 1.0
    dropout: float = 0.0


TENSORS = Projection._fields[:5]
FROZEN_LAYERS = tuple(f"{name}{end}" for name in TENSORS[:2] for end in ("", "1", "2"))  # as a `Lora` case names them


def hidden_width(projection: Projection) -> int:
    """The rank, padded with zeros so that every row of a rank-r tensor starts on 16 bytes."""
    return (projection.down.shape[0] + 7) // 8 * 8


class Call(NamedTuple):
    x: Tensor  # [rows, in]
    projections: Sequence[Projection]  # each drops by the random stream of its own index
    seed: Tensor | None  # None without dropout
    route: str

    def split(self, hidden: Tensor) -> list[Tensor]:
        """Each projection's columns of a rank-r tensor, where they lie side by side."""
        if len(self.projections) == 1:
            return [hidden]
        return list(hidden.split_with_sizes([hidden_width(p) for p in self.projections], 1))


class Grads(NamedTuple):
    """One projection's incoming gradient, and dense tensors to fill; None where nobody asked."""

    d_out: Tensor | None  # None where the output went unused
    bias: Tensor | None
    down: Tensor | None
    up: Tensor | None
