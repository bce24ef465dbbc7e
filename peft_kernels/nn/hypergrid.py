"""HyperGrid's gate."""

import contextlib
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from peft_kernels.ops.arguments import FLOATS, autocast_dtype, check_choice, check_count, check_shape, check_tensor
from peft_kernels.ops.hypergrid_linear.api import check_grid

VARIANTS = ("L2", "LG", "GL", "outgate")


def check_options(variant: str, rows: int, cols: int, tasks: int | None) -> None:
    check_choice("variant", variant, VARIANTS)
    check_count("rows", rows)
    check_count("cols", cols)
    if tasks is not None:
        check_count("tasks", tasks)


class HyperGate(nn.Module):
    """The multiplier that `ops.hypergrid_linear` takes, for an FFN's second matrix, `[width, inner]`.

    It is (1 + sigmoid(a b^T)) * 2/3. a is `row_map` times x0, the FFN's input at a sequence's first token, or the
    learned `row_vector`. b is `col_map` times h0, the FFN's activations there, or the learned `col_vector`.
    "outgate" is 2 * sigmoid(`col_map` x0), one row. One map starts at zero, so the multiplier starts at 1.

    Args:
        variant: "L2" (both maps), "LG" (`row_map`), "GL" (`col_map`) or "outgate".
        tasks: how many learned x0 to keep, in `task_inputs`.
        literal: leave out the factor 2/3, or 2, as the paper does.

    Example:
        >>> gate, x0 = HyperGate(32, 48, "LG", rows=4, cols=6), torch.randn(2, 32)
        >>> torch.equal(gate(x0), torch.ones(2, 4, 6))
        True
    """

    def __init__(
        self,
        width: int,
        inner: int,
        variant: str = "LG",
        rows: int = 32,
        cols: int = 128,
        *,
        tasks: int | None = None,
        literal: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_count("width", width)
        check_count("inner", inner)
        check_options(variant, rows, cols, tasks)
        self.width, self.variant, self.literal = width, variant, literal
        self.grid = (1 if variant == "outgate" else rows, cols)
        check_grid(*self.grid, width, inner)

        def parameter(wanted: bool, *shape: int) -> nn.Parameter | None:
            return nn.Parameter(torch.empty(shape, device=device, dtype=dtype)) if wanted else None

        self.row_map = parameter(variant in ("L2", "LG"), rows, width)
        self.row_vector = parameter(variant == "GL", rows)
        self.col_map = parameter(variant != "LG", cols, inner if self.reads_activations else width)
        self.col_vector = parameter(variant == "LG", cols)
        self.task_inputs = None if tasks is None else nn.Embedding(tasks, width, device=device, dtype=dtype)
        self.reset_parameters()

    @property
    def reads_activations(self) -> bool:
        return self.variant in ("L2", "GL")

    def reset_parameters(self) -> None:
        # The map is the factor at zero. A vector there would move the logits by one learning rate a step.
        for name, parameter in self.named_parameters():
            if name == "row_map" and self.variant == "L2":
                nn.init.kaiming_uniform_(parameter, a=math.sqrt(5))
            elif name.endswith("map"):
                nn.init.zeros_(parameter)
            else:
                nn.init.normal_(parameter)

    def forward(self, x0: Tensor, h0: Tensor | Callable[[Tensor], Tensor] | None = None) -> Tensor:
        """`x0 [N, width]` and `h0 [N, inner]` give `[N, rows, cols]`, in the parameters' dtype even under autocast.

        With `tasks`, x0 may be their ids, `[N]`, and h0 a function of the learned x0. Under FSDP that is the way, since
        `task_inputs` is gathered for this call alone.
        """
        if self.task_inputs is not None and isinstance(x0, Tensor) and not x0.is_floating_point():
            x0 = self.task_inputs(x0)
        if callable(h0):
            h0 = h0(x0) if self.reads_activations else None
        check_tensor("x0", x0, None, FLOATS)
        check_shape("x0", x0, "N, width", None, self.width)
        if self.reads_activations:
            check_tensor("h0", h0, x0.device, FLOATS)

        def factor(state: Any, matrix: Tensor | None, vector: Any) -> Tensor:
            return vector if matrix is None else F.linear(state.to(matrix.dtype), matrix)

        # In half precision, a multiplier near 1 would move in steps too coarse to learn by.
        mixed = autocast_dtype(x0.device) is not None
        with torch.autocast(x0.device.type, enabled=False) if mixed else contextlib.nullcontext():
            b = factor(h0 if self.reads_activations else x0, self.col_map, self.col_vector)
            if self.variant == "outgate":
                return b[:, None].sigmoid() * (1 if self.literal else 2)
            logits = factor(x0, self.row_map, self.row_vector)[..., :, None] * b[..., None, :]
            return (1 + logits.sigmoid()) / (1 if self.literal else 1.5)

    def extra_repr(self) -> str:
        return f"variant={self.variant}, grid={self.grid}, literal={self.literal}"
