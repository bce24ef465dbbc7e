"""Heat maps, drawn with matplotlib, which is an extra."""

import os
from collections.abc import Mapping
from typing import Any

from torch import Tensor


def heat_maps(
    columns: Mapping[str, Mapping[str, Tensor]], label: str, centre: float, file: str | os.PathLike[str] | None
) -> Any:
    """A table of matrices on one colour scale, which is white at `centre`. It opens no window."""
    try:
        from matplotlib.colors import CenteredNorm
        from matplotlib.figure import Figure
    except ImportError as error:
        raise ImportError("plots need matplotlib; install peft-kernels[plots]") from error
    rows = list(dict.fromkeys(row for column in columns.values() for row in column))
    if not rows:
        raise ValueError("there is nothing to plot")
    reach = max(float((matrix - centre).abs().max()) for column in columns.values() for matrix in column.values())
    norm = CenteredNorm(centre, reach or 0.1)
    figure = Figure(figsize=(3.6 + 2.4 * len(columns), 0.6 + 0.65 * max(len(rows), 2)), layout="constrained")
    axes = figure.subplots(len(rows), len(columns), squeeze=False)
    for j, (title, column) in enumerate(columns.items()):
        axes[0, j].set_title(title, parse_math=False)
        for i, row in enumerate(rows):
            image = axes[i, j].imshow(column[row].cpu(), cmap="RdBu_r", norm=norm, aspect="auto", interpolation="none")
            axes[i, j].set(xticks=[], yticks=[])
            axes[i, 0].set_ylabel(row, rotation=0, ha="right", va="center", fontsize=8)
    figure.colorbar(image, ax=axes, label=label, shrink=min(1, 5 / len(rows)))
    if file is not None:
        figure.savefig(file)
    return figure
