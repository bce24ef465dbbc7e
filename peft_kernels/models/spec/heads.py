"""What a model's head and loss read, found by running them, and which rewrites give their results."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel

from peft_kernels.models.patch.hf_compat import Arguments
from peft_kernels.models.spec import probe
from peft_kernels.models.spec.model_spec import ModelSpec, parameters_of
from peft_kernels.ops.linear_cross_entropy.call import IGNORED

_LENGTHS, _LABELLED = (7, 4), 2  # of the probe's rows, and the one position that has a label


class Head(NamedTuple):
    fallback: str | None = None  # why no call is unpadded
    pooled: str | None = None  # "first" or "last": the token of a row that it makes logits of
    token_wise: bool = False  # whether it makes logits of every token
    shifts: bool = False  # whether its loss reads the position before each label
    first_tokens: bool = False  # whether the last layer need compute no other token
    fused_loss: bool = False


def _inputs(spec: ModelSpec) -> tuple[Arguments, Tensor]:
    """A padded batch, and its real positions."""
    model, config = spec.model, spec.model.config
    real = torch.arange(max(_LENGTHS)) < torch.tensor(_LENGTHS)[:, None]
    if model.main_input_name == "pixel_values":
        sides = config.image_size if isinstance(config.image_size, (tuple, list)) else [config.image_size] * 2
        return {"pixel_values": probe.values(2, config.num_channels, *sides)}, real
    pad, end = (getattr(config, f"{name}_token_id", None) for name in ("pad", "eos"))
    words = torch.tensor([token for token in range(min(config.vocab_size, 16)) if token not in (pad, end)])
    ids = words[torch.arange(real.numel()).view_as(real) % len(words)]
    if len(spec.stacks) > 1 and model.get_output_embeddings() is None:  # their classifiers look for the text's end
        ids[[0, 1], [length - 1 for length in _LENGTHS]] = config.eos_token_id
    inputs: Arguments = {"input_ids": ids.masked_fill(~real, pad or 0), "attention_mask": real.long()}
    if model.main_input_name == "input_features":
        inputs = {"input_features": probe.values(2, config.num_mel_bins, 2 * config.max_source_positions)}
    if len(spec.stacks) > 1 and model.get_output_embeddings() is not None:
        inputs |= {"decoder_input_ids": ids, "decoder_attention_mask": real.long()}
    elif spec.stacks[0].is_causal and "position_ids" in parameters_of(type(model)):  # some change their arithmetic
        inputs["position_ids"] = torch.arange(-real.shape[1], 0)[None] + getattr(config, "max_position_embeddings", 64)
    return inputs | ({"use_cache": False} if spec.stacks[-1].is_causal else {}), real


def _logits(model: PreTrainedModel, inputs: Arguments, real: Tensor) -> dict[str, Tensor]:
    found = {name: t for name, t in model(**inputs, return_dict=True).items() if name.endswith("logits")}
    return {name: t[real] if t.dim() == 3 else t for name, t in found.items()}


def _read(model: PreTrainedModel, inputs: Arguments, result: Callable[[Arguments], Tensor]) -> Tensor:
    """[B, S]: the positions of the last stack's result on which a result of the model depends."""
    states, stack = list[Tensor](), ModelSpec(model).stacks[-1].module
    with stack.register_forward_hook(lambda module, args, output: states.append(output[0].requires_grad_())):
        found = result(model(**inputs, return_dict=True))
    return torch.autograd.grad(found.square().sum(), states[0])[0].any(-1)


def discover(stub: Callable[[Head | None], PreTrainedModel]) -> Head:
    """`stub(None)` makes a stub copy of the model, and `stub(head)` one that is rewritten as that head allows."""
    spec = ModelSpec(plain := stub(None))
    (inputs, real), name = _inputs(spec), type(plain).__name__
    if "start_positions" in parameters_of(type(plain)):
        return Head("a span's softmax runs over padded positions too")
    if "labels" not in parameters_of(type(plain)):
        return Head(f"{name} has no head that we know, so any position may be read")
    try:
        expected = _logits(plain, inputs, real)
    except RuntimeError:  # a multiple-choice head takes a row for each choice
        expected = _logits(plain, inputs := {key: tensor[None] for key, tensor in inputs.items()}, real)
    output, head = plain(**inputs, return_dict=True), Head()
    if pooled := next((key for key in expected if output[key].dim() < 3), None):
        read = _read(plain, inputs, lambda output: output[pooled])
        first = not read[:, 1:].any()
        last = read.equal(real.diff(append=torch.zeros_like(real[:, :1])))
        if not (first or last):
            return Head(f"{name} makes its logits of several tokens of a row")
        head = Head(pooled="first" if first else "last")

    def agrees(head: Head) -> bool:
        found = _logits(stub(head), inputs, real)
        return all(probe.agree(found[key], logits) for key, logits in expected.items())

    if any(output[key].dim() == 3 for key in expected):
        labelled = inputs | {"labels": torch.full(real.shape, IGNORED).index_fill(1, torch.tensor(_LABELLED), 0)}
        loss = plain(**labelled, return_dict=True).loss
        shifts = loss is not None and bool(_read(plain, labelled, lambda output: output["loss"])[0, _LABELLED - 1])
        head = head._replace(token_wise=True, shifts=shifts)
        if loss is not None and plain.get_output_embeddings() is not None:
            fused = stub(head._replace(fallback="", fused_loss=True))
            fused.training = True  # and not its parts, which would drop out
            head = head._replace(fused_loss=probe.agree(fused(**labelled, return_dict=True).loss, loss))
    elif head.pooled == "first" and len(spec.stacks) == 1 and agrees(head._replace(first_tokens=True)):
        return head._replace(first_tokens=True)
    return head if agrees(head) else head._replace(fallback="a probe without its padding gave other logits")
