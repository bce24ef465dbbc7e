"""The tasks whose answers come from a head: classes, sets of labels, numbers, and a tag for each word."""

import bisect
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor

from peft_kernels.ops.linear_cross_entropy.call import IGNORED
from peft_kernels.training.batching import TARGETS, Features
from peft_kernels.training.codecs.base import Answer, Codec
from peft_kernels.training.examples import Example


class Head(Codec):
    def inputs(self, examples: Sequence[Example]) -> list[Features]:
        texts = [self._joined(examples)]
        if self.tokenizer.sep_token is not None and any(one.pair is not None for one in examples):
            texts = [self._joined([one._replace(pair=None) for one in examples]), [one.pair or "" for one in examples]]
        rows, cut = self._tokenised(self.spec.max_length, *texts)
        self.cut += sum(cut)
        return rows

    def _ids(self) -> dict[str, int]:
        return {label: index for index, label in enumerate(self.labels, self.spec.places(self.task).start)}

    def _with_targets(self, examples: Sequence[Example], targets: Iterable[list[float]]) -> list[Features]:
        places = self.spec.places(self.task)
        before, after = [math.nan] * places.start, [math.nan] * (len(self.spec.labels) - places.stop)
        return [row | {TARGETS: before + own + after} for row, own in zip(self.inputs(examples), targets, strict=True)]

    def _logits(self, model: Any, rows: list[Features], size: int) -> list[Tensor]:
        places = self.spec.places(self.task)
        return self._run(model, rows, size, lambda inputs: model(**inputs).logits[..., places].float().cpu())


class Classes(Head):
    def labelled(self, examples: Sequence[Example]) -> list[Features]:
        ids = self._ids()
        return [row | {"labels": ids[one.label]} for row, one in zip(self.inputs(examples), examples, strict=True)]

    def answer(self, model: Any, examples: Sequence[Example], batch_size: int) -> list[Answer]:
        found = (logits.softmax(0).numpy() for logits in self._logits(model, self.inputs(examples), batch_size))
        return [Answer(self.labels[own.argmax()], own) for own in found]


class LabelSets(Head):
    """A text has each label whose probability is over a half."""

    def labelled(self, examples: Sequence[Example]) -> list[Features]:
        return self._with_targets(examples, ([float(label in one.label) for label in self.labels] for one in examples))

    def answer(self, model: Any, examples: Sequence[Example], batch_size: int) -> list[Answer]:
        found = (logits.sigmoid().numpy() for logits in self._logits(model, self.inputs(examples), batch_size))
        return [Answer(list(itertools.compress(self.labels, own > 0.5)), own) for own in found]


class Numbers(Head):
    """A head learns standardised values; see `scaling.py`."""

    def labelled(self, examples: Sequence[Example]) -> list[Features]:
        own = self.spec.tasks[self.task]
        return self._with_targets(examples, ([(one.label - own.offset) / own.scale] for one in examples))

    def answer(self, model: Any, examples: Sequence[Example], batch_size: int) -> list[Answer]:
        own, logits = self.spec.tasks[self.task], self._logits(model, self.inputs(examples), batch_size)
        return [Answer(float(f"{float(logit) * own.scale:.8g}") + own.offset) for logit in logits]


class Tags(Head):
    """A word's tag is at its first token. A long sentence becomes several rows, so nothing is cut."""

    def _windows(self, words: list[str]) -> list[tuple[Features, dict[int, int]]]:
        """Each with its words' columns."""
        prefix = self.spec.tasks[self.task].prefix
        text, starts = prefix + " ".join(words), list(itertools.accumulate((len(w) + 1 for w in words), initial=0))
        [row], [cut] = self._tokenised(self.spec.max_length, [text], return_offsets_mapping=True)
        if cut and (half := len(words) // 2):
            later = self._windows(words[half:])
            return [*self._windows(words[:half]), *((r, {half + w: c for w, c in own.items()}) for r, own in later)]
        self.cut += cut
        columns: dict[int, int] = {}
        for column, span in enumerate(row.pop("offset_mapping")):
            if span and span[1] > max(span[0], len(prefix)):
                columns.setdefault(bisect.bisect(starts, span[1] - 1 - len(prefix)) - 1, column)
        return [(row, columns)]

    def inputs(self, examples: Sequence[Example]) -> list[Features]:
        return [row for one in examples for row, _ in self._windows(one.text)]

    def labelled(self, examples: Sequence[Example]) -> list[Features]:
        ids, rows = self._ids(), []
        for one in examples:
            for row, columns in self._windows(one.text):
                tags = {column: ids[one.label[word]] for word, column in columns.items()}
                rows += [row | {"labels": [tags.get(i, IGNORED) for i in range(len(row["input_ids"]))]}] * bool(tags)
        return rows

    def answer(self, model: Any, examples: Sequence[Example], batch_size: int) -> list[Answer]:
        windows = [(index, *window) for index, one in enumerate(examples) for window in self._windows(one.text)]
        unseen = "O" if "O" in self.labels else self.labels[0]  # for a word that has no token
        tags = [[unseen] * len(one.text) for one in examples]
        logits = self._logits(model, [row for _, row, _ in windows], batch_size)
        for (index, _, columns), own in zip(windows, logits, strict=True):
            best = own.argmax(-1).tolist()
            for word, column in columns.items():
                tags[index][word] = self.labels[best[column]]
        return [Answer(own) for own in tags]
