"""Each kind of task's way from examples to a model's inputs, and from its outputs to answers."""

import bisect
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from peft_kernels.training.examples import Example, Say
from peft_kernels.training.spec import Spec
from peft_kernels.training.tasks import IGNORED, Features, padded

_AT_ONCE = 1000  # texts that are tokenised together


class Answer(NamedTuple):
    prediction: str | list[str]
    score: float | None = None  # a class's probability


@dataclass
class Codec(ABC):
    """For one task. It counts what it cuts short."""

    spec: Spec
    task: int
    tokenizer: Any
    cut: int = 0
    unfinished: int = 0
    unwritable: int = 0

    @abstractmethod
    def _labelled(self, examples: Sequence[Example]) -> list[Features]: ...

    @abstractmethod
    def answer(self, model: Any, examples: Sequence[Example], batch_size: int, beams: int) -> list[Answer]: ...

    def encode(self, examples: Sequence[Example]) -> list[Features]:
        """For training."""
        chunks = (self._labelled(examples[start : start + _AT_ONCE]) for start in range(0, len(examples), _AT_ONCE))
        rows = (self._with_task(row) for chunk in chunks for row in chunk)
        return [{name: np.array(value, np.int32) for name, value in row.items()} for row in rows]

    def report(self, path: Any, say: Say) -> None:
        if self.cut:
            say(f"{path}: rows cut short to fit {self._room()}: {self.cut:,}")
        if self.unfinished:
            say(f"{path}: answers stopped at {self.spec.max_new_tokens} tokens (--max-new-tokens): {self.unfinished:,}")
        if self.unwritable:
            say(f"{path}: labels with characters that this model's tokenizer cannot write: {self.unwritable:,}")
        self.cut = self.unfinished = self.unwritable = 0

    def _room(self) -> str:
        return f"{self.spec.max_length} tokens (--max-length of train)"

    @property
    def labels(self) -> list[str]:
        return self.spec.tasks[self.task].labels

    def _ids(self) -> dict[str, int]:
        return {label: index for index, label in enumerate(self.labels, self.spec.places(self.task).start)}

    def _with_task(self, row: Features) -> Features:
        return row | {"task_ids": self.task} if self.spec.gated else row

    def _joined(self, examples: Sequence[Example]) -> list[str]:
        prefix = self.spec.tasks[self.task].prefix
        return [prefix + one.text + ("" if one.pair is None else f"\n{one.pair}") for one in examples]

    def _tokenised(self, room: int, *texts: Any, **options: Any) -> tuple[list[Features], list[bool]]:
        """And whether each was cut. A special token's name in a text stays text."""
        options |= {"split_special_tokens": True, "return_attention_mask": False, "verbose": False}
        options |= {"return_special_tokens_mask": True}
        found = self.tokenizer(*texts, **options)
        cut = [len(ids) > room for ids in found["input_ids"]]
        if any(cut):
            found = self.tokenizer(*texts, truncation=True, max_length=room, **options)
        rows = [dict(zip(found, values, strict=True)) for values in zip(*found.values(), strict=True)]
        special, unknown = set(self.tokenizer.all_special_ids), self.tokenizer.unk_token_id
        for row in rows:  # T5's tokenizer has their names as pieces, and finds them all the same
            pairs = zip(row["input_ids"], row.pop("special_tokens_mask"), strict=True)
            if unknown is not None:
                row["input_ids"] = [unknown if token in special and not added else token for token, added in pairs]
        for row in (row for row in rows if not row["input_ids"]):  # a text of characters that the tokenizer drops
            row.update(dict.fromkeys(row, (0,)), input_ids=[self.tokenizer.pad_token_id])
        return rows, cut

    def _run(self, model: Any, rows: list[Features], size: int, run: Callable[..., Any], left: bool = False) -> Any:
        """`run(inputs)` gives a result for each row. Rows of similar length go together."""
        order, results = sorted(range(len(rows)), key=lambda index: len(rows[index]["input_ids"])), dict[int, Any]()
        for indices in (order[start : start + size] for start in range(0, len(order), size)):
            batch = padded([self._with_task(rows[index]) for index in indices], self.tokenizer.pad_token_id, left)
            results.update(zip(indices, run({k: t.to(model.device) for k, t in batch.items()}), strict=True))
        return [results[index] for index in range(len(rows))]

    def _logits(self, model: Any, rows: list[Features], size: int) -> list[Tensor]:
        places = self.spec.places(self.task)
        return self._run(model, rows, size, lambda inputs: model(**inputs).logits[..., places].float().cpu())


class Classes(Codec):
    def _inputs(self, examples: Sequence[Example]) -> list[Features]:
        texts = [self._joined(examples)]
        if self.tokenizer.sep_token is not None and any(one.pair is not None for one in examples):
            texts = [self._joined([one._replace(pair=None) for one in examples]), [one.pair or "" for one in examples]]
        rows, cut = self._tokenised(self.spec.max_length, *texts)
        self.cut += sum(cut)
        return rows

    def _labelled(self, examples: Sequence[Example]) -> list[Features]:
        ids = self._ids()
        return [row | {"labels": ids[one.label]} for row, one in zip(self._inputs(examples), examples, strict=True)]

    def answer(self, model: Any, examples: Sequence[Example], batch_size: int, beams: int) -> list[Answer]:
        best = (logits.softmax(0).max(0) for logits in self._logits(model, self._inputs(examples), batch_size))
        return [Answer(self.labels[index], round(float(chance), 4)) for chance, index in best]


class Tags(Codec):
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

    def _labelled(self, examples: Sequence[Example]) -> list[Features]:
        ids, rows = self._ids(), []
        for one in examples:
            for row, columns in self._windows(one.text):
                tags = {column: ids[one.label[word]] for word, column in columns.items()}
                rows += [row | {"labels": [tags.get(i, IGNORED) for i in range(len(row["input_ids"]))]}] * bool(tags)
        return rows

    def answer(self, model: Any, examples: Sequence[Example], batch_size: int, beams: int) -> list[Answer]:
        windows = [(index, *window) for index, one in enumerate(examples) for window in self._windows(one.text)]
        unseen = "O" if "O" in self.labels else self.labels[0]  # for a word that has no token
        tags = [[unseen] * len(one.text) for one in examples]
        logits = self._logits(model, [row for _, row, _ in windows], batch_size)
        for (index, _, columns), own in zip(windows, logits, strict=True):
            best = own.argmax(-1).tolist()
            for word, column in columns.items():
                tags[index][word] = self.labels[best[column]]
        return [Answer(own) for own in tags]


class Texts(Codec):
    """For an encoder-decoder."""

    continues = False

    def _prompts(self, examples: Sequence[Example]) -> tuple[list[Features], list[bool]]:
        return self._tokenised(self.spec.max_length, self._joined(examples), return_token_type_ids=False)

    def _targets(self, room: int, examples: Sequence[Example], **options: Any) -> tuple[list[Features], list[bool]]:
        targets, cut = self._tokenised(room, text_target=[one.label for one in examples], **options)
        self.unwritable += sum(self.tokenizer.unk_token_id in target["input_ids"] for target in targets)
        return targets, cut

    def _labelled(self, examples: Sequence[Example]) -> list[Features]:
        rows, cut = self._prompts(examples)
        targets, also = self._targets(self.spec.max_length, examples)
        self.cut += sum(map(max, cut, also))
        return [row | {"labels": target["input_ids"]} for row, target in zip(rows, targets, strict=True)]

    def answer(self, model: Any, examples: Sequence[Example], batch_size: int, beams: int) -> list[Answer]:
        from transformers import GenerationConfig

        end, own = self.tokenizer.eos_token_id, model.generation_config
        model.generation_config = GenerationConfig(  # without what the base's publisher chose for another task
            decoder_start_token_id=own.decoder_start_token_id, bos_token_id=own.bos_token_id, eos_token_id=end,
            pad_token_id=self.tokenizer.pad_token_id, max_new_tokens=self.spec.max_new_tokens, num_beams=beams,
        )  # fmt: skip

        def write(inputs: dict[str, Tensor]) -> list[str]:
            tokens = model.generate(**inputs)[:, inputs["input_ids"].shape[1] if self.continues else 1 :]
            self.unfinished += int((tokens != end).all(1).sum())
            return self.tokenizer.batch_decode(tokens, skip_special_tokens=True)

        rows, cut = self._prompts(examples)
        self.cut += sum(cut)
        return [Answer(text.strip()) for text in self._run(model, rows, batch_size, write, left=self.continues)]


class Continuations(Texts):
    """For a decoder. A label follows its text on a new line, and it alone has a loss; with none, the whole text has."""

    continues = True

    def _room(self) -> str:
        return f"{super()._room()}, or to leave the model room for the answer"

    def _fitted(self, examples: Sequence[Example], rooms: Sequence[int]) -> tuple[list[Features], list[bool]]:
        labelled = self.spec.tasks[self.task].columns["label"] is not None
        ending = self.tokenizer("\n", add_special_tokens=False)["input_ids"][-1:] * labelled
        rows, _ = self._tokenised(self.spec.max_length + 1, self._joined(examples))
        pairs = [(row["input_ids"], room - len(ending)) for row, room in zip(rows, rooms, strict=True)]
        return [{"input_ids": ids[:room] + ending} for ids, room in pairs], [len(ids) > room for ids, room in pairs]

    def _prompts(self, examples: Sequence[Example]) -> tuple[list[Features], list[bool]]:
        room = self.spec.max_length
        if self.spec.positions is not None:
            room = min(room, self.spec.positions - self.spec.max_new_tokens)
        return self._fitted(examples, [room] * len(examples))

    def _labelled(self, examples: Sequence[Example]) -> list[Features]:
        if (end := self.tokenizer.eos_token_id) is None:
            raise ValueError("the tokenizer has no end token, which a model that writes text needs")
        if examples[0].label is None:
            rows, cut = self._tokenised(self.spec.max_length - 1, self._joined(examples))
            self.cut += sum(cut)
            return [{name: [*row["input_ids"], end] for name in ("input_ids", "labels")} for row in rows]
        targets, also = self._targets(self.spec.max_new_tokens - 1, examples, add_special_tokens=False)
        prompts, cut = self._fitted(examples, [self.spec.max_length - 1 - len(one["input_ids"]) for one in targets])
        self.cut += sum(map(max, cut, also))
        pairs = ((one["input_ids"], [*other["input_ids"], end]) for one, other in zip(prompts, targets, strict=True))
        return [{"input_ids": ids + answer, "labels": [IGNORED] * len(ids) + answer} for ids, answer in pairs]


CODECS: dict[str, type[Codec]] = {"classification": Classes, "tagging": Tags, "seq2seq": Texts, "causal": Continuations}


def room_to_write(spec: Spec, tokenizer: Any, examples: Sequence[Example]) -> int:
    """For the longest label and a little more. A decoder leaves at least a quarter of its length to the text."""
    labels = {one.label for one in examples if one.label is not None}
    longest = sorted(labels, key=lambda text: (len(text), text))[-100:]
    needed = max(map(len, tokenizer(longest, verbose=False)["input_ids"])) * 5 // 4 + 4 if longest else 64
    return min(needed, spec.max_length * 3 // 4 if spec.kind == "causal" else spec.max_length)
