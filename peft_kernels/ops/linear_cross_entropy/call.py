"""One checked call, as every backend receives it."""

from typing import NamedTuple

from torch import Tensor

IGNORED = -100


class Call(NamedTuple):
    x: Tensor  # [rows, in]
    weight: Tensor  # [classes, in]
    bias: Tensor | None
    labels: Tensor  # int64 [rows]
    smoothing: float
    softcap: float  # 0: none
