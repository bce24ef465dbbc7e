"""One checked call, as every backend receives it."""

from typing import NamedTuple

from torch import Tensor


class Call(NamedTuple):
    x: Tensor  # [tokens, in]
    weight: Tensor  # [out, in]
    bias: Tensor | None
    gate: Tensor  # [sequences, rows, cols]
    offsets: Tensor | None  # int32 [sequences + 1]; None where the sequences are equally long

    @property
    def block(self) -> tuple[int, int]:
        """The height and the width of what one gate value covers."""
        return self.weight.shape[0] // self.gate.shape[1], self.weight.shape[1] // self.gate.shape[2]


class Grads(NamedTuple):
    """Dense tensors to fill; None where nobody asked."""

    x: Tensor | None
    weight: Tensor | None
    gate: Tensor | None  # float32
