"""Plots, drawn with matplotlib. None opens a window."""

import os
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

File = str | os.PathLike[str] | None


def _figure(width: float, height: float, rows: int, columns: int) -> tuple[Any, Any]:
    from matplotlib.figure import Figure  # slow to import

    if not rows or not columns:
        raise ValueError("there is nothing to plot")
    figure = Figure(figsize=(width, height), layout="constrained")
    return figure, figure.subplots(rows, columns, squeeze=False)


def _finish(figure: Any, axes: Any, label: str, file: File) -> Any:
    figure.colorbar(axes[0, 0].images[0], ax=axes, label=label, shrink=min(1, 5 / len(axes)))
    if file is not None:
        figure.savefig(file)
    return figure


def losses(values: Sequence[float], file: str | os.PathLike[str]) -> None:
    figure, [[plot]] = _figure(6, 3.4, 1, 1)
    steps, window = np.arange(1, len(values) + 1), np.ones(max(1, len(values) // 30))
    plot.plot(steps, values, color="C0", alpha=0.3, marker="." if len(values) < 30 else None)
    plot.plot(*(np.convolve(series, window / len(window), "valid") for series in (steps, values)), color="C0")
    plot.set(xlabel="step", ylabel="training loss", ylim=(0, None))
    figure.savefig(file, dpi=150)


def confusion(counts: np.ndarray, rows: Sequence[str], columns: Sequence[str], file: str | os.PathLike[str]) -> None:
    """Coloured by each row's shares, so that a rare class shows as well as a common one."""
    width, height = (2.5 + min(0.5, 14 / len(names)) * len(names) for names in (columns, rows))
    figure, axes = _figure(width + 2, height, 1, 1)
    plot, shares = axes[0, 0], counts / np.maximum(counts.sum(1, keepdims=True), 1)
    plot.imshow(shares, cmap="Blues", vmin=0, vmax=1, aspect="auto", interpolation="none")
    size = min(9, 700 / len(rows))
    for axis, names, angle in ((plot.xaxis, columns, 90), (plot.yaxis, rows, 0)):
        shown = [name[:32] for name in names]
        axis.set_ticks(range(len(names)), shown, rotation=angle, fontsize=size, parse_math=False)
    for row, column in zip(*counts.nonzero(), strict=True):
        colour = "white" if shares[row, column] > 0.5 else "black"
        plot.text(column, row, counts[row, column], ha="center", va="center", fontsize=size * 0.8, color=colour)
    plot.set(xlabel="predicted", ylabel="true")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # the font has no Chinese, and draws boxes
        _finish(figure, axes, "share of the row", file)


def scatter(true: Sequence[float], found: Sequence[float], file: str | os.PathLike[str]) -> None:
    figure, [[plot]] = _figure(5, 5, 1, 1)
    plot.scatter(true, found, s=8, alpha=0.5)
    plot.axline((true[0], true[0]), slope=1, color="grey")
    plot.set(xlabel="true", ylabel="predicted")
    figure.savefig(file, dpi=150)


def tables(matrices: Mapping[str, Tensor], label: str, names: tuple[str, str], file: File) -> Any:
    """Side by side with numbered rows and columns, on one scale from zero."""
    figure, axes = _figure(1 + 3.2 * len(matrices), 3.4, 1, len(matrices))
    most = max(float(matrix.max()) for matrix in matrices.values())
    for plot, (title, matrix) in zip(axes[0], matrices.items(), strict=True):
        plot.imshow(matrix.cpu(), vmin=0, vmax=most or 1, aspect="auto", interpolation="none")
        plot.set(title=title, ylabel=names[0], xlabel=names[1])
        plot.locator_params(integer=True)
    return _finish(figure, axes, label, file)


def heat_maps(columns: Mapping[str, Mapping[str, Tensor]], label: str, centre: float, file: File) -> Any:
    """A grid of matrices on one scale, which is white at `centre`."""
    rows = list(dict.fromkeys(row for column in columns.values() for row in column))
    figure, axes = _figure(3.6 + 2.4 * len(columns), 0.6 + 0.65 * max(len(rows), 2), len(rows), len(columns))
    reach = max(float((m - centre).abs().max()) for column in columns.values() for m in column.values()) or 0.1
    options = {"cmap": "RdBu_r", "vmin": centre - reach, "vmax": centre + reach}
    for j, (title, column) in enumerate(columns.items()):
        axes[0, j].set_title(title, parse_math=False)
        for i, row in enumerate(rows):
            axes[i, j].imshow(column[row].cpu(), aspect="auto", interpolation="none", **options)
            axes[i, j].set(xticks=[], yticks=[])
            axes[i, 0].set_ylabel(row, rotation=0, ha="right", va="center", fontsize=8)
    return _finish(figure, axes, label, file)
