"""Tay et al., "HyperGrid Transformers": one model for many tasks."""

import warnings
from dataclasses import KW_ONLY, dataclass

from peft_kernels.methods.scope import Primitive, Scope
from peft_kernels.nn.hypergrid import check_options
from peft_kernels.ops.arguments import check_flag


@dataclass(frozen=True)
class HyperGrid(Scope, Primitive):
    """Each sequence gates blocks of every FFN's second matrix, by the state at its first token or by its task.

    Attributes:
        variant: "L2", "LG", "GL", or "outgate", the baseline that gates the FFN's activations.
        rows: of the grid; divides the model's width. "outgate" has one row.
        cols: of the grid; divides the FFN's inner width.
        tasks: the number of tasks, to gate by `task_ids` and not by the first token. A decoder-only model needs it.
        train_backbone: False freezes the base model, so that the gates train alone.
        literal: use the paper's formula as it stands. The model then does not start as the pretrained one.
    """

    variant: str = "LG"
    rows: int = 32
    cols: int = 128
    _: KW_ONLY
    tasks: int | None = None
    train_backbone: bool = True
    literal: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self.refuse_attentions()
        check_options(self.variant, self.rows, self.cols, self.tasks)
        check_flag("train_backbone", self.train_backbone)
        check_flag("literal", self.literal)
        if self.variant == "outgate" and self.rows not in (1, HyperGrid.rows):
            warnings.warn(f"rows is {self.rows}, which has no effect: 'outgate' has one row of gates", stacklevel=3)

    def __str__(self) -> str:
        grid = f"{self.cols}" if self.variant == "outgate" else f"{self.rows}×{self.cols}"
        return f"HyperGrid {self.variant} {grid}" + ("" if self.tasks is None else f", {self.tasks} tasks")
