"""Deciding, for one call of a model, which positions its layers leave out."""

import inspect
from typing import NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from peft_kernels.backends.trust import is_capturing
from peft_kernels.models.adapters.registry import choice_in
from peft_kernels.models.batch import positions, sequences
from peft_kernels.models.batch.packing import Packing, Unpadding
from peft_kernels.models.batch.positions import Host
from peft_kernels.models.layers.attention import ANY_OTHER, NAMES
from peft_kernels.models.patch import dispatch, hf_compat, torch_compat
from peft_kernels.models.patch.context import current
from peft_kernels.models.patch.hf_compat import Arguments
from peft_kernels.models.patch.patch_set import Slot
from peft_kernels.models.patch.state import LAYER, STATE, StackPlan
from peft_kernels.models.spec import user_code
from peft_kernels.models.spec.families import FAMILIES
from peft_kernels.models.spec.heads import Head

STACKS = Slot[tuple[StackPlan, ...]]("stacks")  # on the whole model


class Survey(NamedTuple):
    """Of a model's modules, as they are at one call."""

    verified: bool  # of its layers
    fallback: str | None  # why no call can be unpadded
    key: int  # it changes when a module is replaced


def _layers(model: PreTrainedModel, stack: StackPlan) -> nn.ModuleList:
    return model.get_submodule(f"{stack.entry.path}.{stack.entry.layers}".lstrip("."))


def _is_users_wrapper(forward: object) -> bool:
    """accelerate wraps a model's `forward` for autocast and device maps, and TRL for its loss."""
    return not user_code.is_from(forward, "transformers.", "trl.", "accelerate.", "torch.")


def _model_fallback(model: PreTrainedModel) -> str | None:
    forward = inspect.unwrap(vars(model).get("forward", type(model).forward), stop=_is_users_wrapper)
    if not STATE[model].options.unpad:
        return "unpad=False"
    if not FAMILIES[model.config.model_type].adaptable:
        return "its family's description does not name the sub-layers' matrices"
    if not user_code.is_library_code(type(model)) or _is_users_wrapper(forward):
        return f"{type(model).__name__} has no head that we know, so any position may be read"
    if hf_compat.OWN_LOSS in vars(model):
        return "the model has a loss_function of its own, which may read any position"
    return None


def _downstream(model: PreTrainedModel, outside: list[nn.Module]) -> list[nn.Module]:
    """Without what runs before the packing, and an encoder of sound, which is never packed."""
    table, stack = model.get_input_embeddings(), model.get_submodule(STACKS[model][0].entry.path)
    holders = [m for m in outside if table in m.children() and not isinstance(m, PreTrainedModel)]
    first = stack if model.main_input_name == "input_features" else getattr(stack, "rotary_emb", table)
    before = set(user_code.modules_in([table, first, *holders]))
    return [module for module in outside if module not in before and not isinstance(module, nn.Embedding)]


def replays_as_it_ran(layers: list[nn.Module]) -> bool:
    """torch's checkpoint wrapper replays from its arguments alone, and only a whole layer's hold the context."""
    wrappers = torch_compat.checkpoint_wrappers(layers)
    partial = any(LAYER.get(module) is None for module, _ in wrappers)
    if partial and torch.is_grad_enabled() and not isinstance(current().adapter, str | None):
        raise ValueError("a part of a layer is checkpointed, and would lose adapter_names; checkpoint whole layers")
    return not (partial or any(reentrant for _, reentrant in wrappers))


def survey(model: PreTrainedModel) -> Survey:
    lists, adapter = [_layers(model, stack) for stack in STACKS[model]], choice_in(STATE[model].registry)
    inside, outside = user_code.modules_in(lists, adapter), user_code.modules_in([model], adapter, lists)[1:]
    in_layers = user_code.find(model, inside)
    if any(LAYER.get(torch_compat.unwrapped(layer)) is None for layers in lists for layer in layers.children()):
        in_layers = in_layers or "a layer was added after fusing"
    if partitioned := STATE[model].options.unpad and dispatch.is_partitioned(model):
        dispatch.warn_of_partitions()
    fallback = _model_fallback(model) or (dispatch.ZERO_3 if partitioned else in_layers)
    if fallback is None and user_code.find(model, outside):
        fallback = user_code.find(model, _downstream(model, outside))
    kinds = frozenset(kind for kind in set(map(type, inside)) if not kind.__module__.startswith("peft_kernels.nn"))
    base = [(id(module), type(module)) for module in user_code.modules_in([model], None, lists)]
    return Survey(replays_as_it_ran(inside) and not in_layers, fallback, hash((kinds, *base)))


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
    layers = [[torch_compat.unwrapped(layer) for layer in _layers(model, stack)] for stack in stacks]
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
