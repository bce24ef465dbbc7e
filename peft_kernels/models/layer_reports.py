"""The rows of `explain`: for each layer, its method and what would run it."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from peft_kernels.backends import choice
from peft_kernels.models import linears, peft_lora
from peft_kernels.models.anatomy import Anatomy, FoundStack, misplaced
from peft_kernels.models.attention import IMPLEMENTATION
from peft_kernels.models.dispatching import execution_device
from peft_kernels.models.families import FAMILIES
from peft_kernels.models.fusing import attention_obstacle, peft_models, takes_peft_prefix
from peft_kernels.models.record import Named
from peft_kernels.models.stand_in import ORIGINALS, VENDOR_ON_GPU, original_of
from peft_kernels.models.swapping import is_sharded
from peft_kernels.nn import HyperGate, PrefixNetwork
from peft_kernels.nn.vectors import BiasChange, PromptVectors
from peft_kernels.ops.arguments import product_dtype
from peft_kernels.ops.hypergrid_linear.api import kernel_limit as grid_limit
from peft_kernels.ops.low_rank.api import kernel_limit as rank_limit
from peft_kernels.ops.prefix_attention.api import kernel_limit as head_size_limit

Paths = dict[nn.Module, str]
_NOT_FUSED = "not fused; call pk.fuse(model)"


@dataclass(frozen=True)
class Layer:
    path: str
    method: str
    backend: str  # ours; or "peft", "sdpa" and the like for the model's own code; "none" where a call would raise
    reason: str | None  # why no kernel runs, or only for a part


def _placement(layer: nn.Module) -> tuple[torch.device, torch.dtype]:
    """Where the layer's input will be. A quantised layer is told by its first floating-point parameter."""
    weight = next((p for p in layer.parameters() if p.is_floating_point()), torch.empty(0))
    if weight.is_meta and (device := execution_device(layer)) is not None:
        weight = torch.empty(0, dtype=weight.dtype, device=device)
    return weight.device, product_dtype(weight)


def _backend(layer: nn.Module, limit: str | None, own: str = "reference") -> tuple[str, str | None]:
    """`own` is what runs where `auto` finds no kernel."""
    try:
        chosen = choice.choose(choice.requested_backend(), *_placement(layer), limit)
    except choice.BackendError as error:
        return "none", str(error)
    if chosen.reason is not None:
        return own, chosen.reason
    return chosen.backend, "asked for by name" if chosen.backend == "reference" else None


def _limit(host: nn.Module, module: Any) -> str | None:
    if isinstance(module, HyperGate):
        return grid_limit(max(linears.shape_of(host)))
    return rank_limit(module.down.shape[-2], max(module.down.shape[-1], module.up.shape[-2]))


def of_adapting(anatomy: Anatomy, paths: Paths) -> Iterator[Layer]:
    """Of the active adapter, in the model's order."""
    own = anatomy.model.adapter_record.name
    heads: dict[Any, str] = {a: "attention" for stack in anatomy.stacks for a, _ in stack.modules("self", "cross")}
    for stack in anatomy.stacks:
        adaptation: Any = stack.module.adaptation
        for name, attribute, kind, layers in (network for network in adaptation.networks if network[0] == own):
            attentions = [attention for attention, _ in stack.modules(kind)]
            heads |= {attentions[index]: str(getattr(stack.module, attribute)._methods[name]) for index in layers}
    for host in anatomy.model.modules():
        if host in heads and (implementation := host.config._attn_implementation) != IMPLEMENTATION:
            yield Layer(paths[host], heads[host], "none", f"the attention implementation is {implementation!r}")
        elif host in heads:
            own_code = "sdpa" if _placement(host)[1] in choice.KERNEL_DTYPES else "reference"
            yield Layer(paths[host], heads[host], *_backend(host, head_size_limit(anatomy.kv_shape(host)[1]), own_code))
        for named in (child for child in host.children() if isinstance(child, Named) and own in child._methods):
            module, method = named[own], str(named._methods[own])
            if isinstance(module, (BiasChange, PromptVectors)):
                yield Layer(paths[host], method, "torch", "it needs no kernel")
            elif not isinstance(module, PrefixNetwork):
                yield Layer(paths[host], method, *_backend(host, _limit(host, module)))


def tuner_layers(model: nn.Module) -> list[Any]:
    tuners = sys.modules.get("peft.tuners.tuners_utils")
    return [module for module in model.modules() if tuners is not None and isinstance(module, tuners.BaseTunerLayer)]


def active_names(model: nn.Module) -> list[str]:
    return list(dict.fromkeys(name for m in peft_models(model) or tuner_layers(model) for name in m.active_adapters))


def _attention_backend(attention: Any) -> tuple[str, str | None]:
    config = attention.config
    original = original_of(config)
    if (obstacle := attention_obstacle(attention)) or config._attn_implementation not in ORIGINALS:
        return original, obstacle or _NOT_FUSED
    if original == "sdpa" and getattr(attention, "attn_logit_softcapping", None):
        return original, "sdpa has no soft cap; load the model with attn_implementation='eager' to apply it"
    size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    backend, reason = _backend(attention, head_size_limit(size), original)
    return (
        (original, VENDOR_ON_GPU) if backend == "triton" and choice.requested_backend() == "auto" else (backend, reason)
    )


def _tuner_report(layer: Any, gathered: bool) -> tuple[str, str, str | None]:
    kind = type(layer).__module__.removeprefix("peft.tuners.").split(".")[0]
    if not (isinstance(layer, peft_lora.FusedLora) or peft_lora.can_fuse(layer)):
        method = f"{kind}.{type(layer).__name__}"
        return method, "peft", f"there is no fused kernel for {method}"
    method = "LoRA" + " +".join(f" r={layer.r[name]}" for name in peft_lora.active_adapters(layer))
    if not isinstance(layer, peft_lora.FusedLora):
        return method, "peft", _NOT_FUSED
    if obstacle := peft_lora.obstacle(layer, _placement(layer)[1], gathered):
        return method, "peft", obstacle
    backend, reason = _backend(layer, peft_lora.size_limit(layer), "peft")
    if reason is None and not peft_lora.reads_weight(layer, gathered):
        reason = f"the update is fused, and the base layer, a {type(layer.base_layer).__name__}, is called as before"
    return method, backend, reason


def _prompt_reports(tuned: Any, path: str, carried: bool) -> Iterator[Layer]:
    config = tuned.active_peft_config
    if config.is_prompt_learning and not (
        config.peft_type == "PREFIX_TUNING" and carried and "get_prompt" in vars(tuned)
    ):
        method = config.peft_type.value.lower().replace("_", " ")
        reason = "the model is not fused, or of no known family" if config.peft_type == "PREFIX_TUNING" else None
        yield Layer(
            f"{path}.prompt_encoder".lstrip("."), method, "peft", reason or f"there is no fused kernel for {method}"
        )


def of_fusing(model: nn.Module, all_stacks: list[FoundStack], paths: Paths) -> list[Layer]:
    """In the model's order. A model that neither peft nor `fuse` has touched has no rows."""
    tuners, tuned = tuner_layers(model), peft_models(model)
    if not (tuners or tuned or any("fused_changes" in vars(module) for module in paths)):
        return []
    stacks = [stack for stack in all_stacks if not stack.is_adapted]
    gathered = not any(map(is_sharded, paths))
    rows = {layer: Layer(paths[layer], *_tuner_report(layer, gathered)) for layer in tuners}
    lengths = [
        m.active_peft_config.num_virtual_tokens for m in tuned if m.active_peft_config.peft_type == "PREFIX_TUNING"
    ]
    for stack in stacks:
        # peft gives an encoder-decoder no encoder prefix.
        has_prefix = lengths and stack.module is [s.module for s in stacks if s.model_type == stack.model_type][-1]
        for attention, _ in stack.modules("self", "cross"):
            method = f"prefix l={lengths[0]}" if has_prefix and hasattr(attention, "prefix_slot") else "attention"
            rows[attention] = Layer(paths[attention], method, *_attention_backend(attention))
    known = {module for stack in stacks for module in stack.module.modules()}
    part: Any
    for part in paths:
        innermost = (
            isinstance(part, PreTrainedModel) and sum(isinstance(m, PreTrainedModel) for m in part.modules()) == 1
        )
        if innermost and part not in known and part.config.model_type not in FAMILIES:
            reason = f"the family {part.config.model_type!r} is unknown; see pk.register_family"
            rows[part] = Layer(paths[part], "attention", str(part.config._attn_implementation), reason)
    for part, reason in misplaced(model, all_stacks).items():
        rows[part] = Layer(paths[part], "attention", str(part.config._attn_implementation), reason)
    prompts = [
        row for module in tuned for row in _prompt_reports(module, paths[module], any(map(takes_peft_prefix, stacks)))
    ]
    return [rows[module] for module in paths if module in rows] + prompts
