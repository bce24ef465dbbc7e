"""The rows of `explain`: for each layer, its method and what would run it."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from peft_kernels.backends import choice
from peft_kernels.models.adapters.registry import base_modules, containers, served
from peft_kernels.models.layers import attention
from peft_kernels.models.patch import dispatch, hf_compat, torch_compat
from peft_kernels.models.patch.state import STACK, STATE, records
from peft_kernels.models.peft_compat import lora, peft_layers, peft_models
from peft_kernels.models.spec.model_spec import ModelSpec, Place, find_specs
from peft_kernels.models.spec.probe import shape_of
from peft_kernels.nn import Adapter, HeadAdapter, HyperGate, LoRAUpdate, PrefixNetwork
from peft_kernels.ops.arguments import product_dtype
from peft_kernels.ops.hypergrid_linear.api import kernel_limit as grid_limit
from peft_kernels.ops.low_rank.api import kernel_limit as rank_limit
from peft_kernels.ops.prefix_attention.api import kernel_limit as head_size_limit

Row = tuple[nn.Module, str, str, str | None]  # a `Layer`, with its module for its path
NOT_FUSED, _NO_PREFIX = "not fused; call pk.fuse(model)", "the model is not fused, or of no built-in family"


@dataclass(frozen=True)
class Layer:
    path: str
    method: str
    backend: str  # ours; or "peft", "sdpa" and the like for the model's own code; "none" where a call would raise
    reason: str | None  # why no kernel runs, or only for a part


def _placement(layer: nn.Module) -> tuple[torch.device, torch.dtype]:
    """Where the layer's input will be. A quantised layer is told by its first floating-point parameter."""
    weight = next((p for p in layer.parameters() if p.is_floating_point()), torch.empty(0))
    if weight.is_meta and (device := dispatch.execution_device(layer)) is not None:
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


def _of_own_code(spec: ModelSpec, place: Place) -> tuple[str, str]:
    original = attention.original_of(getattr(place.module, "config", spec.model.config))
    if place.heads.interface:
        return original, "in a probe, its own attention function was no plain softmax"
    return original, "its code does not leave the attention to transformers' AttentionInterface"


def _of_adapter(spec: ModelSpec) -> Iterator[Row]:
    name, prefixes = spec.model.adapter_record.name, dict[object, str]()
    for host, path, named in (found for found in containers(spec.model) if name in found[2]):
        module, (method, layers) = named[name], served(named, name)
        if isinstance(module, PrefixNetwork):
            prefixes |= {(host, path.rpartition(".")[2].partition("_")[0], layer): str(method) for layer in layers}
        elif isinstance(module, HyperGate):
            yield host, str(method), *_backend(host, grid_limit(max(shape_of(host))))
        elif isinstance(module, (Adapter, HeadAdapter, LoRAUpdate)):
            (*_, rank, width), out = module.down.shape, module.up.shape[-2]
            yield host, str(method), *_backend(host, rank_limit(rank, max(width, out)))
        else:
            yield host, str(method), "torch", "it needs no kernel"
    for stack in spec.stacks:
        for place in stack.attentions:
            method = prefixes.get((stack.module, place.sublayer.kind, place.position), "attention")
            if not place.heads.plain:
                yield place.module, method, *_of_own_code(spec, place)
                continue
            own, needed = hf_compat.attention_name(place.module.config), STACK[stack.module].needs_attention
            if own in attention.NAMES or (needed and own in attention.FUSED):
                limit = head_size_limit(spec.kv_shape(place)[1])
                yield place.module, method, *_backend(place.module, limit, "sdpa")
            else:
                yield place.module, method, "none" if needed else own, f"the attention implementation is {own!r}"


def _of_attention(spec: ModelSpec, place: Place, fallback: str | None) -> tuple[str, str | None]:
    if not place.heads.plain:
        return _of_own_code(spec, place)
    config, original = (module := place.module).config, attention.original_of(place.module.config)
    if hf_compat.attention_name(config) not in attention.NAMES:
        return original, fallback or NOT_FUSED
    if original == "sdpa" and getattr(module, "attn_logit_softcapping", None):
        return original, "sdpa has no soft cap; load the model with attn_implementation='eager' to apply it"
    size = place.heads.shape[1] if place.heads.shape else getattr(config, "head_dim", None)
    size = size or config.hidden_size // config.num_attention_heads
    backend, reason = _backend(module, head_size_limit(size), original)
    on_gpu = backend == "triton" and choice.requested_backend() == "auto"
    return (original, attention.SDPA_ON_GPU) if on_gpu else (backend, reason)


def _of_peft_layer(layer: Any, gathered: bool) -> tuple[str, str, str | None]:
    if not lora.can_fuse(layer):
        method = f"{type(layer).__module__.removeprefix('peft.tuners.').split('.')[0]}.{type(layer).__name__}"
        return method, "peft", f"there is no fused kernel for {method}"
    method = "LoRA" + " +".join(f" r={layer.r[name]}" for name in lora.active_adapters(layer))
    if not isinstance(layer, lora.FusedLora):
        return method, "peft", NOT_FUSED
    if reason := lora.fallback_reason(layer, _placement(layer)[1], gathered):
        return method, "peft", reason
    backend, reason = _backend(layer, lora.size_limit(layer), "peft")
    if reason is None and not lora.reads_weight(layer, gathered):
        reason = f"the update is fused, and the base layer, a {type(layer.base_layer).__name__}, is called as before"
    return method, backend, reason


def _towers(spec: ModelSpec) -> Iterator[Any]:
    """The parts of a multimodal model beside its language model."""
    layers = {stack.layers[0] for stack in spec.stacks}
    parts = (part for part in spec.model.base_model.children() if isinstance(part, PreTrainedModel))
    return (part for part in parts if layers.isdisjoint(base_modules(part)))


def _of_fusing(model: nn.Module, specs: list[ModelSpec], modules: list[nn.Module]) -> Iterator[Row]:
    gathered = not any(map(torch_compat.is_sharded, modules))
    configs = [tuned.active_peft_config for tuned in peft_models(model)]
    yield from ((layer, *_of_peft_layer(layer, gathered)) for layer in peft_layers(model) if hasattr(layer, "merged"))
    prefix = next((f"prefix l={c.num_virtual_tokens}" for c in configs if c.peft_type == "PREFIX_TUNING"), None)
    for spec in (spec for spec in specs if not records(spec.model)):
        for stack in spec.stacks:  # peft gives an encoder-decoder no encoder prefix
            first = [attention.fallback_reason(place.module, spec.is_discovered) for place in stack.at_interface[:1]]
            for place in stack.attentions:
                has_prefix = stack is spec.stacks[-1] and place.sublayer.kind == "self" and STACK.get(stack.module)
                yield (
                    place.module,
                    (has_prefix and prefix) or "attention",
                    *_of_attention(spec, place, *first or [None]),
                )
        if not spec.stacks:
            yield spec.model, "attention", str(hf_compat.attention_name(spec.model.config)), spec.mismatch
        for tower in _towers(spec) if spec.is_discovered else ():
            yield tower, "attention", str(hf_compat.attention_name(tower.config)), "a pass of text does not run it"


def layers(model: nn.Module) -> list[Layer]:
    """In the model's order. A model that neither peft nor we have touched has none."""
    paths, specs, tuned = base_modules(model), find_specs(model), peft_models(model)
    rows = [row for spec in specs if records(spec.model) for row in _of_adapter(spec)]
    if tuned or peft_layers(model) or any(STACK.get(m) and not STATE[m].registry.records for m in paths):
        rows += _of_fusing(model, specs, list(paths))
    order = {module: index for index, module in enumerate(paths)}
    rows.sort(key=lambda row: (order[row[0]], not row[1].startswith(("attention", "prefix", "ungated"))))
    found = [Layer(paths[row[0]], *row[1:]) for row in rows]
    for module in (module for module in tuned if module.active_peft_config.is_prompt_learning):
        method = module.active_peft_config.peft_type.value.lower().replace("_", " ")
        if method != "prefix tuning" or "get_prompt" not in vars(module) or not any(map(STACK.get, paths)):
            reason = _NO_PREFIX if method == "prefix tuning" else f"there is no fused kernel for {method}"
            found.append(Layer(f"{paths[module]}.prompt_encoder".lstrip("."), method, "peft", reason))
    return found
