"""`fuse` and `unfuse`: putting fused layers into a model that someone else adapted, and taking them out."""

import functools
import sys
import warnings
from typing import Any, TypeVar

from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer

from peft_kernels.backends.choice import FallbackWarning
from peft_kernels.models import call_state, peft_lora, peft_prefix, siblings, trimming
from peft_kernels.models.anatomy import FoundStack, find_stacks, misplaced
from peft_kernels.models.changes import FUSED
from peft_kernels.models.configs import switch_attention
from peft_kernels.models.record import adapted_models
from peft_kernels.models.stand_in import ORIGINALS, STAND_INS, original_of, own_eager
from peft_kernels.models.swapping import swap, unswap

Model = TypeVar("Model", bound=nn.Module)


def check_module(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch module, such as a PeftModel, not {type(model).__name__}")


def peft_models(model: nn.Module) -> list[Any]:
    peft = sys.modules.get("peft")  # an extra, and slow to import
    return [module for module in model.modules() if peft is not None and isinstance(module, peft.PeftModel)]


def attention_obstacle(attention: Any) -> str | None:
    """Why `fuse` leaves an attention as it is, or None."""
    config = attention.config
    original = original_of(config)
    if original not in STAND_INS:
        return f"the model asks for {original!r}"
    if config.output_attentions:
        return "output_attentions is set, and fused attention never builds the matrix of weights"
    if original == "eager" and getattr(config, "reorder_and_upcast_attn", False):
        return "reorder_and_upcast_attn is set"
    if original == "eager" and own_eager(attention) is None:
        return "its module has no eager_attention_forward"
    return None


def _fuse_attention(model: nn.Module, stacks: list[FoundStack]) -> None:
    attentions = [(stack, attention) for stack in stacks for attention, _ in stack.modules("self", "cross")]
    left = {stack.model_type for stack, attention in attentions if attention_obstacle(attention)}
    fused = {stack.model_type for stack, _ in attentions} - left
    switch_attention(
        model, lambda config: STAND_INS.get(config._attn_implementation) if config.model_type in fused else None
    )


def _share_inputs(stack: FoundStack) -> None:
    for parent, sublayer in stack.modules("self", "cross", "ffn"):
        if sum(isinstance(getattr(parent, name, None), peft_lora.FusedLora) for name in sublayer.shared) > 1:
            FUSED.change(parent, *siblings.share_input(parent, sublayer.shared))


def takes_peft_prefix(stack: FoundStack) -> bool:
    return "paused" in vars(stack.module)


def _carry_prefix(stack: FoundStack) -> None:
    beginning = stack.module.register_forward_pre_hook(peft_prefix.begin_pass, with_kwargs=True)
    FUSED.change(
        stack.module, beginning, stack.module.register_forward_hook(peft_prefix.end_pass, always_call=True), paused=[]
    )
    for attention, _ in stack.modules("self"):
        if (name := peft_prefix.cache_name(attention)) and getattr(attention, "layer_idx", None) is not None:
            handle = attention.register_forward_pre_hook(peft_prefix.lend_prefix, with_kwargs=True)
            slot = call_state.PrefixSlot("self", attention.layer_idx, gated=True)
            FUSED.change(attention, handle, prefix_slot=slot, cache_name=name)


def _fuse_prefixes(model: nn.Module, stacks: list[FoundStack], carried: set[nn.Module]) -> None:
    """`carried` has the stacks that took a prefix before, whose `PeftModel` may lie outside this model."""
    for tuned in filter(peft_prefix.has_prefix, peft_models(model)):
        own = {stack.module for stack in stacks if not stack.is_adapted} & set(tuned.modules())
        if own:
            get_prompt, replicate = (
                functools.partial(f, tuned) for f in (peft_prefix.shared_prompt, peft_prefix.replicate)
            )
            FUSED.change(tuned, get_prompt=get_prompt, _replicate_for_data_parallel=replicate)
        carried = carried | own
    for stack in stacks:
        if stack.module in carried:
            _carry_prefix(stack)


def _calls_checkpointed_layers(module: nn.Module) -> bool:
    lists = (child for child in module.children() if isinstance(child, nn.ModuleList))
    return any(isinstance(layer, GradientCheckpointingLayer) for layers in lists for layer in layers)


def fuse(
    model: Model, *, unpad: bool | None = None, fused_loss: bool | None = None, label_smoothing: float | None = None
) -> Model:
    """Swap fused layers into a peft model or a plain transformers model, in place, and return it.

    Parameters, `state_dict` keys and saved files stay what they were. What cannot be fused runs as before,
    and `explain` says why. Fusing again is harmless, and takes in layers that were added since.
    An option that is left out stays as it is: at first, padding is taken out and the loss is not fused.

    Args:
        unpad: False keeps the padding in the layers. With it, padded positions of the outputs hold zeros.
        fused_loss: a language model's training steps make their loss without logits, and return none.
        label_smoothing: for that loss.
    """
    check_module(model)
    options = trimming.options_for(model, unpad=unpad, fused_loss=fused_loss, label_smoothing=label_smoothing)
    stacks = find_stacks(model)
    for stack in stacks:
        for attention, sublayer in stack.modules("self", "cross"):
            if not hasattr(attention, "config"):
                raise ValueError(
                    f"the family {stack.model_type!r} names {sublayer.path!r}, which is no attention module"
                )

    for reason in misplaced(model, stacks).values():
        warnings.warn(f"attention is not fused: {reason}", FallbackWarning, stacklevel=2)

    carried = {stack.module for stack in stacks if takes_peft_prefix(stack)}
    FUSED.undo(model)
    _fuse_attention(model, stacks)
    for layer in filter(peft_lora.can_fuse, model.modules()):
        swap(layer, peft_lora.FusedLora)
    if not stacks and not any(isinstance(module, peft_lora.FusedLora) for module in model.modules()):
        message = f"{type(model).__name__} has no LoRA layer and is of no known family, so nothing was fused"
        warnings.warn(message, FallbackWarning, stacklevel=2)
        return model
    for stack in stacks:
        _share_inputs(stack)
    _fuse_prefixes(model, stacks, carried)
    for module in filter(_calls_checkpointed_layers, model.modules()):
        FUSED.change(module, module.register_forward_pre_hook(call_state.prepare_replay))
    trimming.trim(model, options)
    return model


def unfuse(model: Model) -> Model:
    """Take out all that `fuse` put in, in place, and return the model. What `adapt` added stays."""
    check_module(model)
    FUSED.undo(model)
    switch_attention(model, lambda config: ORIGINALS.get(config._attn_implementation))
    for module in model.modules():
        call_state.remove_replay(module)
        if isinstance(module, peft_lora.FusedLora):
            unswap(module)
    kept = [(adapted, adapted.trimming.options) for adapted in adapted_models(model)]
    trimming.untrim(model)
    for adapted, options in kept:
        trimming.trim(adapted, options)
    return model
