"""Deciding, for one call of a model, which positions its layers leave out."""

import torch
from torch import Tensor
from transformers import PreTrainedModel

from peft_kernels.backends.trust import is_capturing
from peft_kernels.models.batch import positions, sequences
from peft_kernels.models.batch.packing import Packing, Unpadding
from peft_kernels.models.batch.positions import Host
from peft_kernels.models.batch.survey import STACKS, layers_of
from peft_kernels.models.layers.attention import ANY_OTHER, NAMES
from peft_kernels.models.patch import hf_compat, torch_compat
from peft_kernels.models.patch.context import current
from peft_kernels.models.patch.hf_compat import Arguments
from peft_kernels.models.patch.state import LAYER
from peft_kernels.models.spec.heads import Head


def config_fallback(model: PreTrainedModel) -> str | None:
    if (name := hf_compat.attention_name(model.config)) not in NAMES:
        return f"the attention is {name!r}"
    return "chunk_size_feed_forward is set" if getattr(model.config, "chunk_size_feed_forward", 0) else None


def call_fallback(model: PreTrainedModel, arguments: Arguments) -> str | None:
    cache, kept = sequences.cache_in(arguments), arguments.get("logits_to_keep", 0)
    if isinstance(kept, Tensor) or kept or arguments.get("encoder_outputs") is not None:
        return "the call is a step of generation, or asks for some logits only"
    if cache is not None and not hasattr(getattr(cache, "self_attention_cache", cache), "shared_prefix"):
        return "the call brings a cache"
    if not isinstance(current().adapter, str):
        return "its rows have different adapters"
    if arguments.get("encoder_hidden_states") is not None:
        return "the call brings an encoder's states"
    if current().weights or current().observer is not None:
        return "the call asks for the attention's weights"
    device = next((value.device for value in arguments.values() if isinstance(value, Tensor)), torch.device("cpu"))
    if device.type == "meta" or torch_compat.is_transformed():
        return "the call is being traced, and its shapes stay as they are"
    return "a graph is being captured, which fixes shapes" if is_capturing(device) else config_fallback(model)


def _with_prompt(kept: Tensor, count: int) -> Tensor:
    """An encoder's prompt stands before each row's first real token."""
    column, first = torch.arange(kept.shape[1] + count, device="cpu"), kept.byte().argmax(1, keepdim=True)
    return kept.gather(1, column - (column - first).clamp(0, count))


def unpad(model: PreTrainedModel, head: Head, arguments: Arguments, host: Host, report: list[str]) -> Unpadding:
    """`report` gets a line for each stack."""
    stacks, config = STACKS[model], model.config
    layers = [[torch_compat.unwrapped(layer) for layer in layers_of(model, stack)] for stack in stacks]
    attentions = (layer.get_submodule(LAYER[layer].attention.path) for layer in layers[-1])
    causal = arguments.get("is_causal", getattr(config, "is_causal", None)) is not False
    causal = causal and all(getattr(attention, "is_causal", False) for attention in attentions)
    needs = positions.needed(model, head, stacks, causal, arguments, host)
    packings = [None if need.kept is None or need.kept.all() else Packing(need.kept) for need in needs]
    for stack, need, packing in zip(stacks, needs, packings, strict=True):
        done = None if packing is None else f"{packing.count:,} of {packing.kept.numel():,} positions ran packed"
        done = done or f"nothing was packed, since {need.reason or 'no position is padding'}"
        report.append(f"{stack.entry.path}: {done}")
    last = tuple(own[-1] for own in layers)
    hidden_states = bool(arguments.get("output_hidden_states") or config.output_hidden_states)
    flattens = hf_compat.attention_name(config) == ANY_OTHER and sequences.flattened_offsets(arguments) is not None
    prunes = head.first_tokens and not (hidden_states or stacks[0].inserted or flattens or last[0] in layers[0][:-1])
    if prunes := prunes and current().verified and (needs[0].kept is not None or "attention_mask" not in host):
        report.append("the last layer ran on each row's first token")
    first, inserted = packings[0], stacks[0].inserted
    inside = Packing(_with_prompt(first.kept, inserted)) if first and inserted else first
    return Unpadding((inside, *packings[1:]), first, last, prunes, hidden_states)
