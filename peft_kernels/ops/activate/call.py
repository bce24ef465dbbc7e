"""One checked call, as every backend receives it."""

from typing import NamedTuple

from torch import Tensor

ACTIVATIONS = ("none", "relu", "gelu", "silu", "gelu_tanh")  # in the order of csrc/cpu/api.h


class Call(NamedTuple):
    x: Tensor  # [rows, cols]
    up: Tensor | None
    seed: Tensor | None  # None without dropout
    activation: str
    dropout: float
