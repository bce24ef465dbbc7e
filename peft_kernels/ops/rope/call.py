"""One checked call, as every backend receives it."""

from typing import NamedTuple

from torch import Tensor

MAX_HEAD_SIZE = 4096  # a head stays in a Triton program's registers


class Call(NamedTuple):
    """In the order in which csrc/bindings.cpp reads it."""

    q: Tensor  # [rows, H * size]; without weights, backward reads only the shapes of q and k
    k: Tensor  # [rows, Hkv * size]
    cos: Tensor  # [positions, size]; row r takes r % positions
    sin: Tensor
    q_weight: Tensor | None  # [size]; both are None without a norm
    k_weight: Tensor | None
    size: int  # even
    eps: float
    shift: float  # the norm's scale is shift + weight
