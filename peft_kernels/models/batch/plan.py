"""Deciding, for one call of a model, which positions its layers leave out."""

import torch
from torch import Tensor
from transformers import PreTrainedModel

from peft_kernels.backends.trust import is_capturing
from peft_kernels.models.adapters.registry import BASE
from peft_kernels.models.batch import packing, positions, sequences
from peft_kernels.models.batch.packing import Packing, Unpadding
from peft_kernels.models.batch.positions import Host
from peft_kernels.models.batch.survey import STACKS, layers_of, stack_of
from peft_kernels.models.layers.attention import ANY_OTHER, NAMES
from peft_kernels.models.patch import hf_compat, torch_compat
from peft_kernels.models.patch.context import current
from peft_kernels.models.patch.hf_compat import Arguments
from peft_kernels.models.patch.state import LAYER, STATE
from peft_kernels.models.spec import levels
from peft_kernels.models.spec.discovery.token_wise import SCALARS
from peft_kernels.models.spec.heads import Head

LEAST_PADDING = 1 / 16  # of a batch's positions, less the filler, for a GPU to pack it
_PROBED = {  # the arguments of a call that is like a probe's
    *("input_ids", "inputs_embeds", "attention_mask", "token_type_ids", "position_ids", "cache_position", "task_ids"),
    *("labels", "shift_labels", "num_items_in_batch"),
}


def _unprobed(arguments: Arguments) -> list[str]:
    found = (name for name, value in arguments.items() if not isinstance(value, SCALARS))
    return [name for name in found if name.removeprefix("decoder_") not in _PROBED]


def _reads_more_than_text(model: PreTrainedModel) -> bool:
    return not {"vision_config", "audio_config"}.isdisjoint(model.config.sub_configs)


def head_fallback(model: PreTrainedModel, head: Head, arguments: Arguments) -> str | None:
    if head.fallback is None and not head.router:
        wanted = arguments.get(levels.ROUTER)
        if getattr(model.config.get_text_config(), levels.ROUTER) if wanted is None else wanted:
            return "in a probe, its router's loss read padded positions"
    return head.fallback


def config_fallback(model: PreTrainedModel) -> str | None:
    if (name := hf_compat.attention_name(model.config)) not in NAMES and STATE[model].home is None:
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
    if STATE[model].home is not None and (others := _unprobed(arguments)) and not _reads_more_than_text(model):
        return f"the call brings {others[0]}, which no probe has tried"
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


def _pays(own: Packing, causal: bool) -> bool:
    """Whether packing is worth it on a GPU.

    It moves the states about ten times in a pass, where each layer moves them a hundred times, and it trades cuDNN's
    attention for flash attention: by those counts, a twentieth of a step. But a causal stack with padding before a
    token would give SDPA a whole mask, with which that skips no tile and repeats the KV heads.
    """
    return own.rows <= (1 - LEAST_PADDING) * own.kept.numel() or (causal and not own.pads_right)


def _described(own: Packing | None, in_place: bool, by_module: bool, reason: str | None) -> str:
    if own is None:
        return f"nothing was packed, since {reason or 'no position is padding'}"
    if in_place:
        padding = f"{len(own.skipped):,} of {own.kept.numel():,} positions"
        return f"nothing was packed, since only {padding} are padding; the outputs still hold zeros there"
    filler = f", with {own.rows - own.count:,} of filler" if own.rows > own.count else ""
    return f"{own.count:,} of {own.kept.numel():,} positions ran packed{filler}" + ", module by module" * by_module


def _by_module(model: PreTrainedModel, head: Head, arguments: Arguments) -> bool:
    """Between a multimodal model's layers, code that a probe of text has not run may expect the padding."""
    if STATE[model].home is None:
        return False
    if not head.whole_layers or _unprobed(arguments) or not current().verified:
        return True
    attentions = (stack_of(model, stack).get_submodule(str(stack.attention)) for stack in STACKS[model])
    return any(hf_compat.attention_name(attention.config) not in NAMES for attention in attentions)


def unpad(model: PreTrainedModel, head: Head, arguments: Arguments, host: Host, report: list[str]) -> Unpadding:
    """`report` gets a line for each stack."""
    stacks, config = STACKS[model], model.config
    layers = [[torch_compat.unwrapped(layer) for layer in layers_of(model, stack)] for stack in stacks]
    sublayers = ((layer, LAYER[layer].attention) for layer in layers[-1])
    attentions = (layer.get_submodule(own.path) for layer, own in sublayers if own is not None)
    causal = arguments.get("is_causal", getattr(config, "is_causal", None)) is not False
    usual = STATE[model].home is not None and stacks[-1].causal  # of an attention without the attribute
    by_mask = usual and STATE[model].attention == "eager"
    causal = causal and (by_mask or all(getattr(attention, "is_causal", usual) for attention in attentions))
    by_module = _by_module(model, head, arguments)
    needs = positions.needed(model, head, stacks, causal, arguments, host)
    device = next((value.device for value in arguments.values() if isinstance(value, Tensor)), torch.device("cpu"))
    on_gpu = device.type in packing.GPUS
    fills = on_gpu and not by_module
    packings = [None if need.kept is None or need.kept.all() else Packing(need.kept, fills) for need in needs]
    last = tuple(own[-1] for own in layers)
    hidden_states = bool(arguments.get("output_hidden_states") or config.output_hidden_states)
    flattens = hf_compat.attention_name(config) == ANY_OTHER and sequences.flattened_offsets(arguments) is not None
    prunes = head.first_tokens and not (hidden_states or stacks[0].inserted or flattens or last[0] in layers[0][:-1])
    prunes = prunes and current().verified and not by_module
    prunes = prunes and (needs[0].kept is not None or "attention_mask" not in host)
    may_stay = on_gpu and not (prunes or hidden_states)
    in_place = tuple(i for i, own in enumerate(packings) if may_stay and own and not _pays(own, stacks[i].causal))
    for index, (stack, need, own) in enumerate(zip(stacks, needs, packings, strict=True)):
        report.append(f"{stack.entry.path}: {_described(own, index in in_place, by_module, need.reason)}")
    if prunes:
        report.append("the last layer ran on each row's first token")
    first, inserted = packings[0], 0 if current().adapter == BASE else stacks[0].inserted
    inside = Packing(_with_prompt(first.kept, inserted), fills) if first and inserted else first
    firsts = Packing.of_columns(*first.shape, 1) if prunes and first else None
    for own in filter(None, (inside, *packings, firsts)):  # so that no layer copies from the host
        own.on(device)
    return Unpadding((inside, *packings[1:]), first, last, prunes, hidden_states, firsts, in_place, by_module)
