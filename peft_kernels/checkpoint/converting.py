"""`to_peft`: handing a model's LoRAs over to peft, for the trainers that look for a `PeftModel`."""

import contextlib
import dataclasses
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from peft_kernels.checkpoint import files, loading, saving
from peft_kernels.checkpoint.peft_export import NotForPeft
from peft_kernels.checkpoint.saved import Saved
from peft_kernels.models.adapters import lifecycle, task_heads
from peft_kernels.models.adapters.registry import adapted_models, base_modules
from peft_kernels.models.fuse import fuse
from peft_kernels.models.patch.state import STATE, locked, records
from peft_kernels.models.patch.torch_compat import children, is_sharded
from peft_kernels.models.peft_compat import check_module
from peft_kernels.models.spec.model_spec import ModelSpec


class _Adapter(NamedTuple):
    saved: Saved
    content: dict[str, Any]  # peft's two files
    dropouts: dict[str, float]  # by path, since peft's configuration has one rate
    notes: list[str]  # for the caller


def _adapter(model: Any, name: str) -> _Adapter:
    with saving.switched_to(model, name):
        saved, _ = saving.active_adapter(spec := ModelSpec(model))
        merged = saved.frozen.intersection(getattr(model, "changed_weights", ()))
        own = {key: tensor for key, tensor in saved.tensors.items() if key not in merged}
        try:
            content = saving.for_peft(spec, dataclasses.replace(saved, tensors=own))
            if any(getattr(method, "scale", None) == "learned" for method in saved.methods):
                raise NotForPeft("its scale is learned")
        except NotForPeft as error:
            raise ValueError(f"peft cannot hold the adapter {name!r}: {error}") from None
        notes = ["an adapter was merged into the base model, and peft will not save that"] if merged else []
        for key in lifecycle.own_changes(model, model.adapter_record)[:1]:
            notes.append(f"the adapter has changed {key} in place, so peft's disable_adapter cannot restore that")
    hosts: dict[str, Any] = {path: m for m, path in spec.paths.items() if name in getattr(m, "lora", ())}
    return _Adapter(saved, content, {path: host.lora[name].dropout for path, host in hosts.items()}, notes)


@contextlib.contextmanager
def _undone_on_failure(model: nn.Module) -> Iterator[None]:
    """peft replaces modules one by one, adds attributes to the model, and freezes it."""
    parts, attributes = {module: dict(children(module)) for module in model.modules()}, set(vars(model))
    trains = {parameter: parameter.requires_grad for parameter in model.parameters()}
    try:
        yield
    except BaseException:
        for module, own in parts.items():
            children(module).update(own)
        for name in set(vars(model)) - attributes:
            delattr(model, name)
        for parameter, flag in trains.items():
            parameter.requires_grad_(flag)
        raise


def _wrapped(model: Any, adapters: dict[str, _Adapter], active: str) -> Any:
    import peft

    tuned: Any = None
    for name, adapter in adapters.items():
        config = peft.LoraConfig(**adapter.content[files.PEFT_CONFIG] | {"inference_mode": False})
        if tuned is None:
            tuned = peft.get_peft_model(model, config, name)
        else:
            tuned.add_adapter(name, config)
        result: Any = peft.set_peft_model_state_dict(tuned, dict(adapter.content[files.PEFT_WEIGHTS]), name)
        if result.unexpected_keys:
            raise ValueError(f"peft has no place for the adapter's {result.unexpected_keys[0]}")
        for path, rate in adapter.dropouts.items():
            if rate != config.lora_dropout and path in tuned.base_model.targeted_module_names:
                model.get_submodule(path).lora_dropout[name].p = rate
    tuned.set_adapter(active)
    return tuned


def to_peft(model: nn.Module) -> Any:
    """Turn an adapted model's LoRA or DoRA into peft's, and return the `PeftModel`, fused and ready to train.

    Like `get_peft_model`, this changes the model in place and wraps it, so no weight of the base is copied. A model's
    only adapter is named "default", and several keep their names. A call that fails leaves the adapters as they were.
    """
    try:
        import peft
    except ImportError as error:
        raise ImportError("to_peft needs peft: pip install 'peft-kernels[peft]'") from error
    check_module(model)
    if isinstance(model, peft.PeftModel) and not adapted_models(model):
        return model
    adapted = saving.the_adapted(model, "convert", "unload first")
    if not records(model) or any(map(is_sharded, base_modules(model))):
        raise ValueError("the model is wrapped, compiled or sharded; call to_peft before that")
    with locked(adapted):
        options, active, training = STATE[adapted].options, adapted.adapter_record.name, adapted.training
        adapters = {name: _adapter(adapted, name) for name in list(records(adapted))}
        named = adapters if len(adapters) > 1 else {"default": adapters[active]}
        task_heads.restore_base(ModelSpec(adapted))  # peft keeps it beside the adapters' heads
        lifecycle.clear(adapted)
        try:
            with _undone_on_failure(adapted), torch.random.fork_rng([]):
                tuned = _wrapped(adapted, named, active if len(adapters) > 1 else "default")
        except BaseException:
            for name, adapter in adapters.items():
                loading.put(ModelSpec(adapted), adapter.saved, name, options, check_base=False)
            lifecycle.switch(adapted, active)
            saving.attach(adapted)
            raise
        adapted.config.update(loading.labels_of(adapters[active].saved))
        fuse(tuned.train(training), **dataclasses.asdict(options))
    for note in dict.fromkeys(note for adapter in adapters.values() for note in adapter.notes):
        warnings.warn(note, stacklevel=2)
    return tuned
