"""Drawing the examples of several tasks into one training set."""

import math
import random
from collections.abc import Iterator, Sequence
from typing import Any

from torch.utils.data import Dataset

from peft_kernels.ops.arguments import check_count, check_number
from peft_kernels.training.batching import Features
from peft_kernels.training.tasks import Encoder, Task, check_tasks


def mixing_rates(tasks: Sequence[Task], temperature: float = 1.0) -> dict[str, float]:
    """Each task's share of the draws: its size to the power 1 / temperature. 1 is proportional; more is more even."""
    check_tasks(tasks)
    check_number("temperature", temperature)
    if temperature <= 0:
        raise ValueError(f"temperature is {temperature}; it must be positive")
    rates = _rates([len(task.examples) for task in tasks], temperature)
    return {task.name: rate for task, rate in zip(tasks, rates, strict=True)}


def _rates(sizes: Sequence[int], temperature: float) -> list[float]:
    weights = [(size / max(sizes)) ** (1 / temperature) for size in sizes]
    return [weight / sum(weights) for weight in weights]


def _shuffled_forever(count: int, generator: random.Random) -> Iterator[int]:
    while True:
        yield from generator.sample(range(count), count)


def draws(sizes: Sequence[int], temperature: float, seed: int) -> Iterator[tuple[int, int]]:
    """Without end: a task, and one of its examples, which it repeats only after it has used them all."""
    generator, rates = random.Random(seed), _rates(sizes, temperature)
    orders = [_shuffled_forever(size, generator) for size in sizes]
    while True:
        [task] = generator.choices(range(len(sizes)), rates)
        yield task, next(orders[task])


class TaskMixture(Dataset[Features]):
    """A training set in which each task has its share by `mixing_rates`. Batch its rows with `collate`.

    Within it, a task repeats an example only after it has used them all. Every epoch has the same rows.

    Args:
        model: tells which inputs are wanted. Unless it gates by task ids, the prefixes are checked.
        size: the number of rows; by default the fewest that hold every example.
    """

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        tasks: Sequence[Task],
        *,
        temperature: float = 1.0,
        size: int | None = None,
        seed: int = 0,
    ) -> None:
        self.rates = mixing_rates(tasks, temperature)
        if size is None:
            size = math.ceil(max(len(task.examples) / self.rates[task.name] for task in tasks) - 1e-6)
        check_count("size", size)
        self._encoder = Encoder(model, tokenizer, tasks)
        self.collate = self._encoder.collate
        generator, share = random.Random(seed), 0.0
        self.draws: list[tuple[int, int]] = []  # a task's id, and its example's index
        for task_id, task in enumerate(tasks):
            share += self.rates[task.name]
            indices = _shuffled_forever(len(task.examples), generator)
            if (count := math.floor(share * size + 0.5) - len(self.draws)) == 0:
                raise ValueError(f"size is {size}, which leaves the task {task.name!r} no row; raise it or temperature")
            self.draws += [(task_id, next(indices)) for _ in range(count)]
        generator.shuffle(self.draws)

    def __len__(self) -> int:
        return len(self.draws)

    def __getitem__(self, index: int) -> Features:
        return self._encoder.features(*self.draws[index])
