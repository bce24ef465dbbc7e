"""Rows of tokens into padded batches."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from peft_kernels.ops.linear_cross_entropy.call import IGNORED

Features = dict[str, Any]
TARGETS = (
    "targets"  # of a row, where they are real numbers and not `labels`: one for each output, NaN for another task's
)


def padded(rows: Sequence[Features], pad: int, left: bool = False) -> dict[str, Tensor]:
    dtypes = {name: torch.float32 if name == TARGETS else torch.long for name in rows[0]}
    columns = {name: [torch.as_tensor(row[name], dtype=dtype) for row in rows] for name, dtype in dtypes.items()}
    columns["attention_mask"] = [torch.ones_like(ids) for ids in columns["input_ids"]]
    fillers, side = {"input_ids": pad, "labels": IGNORED}, "left" if left else "right"
    return {
        name: pad_sequence(values, True, fillers.get(name, 0), side) if values[0].dim() else torch.stack(values)
        for name, values in columns.items()
    }


def without_labels(batch: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in batch.items() if name not in ("labels", TARGETS)}


def batches(
    rows: Sequence[Features], size: int, pad: int, device: torch.device, left: bool = False
) -> Iterator[tuple[list[int], dict[str, Tensor]]]:
    """With similar lengths together: the rows' indices, and the model's inputs."""
    order = sorted(range(len(rows)), key=lambda index: len(rows[index]["input_ids"]))
    for indices in (order[start : start + size] for start in range(0, len(order), size)):
        yield indices, {name: t.to(device) for name, t in padded([rows[i] for i in indices], pad, left).items()}
