"""The columns that `predict` adds to a row."""

import contextlib
import json
from dataclasses import dataclass
from typing import Any

from peft_kernels.training.codecs import Answer
from peft_kernels.training.spec import TaskSpec


@dataclass(frozen=True)
class Columns:
    kind: str
    task: TaskSpec
    flat: bool  # as in CSV, where a cell holds no list
    typed: bool  # whether labels that were numbers or booleans are given so
    top_k: int = 0
    probabilities: bool = False

    @property
    def names(self) -> list[str]:
        names, ranks = ["prediction", *["score"] * (self.kind == "classification")], range(1, self.top_k + 1)
        if not self.flat:
            return names + ["top"] * bool(self.top_k) + ["probabilities"] * self.probabilities
        names += [f"{part}_{rank}" for rank in ranks for part in ("label", "score")]
        return names + [f"probability_{label}" for label in self.task.labels] * self.probabilities

    def _value(self, label: Any) -> Any:
        if isinstance(label, list):
            return list(map(self._value, label))
        with contextlib.suppress(ValueError):
            if self.typed and isinstance(value := json.loads(label, parse_constant=str), int | float):
                return value
        return label

    def values(self, answer: Answer) -> list[Any]:
        """In the order of `names`."""
        found: list[Any] = [self._value(answer.prediction)]
        if self.flat and self.task.separator and isinstance(answer.prediction, list):
            found = [self.task.separator.join(answer.prediction)]
        if answer.probabilities is None:
            return found
        chances, labels = [round(float(chance), 4) for chance in answer.probabilities], self.task.labels
        found += [max(chances)] * (self.kind == "classification")
        best = [
            (self._value(labels[i]), chances[i]) for i in (-answer.probabilities).argsort(kind="stable")[: self.top_k]
        ]
        if self.flat:
            return [*found, *(part for pair in best for part in pair), *chances * self.probabilities]
        found += [[{"label": label, "score": score} for label, score in best]] * bool(best)
        return found + [dict(zip(labels, chances, strict=True))] * self.probabilities
