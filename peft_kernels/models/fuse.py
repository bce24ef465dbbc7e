"""`fuse` and `unfuse`: putting fused layers into a model that someone else adapted, and taking them out."""

import warnings
from typing import TypeVar

from torch import nn

from peft_kernels.backends.choice import FallbackWarning
from peft_kernels.models import runtime
from peft_kernels.models.adapters.registry import base_modules
from peft_kernels.models.patch import checkpointing, patch_set, torch_compat
from peft_kernels.models.patch.state import STACK, STATE, ModelState, Unpad, locked
from peft_kernels.models.peft_compat import check_module, lora, peft_models, prefix
from peft_kernels.models.spec.model_spec import find_specs

Model = TypeVar("Model", bound=nn.Module)


def fuse(
    model: Model,
    *,
    unpad: Unpad | None = None,
    fused_loss: bool | None = None,
    label_smoothing: float | None = None,
    share_prompts: bool | None = None,
) -> Model:
    """Swap fused layers into a peft model or a plain transformers model, in place, and return it.

    Parameters, `state_dict` keys and saved files stay what they were. What cannot be fused runs as before,
    and `explain` says why. Fusing again is harmless, and takes in layers that were added since.
    An option that is left out stays as it is: at first, padding is taken out, prompts are shared, and the loss is
    not fused.

    Args:
        unpad: False keeps the padding in the layers. With it, padded positions of the outputs hold zeros.
            "always" promises that no padded position is read, and takes the padding out under any head, or none.
        fused_loss: a language model's training steps make their loss without logits, and return none.
        label_smoothing: for that loss.
        share_prompts: rows that begin alike compute those tokens once, under one dropout mask. It needs `unpad`.
    """
    check_module(model)
    options = runtime.options_for(
        model, unpad=unpad, fused_loss=fused_loss, label_smoothing=label_smoothing, share_prompts=share_prompts
    )
    for spec in (specs := find_specs(model)):
        for place in (p for stack in spec.stacks for p in stack.at_interface if not hasattr(p.module, "config")):
            family, path = spec.model.config.model_type, place.sublayer.path
            raise ValueError(f"the family {family!r} names {path!r}, which is no attention module")
        if not (spec.stacks or spec.undiscovered):
            warnings.warn(f"attention is not fused: {spec.mismatch}", FallbackWarning, stacklevel=2)
    known = {spec.model: spec.family for spec in specs if spec.stacks}
    inside = {module for part in known for module in base_modules(part)}
    rest = [module for module in base_modules(model) if module not in inside]
    if not known and not any(map(lora.can_fuse, rest)):
        reason = next((spec.mismatch for spec in specs), "it holds no transformers model")
        message = f"{type(model).__name__} has no LoRA layer, and {reason}, so nothing was fused"
        warnings.warn(message, FallbackWarning, stacklevel=2)
        return model

    for part, family in known.items():
        with locked(part):
            state = STATE.get(part) or ModelState()
            state.options, state.fused, state.family = options, True, family
            runtime.install(part, state)
    patch_set.undo(rest)
    lora.fuse_layers(rest)
    checkpointing.patch_callers(rest)
    for tuned in filter(prefix.has_prefix, peft_models(model)):
        if any(STACK.get(module) and prefix.can_share(module) for module in base_modules(tuned)):
            patch_set.override(tuned, "get_prompt", prefix.shared_prompt)
            patch_set.override(tuned, torch_compat.REPLICATE, runtime.replicate)
    runtime.warn_of_idle_options(model, options, share_prompts)
    return model


def unfuse(model: Model) -> Model:
    """Take out all that `fuse` put in, in place, and return the model. What `adapt` added stays."""
    check_module(model)
    done: set[nn.Module] = set()
    for part in base_modules(model):
        if part not in done and (state := STATE.get(part)) is not None:
            with locked(part):
                state.fused = False
                runtime.install(part, state) if state.registry.records else runtime.uninstall(part)
            done.update(base_modules(part))
    patch_set.undo(module for module in base_modules(model) if module not in done)
    return model
