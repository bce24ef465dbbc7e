"""One checked call, as every backend receives it."""

from typing import NamedTuple

from torch import Tensor


class Call(NamedTuple):
    x: Tensor  # [sequences × length, in]
    down: Tensor  # [R, in], for all adapters' ranks together
    up: Tensor  # [R, out]
    down_bias: Tensor | None  # float32 [adapters, hidden width]
    up_bias: Tensor | None  # [adapters, out]
    residual: Tensor | None
    ids: Tensor  # int32 [sequences]; one that is no adapter's adds nothing
    table: Tensor  # int32 [adapters, 5]: first rank, ranks, activation, and half the two dropouts' thresholds
    seed: Tensor | None  # None without dropout
    hidden_width: int


class Pass(NamedTuple):
    """Either direction: `to = (middle(source first^T)) second`. The thin tensors are float32 [tokens, hidden width]."""

    source: Tensor
    first: Tensor
    second: Tensor
    to: Tensor | None
    preact: Tensor  # forward writes it
    hidden: Tensor  # the activations, or their inputs' gradient; zeros past a row's rank
    backward: bool
