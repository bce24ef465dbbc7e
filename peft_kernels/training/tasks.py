"""Tasks, and turning their examples into a model's inputs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from peft_kernels.models.adapters.registry import adapted_models
from peft_kernels.ops.arguments import check_count
from peft_kernels.ops.linear_cross_entropy.call import IGNORED

Example = tuple[str, str | int]
Features = dict[str, Any]


@dataclass(frozen=True)
class Task:
    """One task of several. Its id is its place in the list that it is passed in.

    Attributes:
        prefix: put before each text as it stands, so it usually ends in a space.
        examples: (text, target) pairs. A target is text for a model that generates, and a class for a classifier.
    """

    name: str
    prefix: str
    examples: Sequence[Example] = field(repr=False)

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not isinstance(self.prefix, str):
            raise TypeError(f"a task's name and prefix must be strings, not {self.name!r} and {self.prefix!r}")
        if not len(self.examples):
            raise ValueError(f"the task {self.name!r} has no examples")
        for index, pair in enumerate(self.examples):
            if not (isinstance(pair, (tuple, list)) and len(pair) == 2 and isinstance(pair[0], str)):
                raise TypeError(f"example {index} of the task {self.name!r} is {pair!r}; it must be (text, target)")


def check_tasks(tasks: Sequence[Task]) -> None:
    if not isinstance(tasks, Sequence) or not tasks or not all(isinstance(task, Task) for task in tasks):
        raise TypeError("tasks must be a list of one Task or more")
    names = [task.name for task in tasks]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise ValueError(f"two tasks are named {repeated[0]!r}")


def check_prefixes(tasks: Sequence[Task], tokenizer: Any) -> None:
    """Raise unless every prefix starts with a token of its own, since HyperGrid's gate reads the first token."""
    check_tasks(tasks)
    owners: dict[int, Task] = {}
    for task in tasks:
        if not task.prefix.strip():
            raise ValueError(f"the task {task.name!r} has no prefix")
        first = tokenizer(task.prefix + task.examples[0][0], add_special_tokens=False)["input_ids"][0]
        if (other := owners.setdefault(first, task)) is not task:
            raise ValueError(
                f"the prefixes {other.prefix!r} and {task.prefix!r} both start with the token "
                f"{tokenizer.convert_ids_to_tokens(first)!r}; begin one of them with another common word"
            )


def padded(rows: Sequence[Features], pad: int, left: bool = False) -> dict[str, Tensor]:
    columns = {name: [torch.as_tensor(row[name], dtype=torch.long) for row in rows] for name in rows[0]}
    columns["attention_mask"] = [torch.ones_like(ids) for ids in columns["input_ids"]]
    fillers, side = {"input_ids": pad, "labels": IGNORED}, "left" if left else "right"
    return {
        name: pad_sequence(values, True, fillers.get(name, 0), side) if values[0].dim() else torch.stack(values)
        for name, values in columns.items()
    }


class Encoder:
    """Tokenises the tasks' examples for one model, with task ids where it gates by them."""

    def __init__(self, model: Any, tokenizer: Any, tasks: Sequence[Task]) -> None:
        check_tasks(tasks)
        grids = [part.adapter_record.grid for part in adapted_models(model)]
        known = next((grid.tasks for grid in grids if grid is not None), None)
        if known is None:
            check_prefixes(tasks, tokenizer)
        elif len(tasks) > known:
            raise ValueError(f"there are {len(tasks)} tasks, but the model was adapted with HyperGrid(tasks={known})")
        self.tokenizer, self.tasks, self.has_ids = tokenizer, tasks, known is not None
        self.generates = model.can_generate()
        self.continues = self.generates and not model.config.is_encoder_decoder  # the target follows the text
        self.pad = tokenizer.eos_token_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id
        kind, need = (str, "text") if self.generates else (int, "a class's number")
        for task in tasks:
            for index, (_, target) in enumerate(task.examples):
                if not isinstance(target, kind):
                    raise TypeError(
                        f"the target of example {index} of the task {task.name!r} is {target!r}; "
                        f"{type(model).__name__} needs {need}"
                    )

    def features(self, task_id: int, index: int, labelled: bool = True) -> Features:
        task = self.tasks[task_id]
        text, target = task.examples[index]
        ids = self.tokenizer(task.prefix + text)["input_ids"]
        features: Features = {"input_ids": ids} | ({"task_ids": task_id} if self.has_ids else {})
        if not labelled:
            return features
        if not self.generates:
            return features | {"labels": target}
        if not self.continues:
            return features | {"labels": self.tokenizer(text_target=target)["input_ids"]}
        answer = [*self.tokenizer(f" {target}", add_special_tokens=False)["input_ids"], self.tokenizer.eos_token_id]
        return features | {"input_ids": ids + answer, "labels": [IGNORED] * len(ids) + answer}

    def collate(self, rows: Sequence[Features]) -> dict[str, Tensor]:
        return padded(rows, self.pad, left=self.continues and "labels" not in rows[0])

    def batches(
        self, task_id: int, size: int, device: torch.device, labelled: bool
    ) -> Iterator[tuple[list[int], dict[str, Tensor]]]:
        """All of one task, with similar lengths together: the examples' indices, and the model's inputs."""
        check_count("batch_size", size)
        rows = [self.features(task_id, index, labelled) for index in range(len(self.tasks[task_id].examples))]
        order = sorted(range(len(rows)), key=lambda index: len(rows[index]["input_ids"]))
        for start in range(0, len(order), size):
            indices = order[start : start + size]
            yield indices, {name: t.to(device) for name, t in self.collate([rows[i] for i in indices]).items()}
