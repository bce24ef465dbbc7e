"""Deciding, for one call of a model, which positions its layers leave out."""

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from peft_kernels.backends.trust import is_capturing
from peft_kernels.models.adapters.registry import BASE
from peft_kernels.models.batch import packing, positions, sequences, sharing
from peft_kernels.models.batch.packing import Packing, Unpadding
from peft_kernels.models.batch.positions import Host
from peft_kernels.models.batch.shared_packing import SharedPacking
from peft_kernels.models.batch.survey import STACKS, layers_of, stack_of
from peft_kernels.models.layers.attention import ANY_OTHER, NAMES
from peft_kernels.models.patch import hf_compat, torch_compat
from peft_kernels.models.patch.context import DistinctRows, current
from peft_kernels.models.patch.hf_compat import Arguments
from peft_kernels.models.patch.state import LAYER, STATE
from peft_kernels.models.spec import levels
from peft_kernels.models.spec.discovery.token_wise import SCALARS
from peft_kernels.models.spec.heads import Head
from peft_kernels.models.spec.sharing import SAVED

LEAST_PADDING = 1 / 16  # of a batch's positions, less the filler, for a GPU to pack it
_GENERATES = "the call is a step of generation, or asks for some logits only"
_PROBED = {  # the arguments of a call that is like a probe's
    *("input_ids", "inputs_embeds", "attention_mask", "token_type_ids", "position_ids", "cache_position", "task_ids"),
    *("labels", "shift_labels", "num_items_in_batch"),
}


def _unprobed(arguments: Arguments) -> list[str]:
    found = (name for name, value in arguments.items() if not isinstance(value, SCALARS))
    return [name for name in found if name.removeprefix("decoder_") not in _PROBED]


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


def unless_shared(arguments: Arguments) -> str | None:
    """Why a call is packed only where its rows share prompts."""
    if isinstance(kept := arguments.get("logits_to_keep", 0), Tensor) or kept:
        return _GENERATES
    return None if isinstance(current().adapter, str) else "its rows have different adapters"


def call_fallback(model: PreTrainedModel, arguments: Arguments, looks: bool) -> str | None:
    """`looks`: for shared prompts."""
    cache, kept = sequences.cache_in(arguments), arguments.get("logits_to_keep", 0)
    if isinstance(kept, Tensor) or (kept and cache is not None) or arguments.get("encoder_outputs") is not None:
        return _GENERATES
    if cache is not None and not hasattr(getattr(cache, "self_attention_cache", cache), "shared_prefix"):
        return "the call brings a cache"
    if not looks and (fallback := unless_shared(arguments)):
        return fallback
    if arguments.get("encoder_hidden_states") is not None:
        return "the call brings an encoder's states"
    if STATE[model].home is not None and (others := _unprobed(arguments)) and not sequences.reads_more_than_text(model):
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
    return own.shares or own.rows <= (1 - LEAST_PADDING) * own.kept.numel() or (causal and not own.pads_right)


def _described(own: Packing | None, in_place: bool, by_module: bool, reason: str | None) -> str:
    if own is None:
        return f"nothing was packed, since {reason or 'no position is padding'}"
    if in_place:
        padding = f"{len(own.skipped):,} of {own.kept.numel():,} positions"
        return f"nothing was packed, since only {padding} are padding; the outputs still hold zeros there"
    filler = f", with {own.rows - own.count:,} of filler" if own.rows > own.count else ""
    done = f"{own.count:,} of {own.kept.numel():,} positions ran packed{filler}" + ", module by module" * by_module
    real = int(own.real.sum()) if own.shares else 0
    return done + f"; {SAVED} {sum(own.tree.shared):,} of {real:,} tokens" if isinstance(own, SharedPacking) else done


def _by_module(model: PreTrainedModel, head: Head, arguments: Arguments) -> bool:
    """Between a multimodal model's layers, code that a probe of text has not run may expect the padding."""
    if STATE[model].home is None:
        return False
    if not head.whole_layers or _unprobed(arguments) or not current().verified:
        return True
    attentions = (stack_of(model, stack).get_submodule(str(stack.attention)) for stack in STACKS[model])
    return any(hf_compat.attention_name(attention.config) not in NAMES for attention in attentions)


def _is_causal(model: PreTrainedModel, arguments: Arguments, layers: list[nn.Module]) -> bool:
    """Of the last stack, whose layers these are, in this call."""
    sublayers = ((layer, LAYER[layer].attention) for layer in layers)
    attentions = (layer.get_submodule(own.path) for layer, own in sublayers if own is not None)
    if arguments.get("is_causal", getattr(model.config, "is_causal", None)) is False:
        return False
    usual = STATE[model].home is not None and STACKS[model][-1].causal  # of an attention without the attribute
    by_mask = usual and STATE[model].attention == "eager"
    return by_mask or all(getattr(attention, "is_causal", usual) for attention in attentions)


def _packing(kept: Tensor | None, fills: bool) -> Packing | None:
    return None if kept is None or kept.all() else Packing(kept, fills)


def unpad(
    model: PreTrainedModel, head: Head, arguments: Arguments, host: Host, verdicts: sharing.Verdicts | None,
    report: list[str],
) -> tuple[Unpadding | None, DistinctRows | None]:  # fmt: skip
    """With `verdicts`, shared prompts and sources are looked for. `report` gets a line for each stack."""
    stacks, config = STACKS[model], model.config
    layers = [[torch_compat.unwrapped(layer) for layer in layers_of(model, stack)] for stack in stacks]
    causal, by_module = _is_causal(model, arguments, layers[-1]), _by_module(model, head, arguments)
    needs = positions.needed(model, head, stacks, causal, arguments, host)
    device = next((value.device for value in arguments.values() if isinstance(value, Tensor)), torch.device("cpu"))
    on_gpu = device.type in packing.GPUS
    fills = on_gpu and not by_module
    shared: SharedPacking | DistinctRows | str | None = None
    if verdicts and len(stacks) > 1:
        shared = sharing.distinct_sources(model, arguments, host, verdicts)
    elif verdicts and causal and not head.first_tokens:
        shared = sharing.shared_prompts(model, arguments, host, needs[0], verdicts, not by_module, fills)
    unshared = [f"the rows shared nothing, since {shared}"] if isinstance(shared, str) else []
    if (unshared or shared is None) and (fallback := unless_shared(arguments)):
        report += f"nothing was packed, since {fallback}", *unshared
        return None, None
    packings = [shared if isinstance(shared, SharedPacking) else _packing(need.kept, fills) for need in needs]
    result, sources = packings[0], shared if isinstance(shared, DistinctRows) else None
    if sources is not None and result is not None:
        packings[0] = _packing(result.kept[sources.rows], fills)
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
    if sources is not None:
        report.append(
            f"{SAVED} {len(sources.inverse) - len(sources.rows):,} of the encoder's {len(sources.inverse):,} rows"
        )
    report += unshared + ["the last layer ran on each row's first token"] * prunes
    if not (any(packings) or result or prunes):
        return None, sources
    first, inserted = packings[0], 0 if current().adapter == BASE else stacks[0].inserted
    inside = Packing(_with_prompt(first.kept, inserted), fills) if first and inserted else first
    firsts = Packing.of_columns(*first.shape, 1) if prunes and first else None
    if result is not None and result.shares and hidden_states and torch.is_grad_enabled():
        result = Packing(result.kept)  # so that the last hidden state gets each row's own gradient from the head
    for own in filter(None, (inside, *packings, result, firsts)):  # so that no layer copies from the host
        own.on(device)
    if isinstance(shared, SharedPacking):
        shared.sequences(device)
    return Unpadding((inside, *packings[1:]), result, last, prunes, hidden_states, firsts, in_place, by_module), sources
