"""The tasks whose answers are text."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from peft_kernels.ops.linear_cross_entropy.call import IGNORED
from peft_kernels.training.batching import Features
from peft_kernels.training.codecs.base import Answer, Codec
from peft_kernels.training.codecs.tokenising import beginning
from peft_kernels.training.examples import Example


class Texts(Codec):
    """For an encoder-decoder. It writes as the model's `generation_config` says."""

    continues = False

    @property
    def ends(self) -> list[int]:
        """The tokens at which an answer stops."""
        return [self.tokenizer.eos_token_id]

    def _prompts(self, examples: Sequence[Example]) -> tuple[list[Features], list[bool]]:
        return self._tokenised(self.spec.max_length, self._joined(examples), return_token_type_ids=False)

    def _targets(self, room: int, examples: Sequence[Example], **options: Any) -> tuple[list[Features], list[bool]]:
        targets, cut = self._tokenised(room, [one.label for one in examples], targets=True, **options)
        self.unwritable += sum(self.tokenizer.unk_token_id in target["input_ids"] for target in targets)
        return targets, cut

    def inputs(self, examples: Sequence[Example]) -> list[Features]:
        rows, cut = self._prompts(examples)
        self.cut += sum(cut)
        return rows

    def labelled(self, examples: Sequence[Example]) -> list[Features]:
        rows, cut = self._prompts(examples)
        targets, also = self._targets(self.spec.max_length, examples)
        self.cut += sum(map(max, cut, also))
        return [row | {"labels": target["input_ids"]} for row, target in zip(rows, targets, strict=True)]

    def answer(self, model: Any, examples: Sequence[Example], batch_size: int) -> list[Answer]:
        ends = torch.tensor(self.ends, device=model.device)

        def write(inputs: dict[str, Tensor]) -> list[str]:
            tokens = model.generate(**inputs)[:, inputs["input_ids"].shape[1] if self.continues else 1 :]
            stops = torch.isin(tokens, ends)
            self.unfinished += int((~stops).all(1).sum())
            later = stops.cumsum(1) > 0 if self.continues else stops  # an end of turn need be no special token
            return self.tokenizer.batch_decode(
                [t[~own] for t, own in zip(tokens, later, strict=True)], skip_special_tokens=True
            )

        texts = self._run(model, self.inputs(examples), batch_size, write, left=self.continues)
        return [Answer(text.strip()) for text in texts]


class Continuations(Texts):
    """For a decoder. A label follows its text on a new line, and it alone has a loss; with none, the whole text has."""

    continues = True

    def _room(self) -> str:
        return f"{super()._room()}, or to leave the model room for the answer"

    @property
    def _prompt_room(self) -> int:
        positions, room = self.spec.positions, self.spec.max_length
        return room if positions is None else min(room, positions - self.spec.max_new_tokens)

    def _fitted(self, examples: Sequence[Example], rooms: Sequence[int]) -> tuple[list[Features], list[bool]]:
        has_line = self.spec.tasks[self.task].columns.get("label") is not None
        ending = self.tokenizer("\n", add_special_tokens=False)["input_ids"][-1:] * has_line
        rows, _ = self._tokenised(self.spec.max_length + 1, self._joined(examples))
        pairs = [(row["input_ids"], room - len(ending)) for row, room in zip(rows, rooms, strict=True)]
        return [{"input_ids": ids[:room] + ending} for ids, room in pairs], [len(ids) > room for ids, room in pairs]

    def _prompts(self, examples: Sequence[Example]) -> tuple[list[Features], list[bool]]:
        return self._fitted(examples, [self._prompt_room] * len(examples))

    def labelled(self, examples: Sequence[Example]) -> list[Features]:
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


def generation_config(codec: Any, model: Any, **options: Any) -> Any:
    """Without what the base's publisher chose for another task."""
    from transformers import GenerationConfig

    own, ends = model.generation_config, codec.ends
    return GenerationConfig(
        decoder_start_token_id=own.decoder_start_token_id, bos_token_id=own.bos_token_id,
        eos_token_id=ends if len(ends) > 1 else ends[0], pad_token_id=codec.tokenizer.pad_token_id,
        max_new_tokens=codec.spec.max_new_tokens, **options,
    )  # fmt: skip


def room_to_write(codec: Codec, examples: Sequence[Example]) -> int:
    """For the longest label and a little more. A decoder leaves at least a quarter of its length to the text."""
    spec, tokenizer = codec.spec, codec.tokenizer
    labels = {codec.reference(one) for one in examples if one.label is not None}
    longest = sorted(labels, key=lambda text: (len(text), text))[-100:]
    lengths = (len(tokenizer(beginning(tokenizer, text, spec.max_length), verbose=False).input_ids) for text in longest)
    needed = max(lengths) * 5 // 4 + 4 if longest else 64
    return min(needed, spec.max_length if spec.kind == "seq2seq" else spec.max_length * 3 // 4)
