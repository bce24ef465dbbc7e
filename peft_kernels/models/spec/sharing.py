"""Whether a model's rows can share their first tokens, or their source: a probe beside its own code."""

from typing import NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel

from peft_kernels.models.patch.hf_compat import Arguments
from peft_kernels.models.spec import heads, levels
from peft_kernels.models.spec.heads import Head
from peft_kernels.models.spec.model_spec import ModelSpec, parameters_of

SAVED = "sharing saved"  # in what `explain` says of a call
_ROWS, _OWN = [0, 1, 0], 2  # of the head's probe; and the tokens at the end of the third that are its own


class Sharing(NamedTuple):
    fallback: str | None = None  # why they cannot
    across_columns: bool = True  # whether equal position_ids are enough, wherever the padding puts the tokens


def _alike(plain: PreTrainedModel, head: Head) -> tuple[Arguments, Tensor]:
    inputs, real = heads.padded_batch(spec := ModelSpec(plain))
    inputs = {name: t[_ROWS] if isinstance(t, Tensor) and len(t) > 1 else t for name, t in inputs.items()}
    if len(spec.stacks) == 1:
        inputs["input_ids"][-1, -_OWN:] = inputs["input_ids"][1, :_OWN]
    if len(spec.stacks) == 1 and "token_type_ids" in parameters_of(type(plain)):  # they may part a prefix from the rest
        inputs["token_type_ids"] = torch.zeros_like(inputs["input_ids"])
    return inputs | ({levels.ROUTER: True} if head.router and levels.has_router(plain) else {}), real[_ROWS]


def _moved(inputs: Arguments, real: Tensor) -> tuple[Arguments, Tensor]:
    """The third row is shorter, and has its padding on the left."""
    moved = {name: t.expand(len(real), -1).clone() if isinstance(t, Tensor) else t for name, t in inputs.items()}
    for tensor in (t for t in moved.values() if isinstance(t, Tensor)):
        tensor[-1] = tensor[-1].roll(1)
    moved["attention_mask"][-1, 0] = 0
    return moved, moved["attention_mask"].bool()


def discover(plain: PreTrainedModel, ours: PreTrainedModel, head: Head) -> Sharing:
    """Both are stub copies. Equal results for any weights mean equal gradients, so those are not compared."""

    def agrees(inputs: Arguments, real: Tensor, least: int) -> bool:
        found, expected = (levels.results(model, inputs, real) for model in (ours, plain))
        saved = (int(line.partition(SAVED)[2].split()[0]) for line in ours.last_call if SAVED in line)
        return sum(saved) >= least and levels.same(found, expected)

    inputs, real = _alike(plain, head)
    if not agrees(inputs, real, 1):
        return Sharing("in a probe, rows that shared their first tokens gave other results")
    shared = real.shape[1] - _OWN
    return Sharing(None, "position_ids" in inputs and head.any_side and agrees(*_moved(inputs, real), shared))
