"""One checked call, as every backend receives it."""

from typing import NamedTuple

from torch import Tensor

IGNORED = -100
LIFT = 256.0  # multiplies a softmax, so that float16 keeps its small values; as in csrc/cpu/cross_entropy.cpp


class Call(NamedTuple):
    x: Tensor  # [rows, in]
    weight: Tensor  # [classes, in]
    bias: Tensor | None
    labels: Tensor  # int64 [rows]
    smoothing: float
    softcap: float  # 0: none


class Chunk(NamedTuple):
    """Some classes' logits, before the soft cap. A kernel replaces them with the left operand of the next matmul.

    Forward leaves LIFT times the softmax over all classes so far, times the cap's slope, and 0 at the label: that
    term cancels against the target, so it is added at the end in float32. Backward leaves the logits' gradient.
    """

    logits: Tensor  # dense [rows, a multiple of 64]
    classes: int  # the columns that hold any
    first: int


class Running(NamedTuple):
    """What forward carries from one chunk to the next. The first chunk's kernel reads none of it."""

    stats: (
        Tensor  # float32 [rows, 4]: the largest logit, the sum of exp(logit - that), the label's logit, and their sum
    )
    # x's gradient needs the softmax's mean of the weight's rows, which is (mean + part) / LIFT. Both are [rows, in].
    mean: Tensor | None  # float32, over the earlier chunks; `finish` leaves that gradient here
    part: Tensor | None  # the last chunk's matmul
