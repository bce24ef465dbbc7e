"""One checked call, as every backend receives it."""

from typing import NamedTuple

from torch import Tensor

MAX_RANK = 1024
MAX_WIDTH = 1 << 18  # keeps offsets inside a Triton tile within int32
ACTIVATIONS = ("none", "relu", "gelu", "silu")  # in the order of csrc/cpu/api.h


class Call(NamedTuple):
    x: Tensor  # [rows, in]
    down: Tensor  # [rank, in]
    up: Tensor  # [out, rank]
    down_bias: Tensor | None
    up_bias: Tensor | None
    residual: Tensor | None  # [rows, out], in the output's dtype
    seed: Tensor | None  # None without dropout
    adds_x: bool  # the residual is x itself, so that one pass writes both parts of x's gradient
    scale: float
    activation: str
    dropout: float

    @property
    def hidden_width(self) -> int:
        """The rank, padded with zeros so that every row of a rank-r tensor starts on 16 bytes."""
        return (self.down.shape[0] + 7) // 8 * 8

    @property
    def keeps_preact(self) -> bool:
        """Whether backward needs the activation's input. ReLU's slope shows in its output."""
        return self.activation in ("gelu", "silu")


class Saved(NamedTuple):
    hidden: Tensor  # [rows, hidden_width], after activation and dropout
    preact: Tensor  # the same shape before them, or empty


class Grads(NamedTuple):
    """Dense tensors to fill; None where nobody asked."""

    x: Tensor | None
    down: Tensor | None
    up: Tensor | None
    down_bias: Tensor | None
    up_bias: Tensor | None

    @property
    def needs_hidden_grad(self) -> bool:
        return self.x is not None or self.down is not None or self.down_bias is not None
