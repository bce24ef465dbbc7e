"""What a model's head and loss read, found by running them, and which rewrites give their results."""

import contextlib
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel

from peft_kernels.models.patch.hf_compat import Arguments
from peft_kernels.models.spec import levels, probe
from peft_kernels.models.spec.discovery.examples import token_ids
from peft_kernels.models.spec.discovery.trace import tensors_in
from peft_kernels.models.spec.model_spec import ModelSpec, parameters_of
from peft_kernels.ops.linear_cross_entropy.call import IGNORED

_LENGTHS, _LABELLED = (7, 4), 2  # of the probe's rows, and the one position that has a label


class Head(NamedTuple):
    fallback: str | None = None  # why no call is unpadded
    pooled: str | None = None  # "first", "last" or "real": the tokens of a row that it makes logits of
    token_wise: bool = False  # whether it makes logits of every token
    shifts: bool = False  # whether its loss reads the position before each label
    first_tokens: bool = False  # whether the last layer need compute no other token
    fused_loss: bool = False
    # The rest can be false in a discovered family alone.
    whole_layers: bool = True  # whether they run on packed rows, and not only their token-wise modules
    any_side: bool = True  # whether padding may lie before a token too
    router: bool = True  # whether a router's loss stays what it was


Stub = Callable[[Head | None], PreTrainedModel]


def padded_batch(spec: ModelSpec) -> tuple[Arguments, Tensor]:
    """A padded batch, and its real positions."""
    model, config = spec.model, spec.model.config
    real = torch.arange(max(_LENGTHS)) < torch.tensor(_LENGTHS)[:, None]
    if model.main_input_name == "pixel_values":
        sides = config.image_size if isinstance(config.image_size, (tuple, list)) else [config.image_size] * 2
        return {"pixel_values": probe.values(2, config.num_channels, *sides)}, real
    ids, names = token_ids(config, real), parameters_of(type(model))
    decodes = len(spec.stacks) > 1 and (model.get_output_embeddings() is not None or "labels" not in names)
    if len(spec.stacks) > 1 and not decodes:  # their classifiers look for the text's end
        ids[[0, 1], [length - 1 for length in _LENGTHS]] = config.eos_token_id
    inputs: Arguments = {"input_ids": ids, "attention_mask": real.long()}
    if model.main_input_name == "input_features":
        inputs = {"input_features": probe.values(2, config.num_mel_bins, 2 * config.max_source_positions)}
    if decodes:
        inputs |= {"decoder_input_ids": ids, "decoder_attention_mask": real.long()}
    elif spec.stacks[0].is_causal and "position_ids" in names:  # some change their arithmetic far out
        end = getattr(config.get_text_config(), "max_position_embeddings", None) or 64
        inputs["position_ids"] = torch.arange(end - real.shape[1], end)[None]
    return inputs | ({"use_cache": False} if spec.stacks[-1].is_causal else {}), real


def _logits(model: PreTrainedModel, inputs: Arguments, real: Tensor) -> dict[str, Tensor]:
    found = {name: t for name, t in model(**inputs, return_dict=True).items() if name.endswith("logits")}
    return {name: t[real] if t.dim() == 3 else t for name, t in found.items() if isinstance(t, Tensor)}


def _read(model: PreTrainedModel, inputs: Arguments, result: Callable[[Arguments], Tensor]) -> Tensor:
    """[B, S]: the positions of the last layer's result on which a result of the model depends."""
    states, layer = list[Tensor](), ModelSpec(model).stacks[-1].layers[-1]
    with layer.register_forward_hook(lambda *call: states.append(next(tensors_in(call[2])).requires_grad_())):
        found = result(model(**inputs, return_dict=True))
    return torch.autograd.grad(found.square().sum(), states[-1])[0].flatten(2).any(-1)


def _fuses_loss(stub: Stub, plain: PreTrainedModel, head: Head, labelled: Arguments) -> bool:
    """As in training, where some models add to their loss, and with a router's loss where there is one."""
    fused, calls = stub(head._replace(fallback="", fused_loss=True)), [labelled]
    calls += [labelled | {levels.ROUTER: True}] if levels.has_router(plain) else []
    fused.training = plain.training = True  # and not their parts, which would drop out
    try:
        ours, theirs = (
            torch.stack([model(**call, return_dict=True).loss for call in calls]) for model in (fused, plain)
        )
        added = len(calls) == 1 or probe.agree(ours.diff(), theirs.diff(), 0.1)  # it is too small to show in the sum
        return probe.agree(ours, theirs) and added
    except Exception:  # code that reads the logits on its way to the loss
        return False
    finally:
        plain.training = False


def _of_head(stub: Stub, plain: PreTrainedModel, inputs: Arguments, real: Tensor) -> Head:
    """What it reads, and whether its loss can be fused."""
    output, head = plain(**inputs, return_dict=True), Head()
    logits = {name: t for name, t in output.items() if name.endswith("logits") and isinstance(t, Tensor)}
    if pooled := next((name for name, t in logits.items() if t.dim() < 3), None):
        read = _read(plain, inputs, lambda output: output[pooled])
        first = not read[:, 1:].any()
        last = read.equal(real.diff(append=torch.zeros_like(real[:, :1])))
        if not (first or last or (ModelSpec(plain).is_discovered and not read[~real].any())):
            return Head(f"{type(plain).__name__} makes its logits of several tokens of a row")
        head = Head(pooled="first" if first else "last" if last else "real")
    if any(t.dim() == 3 for t in logits.values()):
        labelled = inputs | {"labels": torch.full(real.shape, IGNORED).index_fill(1, torch.tensor(_LABELLED), 0)}
        loss = plain(**labelled, return_dict=True).loss
        shifts = loss is not None and bool(_read(plain, labelled, lambda output: output["loss"])[0, _LABELLED - 1])
        head = head._replace(token_wise=True, shifts=shifts)
        if loss is not None and plain.get_output_embeddings() is not None:
            head = head._replace(fused_loss=_fuses_loss(stub, plain, head, labelled))
    return head


def _unknown(plain: PreTrainedModel) -> str | None:
    if "start_positions" in parameters_of(type(plain)):
        return "a span's softmax runs over padded positions too"
    if "labels" not in parameters_of(type(plain)):
        return f"{type(plain).__name__} has no head that we know, so any position may be read"
    return None


def discover(stub: Stub, always: bool = False) -> Head:
    """`stub(None)` makes a stub copy of the model, and `stub(head)` one that is rewritten as that head allows.

    With `always`, the caller has promised that a head which we do not know reads no padded position.
    """
    spec = ModelSpec(plain := stub(None))
    fallback = getattr(spec.family, "padding_fallback", None)
    if (unknown := _unknown(plain)) and not always:
        return Head(unknown)
    if fallback and "input_ids" not in parameters_of(type(plain)):
        return Head(fallback)
    inputs, real = padded_batch(spec)
    try:
        expected = _logits(plain, inputs, real)
    except RuntimeError:  # a multiple-choice head takes a row for each choice
        expected = _logits(plain, inputs := {key: tensor[None] for key, tensor in inputs.items()}, real)
    head = Head() if unknown else _of_head(stub, plain, inputs, real)
    if fallback := head.fallback or fallback:
        return head._replace(fallback=fallback)

    def agrees(head: Head) -> bool:
        if unknown:
            found, wanted = (levels.results(model, inputs, real) for model in (stub(head), plain))
            return probe.agree(found["states"], wanted["states"])
        found = _logits(stub(head), inputs, real)
        return all(probe.agree(found[key], logits) for key, logits in expected.items())

    if spec.is_discovered:
        head = levels.highest(stub, plain, head, inputs)
    if head.pooled == "first" and len(spec.stacks) == 1 and not (head.token_wise or head.fallback):
        with contextlib.suppress(Exception):  # as from a layer that makes its keys in another way
            if head.whole_layers and agrees(head._replace(first_tokens=True)):
                return head._replace(first_tokens=True)
    if spec.is_discovered or agrees(head):
        return head
    return head._replace(fallback="a probe without its padding gave other logits")
