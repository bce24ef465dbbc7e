"""Batches of a user's file, as `train` would draw them."""

from collections.abc import Sequence
from typing import NamedTuple

from peft_kernels.check.subjects import Batch, Head
from peft_kernels.methods import Prompt
from peft_kernels.training.batching import Features, padded
from peft_kernels.training.codecs import CODECS, room_to_write
from peft_kernels.training.data import Data
from peft_kernels.training.examples import Say
from peft_kernels.training.preparing import build_stream
from peft_kernels.training.recipes import recipe_of
from peft_kernels.training.settings import Settings, Source
from peft_kernels.training.spec import load_tokenizer

__all__ = ["Sample", "Settings", "Source", "draw"]
_TASKS = {
    "classification": "SEQ_CLS",
    "tagging": "TOKEN_CLS",
    "seq2seq": "SEQ_2_SEQ_LM",
    "causal": "CAUSAL_LM",
    "chat": "CAUSAL_LM",
}


class Sample(NamedTuple):
    head: Head
    batches: list[Batch]
    grouped: list[Batch]  # the same rows, sorted by length


def draw(settings: Settings, prefix: int, say: Say) -> Sample:
    """The rows leave room for peft's `prefix`, which takes positions as a prompt does."""
    recipe, data = recipe_of(settings.method or "lora", 1), Data(settings, say)
    if data.kind not in _TASKS:
        raise ValueError(f"the task is {data.kind}, which is not timed; pass --task classification")
    data.complete(recipe._replace(methods=[*recipe.methods, Prompt(prefix)]) if prefix else recipe, say)
    spec, tokenizer, size = data.spec, load_tokenizer(settings.model), settings.batch_size
    if spec.writes:
        spec.max_new_tokens = room_to_write(CODECS[spec.kind](spec, 0, tokenizer), data.train[0])
    stream = build_stream(settings, data, tokenizer, say)

    def batches(rows: Sequence[Features]) -> list[Batch]:
        return [padded(rows[start : start + size], stream.pad) for start in range(0, len(rows), size)]

    rows = [stream.rows[index] for index in stream.order.flat]
    head = Head(_TASKS[spec.kind], len(spec.labels) or None, stream.pad)
    return Sample(head, batches(rows), batches(sorted(rows, key=lambda row: len(row["input_ids"]))))
