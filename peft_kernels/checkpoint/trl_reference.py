"""Giving the reference model of TRL's DPO, KTO, GRPO and RLOO the adapter that the policy starts with.

For any model but a `PeftModel`, those trainers load the reference anew by the model's name, which is the bare base.
They have no hook for that. But each then tags the model, before it computes anything with the reference.
"""

import inspect
from typing import Any

import torch
from torch import nn

from peft_kernels.checkpoint import loading, other_heads, saving
from peft_kernels.models.adapters.registry import adapted_models, base_parameters, containers
from peft_kernels.models.patch.state import STATE, locked
from peft_kernels.models.spec.model_spec import ModelSpec


def _calling_trainer(model: nn.Module) -> tuple[Any, bool]:
    """TRL's trainer that is being made for this model, if any, and whether its caller gave it a reference."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == "__init__" and frame.f_globals.get("__name__", "").startswith("trl."):
            trainer = frame.f_locals.get("self")
            if getattr(trainer, "model", None) is model:
                return trainer, frame.f_locals.get("ref_model") is not None
        frame = frame.f_back
    return None, False


def _copy_adapter(model: Any, reference: Any) -> None:
    try:
        saved, _ = saving.active_adapter(ModelSpec(model))
        with locked(reference):
            spec = ModelSpec.for_adapting(reference)
            loading.put(spec, other_heads.fitted(saved, spec, True), saved.name, STATE[model].options)
    except ValueError as error:
        raise ValueError(
            f"TRL loaded {model.config.name_or_path} as the reference, and that cannot be made to equal the model "
            f"({error}); give the trainer pk.to_peft(model), or a ref_model"
        ) from error
    reference.requires_grad_(False)


def _share_frozen(model: nn.Module, reference: nn.Module) -> None:
    """So that the second copy of the base is freed."""
    theirs = base_parameters(reference)
    for key, own in base_parameters(model).items():
        other = theirs.get(key)
        if type(own) is not nn.Parameter or type(other) is not nn.Parameter or own.requires_grad or own.is_meta:
            continue
        if (own.dtype, own.device) == (other.dtype, other.device) and torch.equal(own, other):
            other.data = own.data


def _disable_dropout(model: nn.Module) -> None:
    """TRL looks for `nn.Dropout` modules, and an adapter's dropout is part of its kernel."""
    added: list[Any] = [module for _, _, named in containers(model) for module in named.modules()]
    for module in added:
        if isinstance(getattr(module, "dropout", None), float):
            module.dropout = 0.0


def add_model_tags(model: Any, tags: list[str] | str) -> None:
    type(model).add_model_tags(model, tags)
    trainer, has_own_reference = _calling_trainer(model)
    if trainer is None:
        return
    reference, arguments = getattr(trainer, "ref_model", None), trainer.args
    if isinstance(reference, nn.Module) and not has_own_reference and not adapted_models(reference):
        _copy_adapter(model, reference)
        # Sharding and syncing both write to the reference's weights.
        if not (trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled or getattr(arguments, "sync_ref_model", False)):
            _share_frozen(model, reference)
    if getattr(arguments, "disable_dropout", False):
        for part in filter(None, (model, reference)):
            _disable_dropout(part)
