"""Tasks, and turning their examples into a model's inputs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from peft_kernels.models.adapters.registry import adapted_models
from peft_kernels.ops.arguments import check_count
from peft_kernels.training import examples
from peft_kernels.training.batching import Features, batches, padded
from peft_kernels.training.codecs import CODECS, Codec
from peft_kernels.training.spec import Spec, TaskSpec

Example = tuple[str, str | int]
_ANY_LENGTH = 2**31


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
        self.codecs = self._codecs(model)

    def _codecs(self, model: Any) -> list[Codec]:
        """Nothing is cut, and a target follows its text after a space."""
        kind = "causal" if self.continues else "seq2seq" if self.generates else "classification"
        tasks = [TaskSpec(task.name, task.prefix, {}, []) for task in self.tasks]
        spec = Spec(model.config.name_or_path, kind, tasks, _ANY_LENGTH, None, self.has_ids, _ANY_LENGTH)
        return [CODECS[kind](spec, index, self.tokenizer, markup=True) for index in range(len(tasks))]

    def features(self, task_id: int, index: int, labelled: bool = True) -> Features:
        codec, (text, target) = self.codecs[task_id], self.tasks[task_id].examples[index]
        example = examples.Example(text, None, f" {target}" if self.continues else target)
        if labelled and self.generates:
            return codec.with_task(codec.labelled([example])[0])
        return codec.with_task({"input_ids": codec.inputs([example])[0]["input_ids"]}) | (
            {"labels": target} if labelled else {}
        )

    def collate(self, rows: Sequence[Features]) -> dict[str, Tensor]:
        return padded(rows, self.pad, left=self.continues and "labels" not in rows[0])

    def batches(
        self, task_id: int, size: int, device: torch.device, labelled: bool
    ) -> Iterator[tuple[list[int], dict[str, Tensor]]]:
        """All of one task."""
        check_count("batch_size", size)
        rows = [self.features(task_id, index, labelled) for index in range(len(self.tasks[task_id].examples))]
        return batches(rows, size, self.pad, device, left=self.continues and not labelled)
