"""One checked call, as every backend receives it."""

from typing import NamedTuple

from torch import Tensor

MAX_WIDTH = 16384  # a row stays in a Triton program's registers


class Norm(NamedTuple):
    """What both directions need, in the order in which csrc/bindings.cpp reads it."""

    weight: Tensor  # [cols]
    seed: Tensor | None  # None without dropout
    dropout: float
    eps: float
    rms: bool
    shift: float = 0.0  # the scale is shift + weight, summed in float32


class Grads(NamedTuple):
    """Dense tensors to fill; None where nobody asked."""

    total: Tensor | None  # of the sum
    x: Tensor | None  # that, dropped
    parts: Tensor | None  # float32 [slots, 2, cols]: the weight's and the bias's, over each slot's rows
