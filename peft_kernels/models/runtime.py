"""Patching a model for its options and adapters. Each change of those undoes the patches and makes them anew."""

import warnings
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn
from transformers import ContinuousBatchingManager, PreTrainedConfig, PreTrainedModel

from peft_kernels.backends.choice import FallbackWarning
from peft_kernels.models import forward
from peft_kernels.models.adapters import mixed_batch, task_heads
from peft_kernels.models.adapters.registry import base_modules
from peft_kernels.models.batch.survey import STACKS
from peft_kernels.models.domain import vocabulary
from peft_kernels.models.fused_layer import layer as fused_layer
from peft_kernels.models.layers import attention, blocks, linear, lora, matmuls
from peft_kernels.models.patch import checkpointing, configs, context, hf_compat, patch_set, torch_compat
from peft_kernels.models.patch.context import TASK_IDS, ForwardContext
from peft_kernels.models.patch.state import STACK, STATE, ModelState, Options, records
from peft_kernels.models.peft_compat import lora as peft_lora
from peft_kernels.models.spec.model_spec import ModelSpec, find_specs
from peft_kernels.models.tuners import TUNERS


def options_for(model: nn.Module, **given: Any) -> Options:
    """An option that is None stays as the model has it."""
    found = (state.options for state in map(STATE.get, base_modules(model)) if state)
    given = {name: value for name, value in given.items() if value is not None}
    if given.get("fused_loss") is False:
        given.setdefault("label_smoothing", 0.0)
    return replace(next(found, Options()), **given)


def can_fuse_loss(model: nn.Module) -> bool:
    parts = (spec.model for spec in find_specs(model) if spec.stacks)
    return any((forward.verified_head if STACKS.get(part) else forward.probe_head)(part).fused_loss for part in parts)


def warn_of_idle_options(model: nn.Module, options: Options, share_prompts: bool | None) -> None:
    """`share_prompts` is as it was given."""
    if share_prompts and not options.unpad:
        message = "share_prompts does nothing: with unpad=False the rows are not packed"
        warnings.warn(message, FallbackWarning, stacklevel=3)
    if options.fused_loss and not can_fuse_loss(model):
        message = f"fused_loss does nothing: {type(model).__name__} has no LM head whose own loss a probe of it matches"
        warnings.warn(message, FallbackWarning, stacklevel=3)


def _call(module: nn.Module, /, *args: object, **kwargs: object) -> object:
    call = partial(getattr(type(module), torch_compat.CALL), module, *args, **kwargs)
    if torch.compiler.is_compiling() or (state := STATE.get(module)) is None:
        return call()
    # A pre-hook of the user's may change the masks and labels. A stack's and a prompt's need the plan.
    if STACKS.get(module) and not STACK.get(module) and "prompt" not in torch_compat.children(module):
        torch_compat.run_last(module, forward.plan_call)
    result, state.matmuls = matmuls.counted(partial(state.lock.read, partial(context.run, context.current(), call)))
    return result


def _generate(model: PreTrainedModel, /, *args: object, **kwargs: Any) -> object:
    """The names are counted before rows turn into beams, and hold for the passes that `generate` makes on the side."""

    def generate() -> object:
        own = context.current()
        if (names := kwargs.pop(mixed_batch.ADAPTER_NAMES, None)) is not None:
            arguments = dict(zip(("inputs",), args, strict=False)) | kwargs
            own = ForwardContext(state, adapter=mixed_batch.of_call(state.registry, names, arguments))
        return context.run(own, partial(type(model).generate, model, *args, **kwargs))

    state = STATE.get(model) or ModelState()
    return state.lock.read(generate)


def _check_arguments(model: PreTrainedModel, arguments: dict[str, object]) -> None:
    rest = {name: value for name, value in arguments.items() if name != TASK_IDS}
    getattr(type(model), hf_compat.CHECK_ARGUMENTS)(model, rest)


def _init_continuous_batching(model: PreTrainedModel, /, *args: object, **kwargs: object) -> ContinuousBatchingManager:
    """Its paged cache needs transformers' own attention, so the model has that until the manager stops."""
    if any(stack.needs_attention for stack in STACKS[model]) or (records(model) and model.adapter_record.grid):
        raise ValueError(
            "continuous batching runs transformers' own attention on mixed requests, which would drop this model's "
            "prefix, prompt, head adapter or HyperGrid; call generate, which takes a padded batch"
        )
    if (ours := hf_compat.attention_name(model.config)) not in attention.NAMES:
        return type(model).init_continuous_batching(model, *args, **kwargs)
    hf_compat.set_attention_name(model.config, _original_attention(model.config, STATE[model]) or ours)
    try:
        manager = type(model).init_continuous_batching(model, *args, **kwargs)
    except BaseException:
        hf_compat.set_attention_name(model.config, ours)
        raise
    hf_compat.restore_when_stopped(manager, ours)
    return manager


def replicate(module: nn.Module) -> nn.Module:
    """For `DataParallel`. A replica has no parameters to probe."""
    if STACKS.get(module) and not (head := forward.verified_head(module)).fallback and STACKS[module][-1].causal:
        forward.verified_sharing(module, head)
    return patch_set.rebind(getattr(type(module), torch_compat.REPLICATE)(module))


def _original_attention(config: PreTrainedConfig, state: ModelState) -> str | None:
    """None unless ours has replaced it."""
    originals = attention.ORIGINALS | {attention.ANY_OTHER: state.attention}
    return originals.get(hf_compat.attention_name(config))


def _switch_attention(spec: ModelSpec, state: ModelState) -> None:
    if not (modules := [place.module for stack in spec.stacks for place in stack.at_interface]):
        state.attention = hf_compat.attention_name(spec.model.config)
        return
    own, types = modules[0].config, {module.config.model_type for module in modules}
    state.attention = _original_attention(own, state) or hf_compat.attention_name(own)
    name = attention.FUSED.get(state.attention, attention.ANY_OTHER)
    if state.registry.records:
        grid = state.registry.records[state.registry.active].grid
        needed = grid is not None or any(stack.needs_attention for stack in STACKS[spec.model])
        unprobed = spec.is_discovered and state.attention not in attention.FUSED
        replaces = attention.adapt_replaces(state.attention, modules[0], needed) and (needed or not unprobed)
    else:
        kinds = {type(module): module for module in modules}.values()
        replaces = not any(attention.fallback_reason(module, spec.is_discovered) for module in kinds)
    name = name if replaces else state.attention
    configs.switch_attention(spec.model, lambda config: name if config.model_type in types else None)


def install(model: PreTrainedModel, state: ModelState) -> None:
    patch_set.undo(base_modules(model))
    spec = ModelSpec(model)
    for module in forward.entries(spec):  # lasting, so that a call waits at them while the others are made anew
        patch_set.override(module, torch_compat.CALL, _call, lasting=True)
        patch_set.override(module, torch_compat.REPLICATE, replicate, lasting=True)
    if hasattr(model, "init_continuous_batching"):
        patch_set.override(model, "init_continuous_batching", _init_continuous_batching, lasting=True)
    forward.patch_entries(spec, state)
    if hasattr(model, hf_compat.CHECK_ARGUMENTS) and (records(model) or "generate" not in vars(model)):
        patch_set.override(model, "generate", _generate, lasting=True)
    if hasattr(model, hf_compat.CHECK_ARGUMENTS) and records(model):
        patch_set.override(model, hf_compat.CHECK_ARGUMENTS, _check_arguments, lasting=True)
    for tuner in TUNERS if state.registry.records else ():
        tuner.patch(spec)
    _switch_attention(spec, state)
    if records(model):
        task_heads.patch(spec)
        vocabulary.patch(model)
    if state.fused:
        peft_lora.fuse_layers(spec.paths)
    for place in (place for stack in spec.stacks for place in stack.places):
        lora.share_input(place)
    blocks.fuse_blocks(peft_lora.outside_layers(model.base_model), state.home)
    for module in spec.paths:
        linear.fuse_layer(module)
    forward.patch_stacks(spec)
    checkpointing.patch_callers(spec.paths if spec.is_discovered else ())
    fused_layer.fuse_layers(spec)


def uninstall(model: PreTrainedModel) -> None:
    """Leave nothing of ours but what calls wait at, which `locked` takes out as it ends."""
    state = STATE[model]
    patch_set.undo(base_modules(model), lasting=True, keep=(STATE.name, torch_compat.CALL, "generate", "__reduce_ex__"))
    configs.switch_attention(model, lambda config: _original_attention(config, state))
    state.reset()
