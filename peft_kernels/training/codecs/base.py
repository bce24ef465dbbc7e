"""What all codecs share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from peft_kernels.training.batching import TARGETS, Features, batches
from peft_kernels.training.codecs import tokenising
from peft_kernels.training.examples import Example, Say
from peft_kernels.training.spec import Spec

_AT_ONCE = 1000  # examples whose tokens are held as lists


class Answer(NamedTuple):
    prediction: str | float | list[str]
    probabilities: np.ndarray | None = None  # of each of the task's labels, for a whole text


@dataclass
class Codec(ABC):
    """For one task. It counts what it cuts short."""

    spec: Spec
    task: int
    tokenizer: Any
    markup: bool = False  # whether the texts are a program's, in which a special token's name means that token
    cut: int = 0
    unfinished: int = 0
    unwritable: int = 0
    unanswered: int = 0
    shortened: int = 0

    @abstractmethod
    def inputs(self, examples: Sequence[Example]) -> list[Features]:
        """Without labels."""

    @abstractmethod
    def labelled(self, examples: Sequence[Example]) -> list[Features]: ...

    @abstractmethod
    def answer(self, model: Any, examples: Sequence[Example], batch_size: int) -> list[Answer]: ...

    def reference(self, example: Example) -> Any:
        """The right answer."""
        return example.label

    def encode(self, examples: Sequence[Example]) -> list[Features]:
        """For training."""
        chunks = (self.labelled(examples[start : start + _AT_ONCE]) for start in range(0, len(examples), _AT_ONCE))
        rows = (self.with_task(row) for chunk in chunks for row in chunk)
        return [{k: np.array(v, np.float32 if k == TARGETS else np.int32) for k, v in row.items()} for row in rows]

    def report(self, path: Any, say: Say) -> None:
        counts = {
            f"rows cut short to fit {self._room()}": self.cut,
            f"rows left out, since no answer begins within {self._room()}": self.unanswered,
            f"answers stopped at {self.spec.max_new_tokens} tokens (--max-new-tokens)": self.unfinished,
            "labels with characters that this model's tokenizer cannot write": self.unwritable,
            "answers of which the model's chat template leaves out a part, such as the reasoning": self.shortened,
        }
        for what in filter(counts.get, counts):
            say(f"{path}: {what}: {counts[what]:,}")
        self.cut = self.unfinished = self.unwritable = self.unanswered = self.shortened = 0

    def _room(self) -> str:
        return f"{self.spec.max_length} tokens (--max-length of train)"

    @property
    def labels(self) -> list[str]:
        return self.spec.tasks[self.task].labels

    def with_task(self, row: Features) -> Features:
        return row | {"task_ids": self.task} if self.spec.gated else row

    def _joined(self, examples: Sequence[Example]) -> list[str]:
        prefix = self.spec.tasks[self.task].prefix
        return [prefix + one.text + ("" if one.pair is None else f"\n{one.pair}") for one in examples]

    def _tokenised(self, room: int, *sides: Sequence[str], **options: Any) -> tuple[list[Features], list[bool]]:
        return tokenising.tokenised(self.tokenizer, room, *sides, markup=self.markup, **options)

    def _run(self, model: Any, rows: list[Features], size: int, run: Callable[..., Any], left: bool = False) -> Any:
        """`run(inputs)` gives a result for each row."""
        found = batches(list(map(self.with_task, rows)), size, self.tokenizer.pad_token_id, model.device, left)
        results = {index: result for indices, batch in found for index, result in zip(indices, run(batch), strict=True)}
        return [results[index] for index in range(len(rows))]
