"""The rows of every step, in an order that depends on the seed alone, however many processes share them."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from peft_kernels.ops.linear_cross_entropy.call import IGNORED
from peft_kernels.training.batching import Features, padded
from peft_kernels.training.mixing import draws


def label_count(row: Features, shifts: bool) -> int:
    return int((row["labels"].reshape(-1)[int(shifts) :] != IGNORED).sum()) if "labels" in row else 1


class Stream(Dataset[tuple[Features, float]]):
    """From the step `first` on. A row comes with its share of its step's labels, so parts of a step add up exactly."""

    def __init__(
        self, tasks: Sequence[Sequence[Features]], steps: int, batch_size: int, temperature: float, seed: int, pad: int,
        shifts: bool,
    ) -> None:  # fmt: skip
        sizes, self.rows = [len(task) for task in tasks], [row for task in tasks for row in task]
        starts = list(itertools.accumulate(sizes, initial=0))
        order = (starts[task] + index for task, index in draws(sizes, temperature, seed))
        self.order = np.fromiter(order, np.int64, steps * batch_size).reshape(steps, batch_size)
        self.labels = np.array([label_count(row, shifts) for row in self.rows])
        lengths = [len(row["input_ids"]) for row in self.rows]
        self.tokens = np.array(lengths)[self.order].sum(1)  # of each step's inputs, without padding
        self.steps, self.first, self.pad = steps, 0, pad

    def first_rows(self, count: int, device: torch.device) -> list[dict[str, Tensor]]:
        """Each as a batch of one."""
        batches = (padded([self.rows[index]], self.pad) for index in self.order.flat[:count])
        return [{name: tensor.to(device) for name, tensor in batch.items()} for batch in batches]

    def __len__(self) -> int:
        return self.order[self.first :].size

    def __getitem__(self, index: int) -> tuple[Features, float]:
        step, column = divmod(index, self.order.shape[1])
        own = self.order[self.first + step]
        return self.rows[own[column]], float(self.labels[own[column]] / self.labels[own].sum())

    def collate(self, items: Sequence[tuple[Features, float]]) -> dict[str, Any]:
        return {"inputs": padded([row for row, _ in items], self.pad), "share": sum(share for _, share in items)}
