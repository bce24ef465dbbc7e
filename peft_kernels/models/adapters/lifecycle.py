"""Adding an adapter to those that a model has, switching between them, and taking them out."""

from collections.abc import Mapping

from torch import nn
from transformers import PreTrainedModel

from peft_kernels.models import runtime
from peft_kernels.models.adapters import task_heads
from peft_kernels.models.adapters.registry import BASE, Named, Record, base_modules, base_parameters, containers
from peft_kernels.models.domain import vocabulary
from peft_kernels.models.patch import patch_set, torch_compat
from peft_kernels.models.patch.state import LAYER, STATE, records
from peft_kernels.models.spec.model_spec import ModelSpec


def _record(model: PreTrainedModel, name: str) -> Record:
    if not isinstance(name, str) or name not in records(model):
        raise ValueError(f"the model has no adapter {name!r}; it has {', '.join(map(repr, records(model)))}")
    return records(model)[name]


def _check_unwrapped(model: PreTrainedModel) -> None:
    """Patching again needs the layers as they were."""
    layers = [layer for s in ModelSpec(model).stacks for layer in s.module.get_submodule(s.entry.layers).children()]
    in_layers = (served for record in records(model).values() for _, served in record.sites.values())
    if any(map(torch_compat.is_sharded, base_modules(model))) or (not all(map(LAYER.get, layers)) and any(in_layers)):
        raise ValueError("the model's layers were sharded, compiled or replaced; change its adapters before that")


def own_changes(model: PreTrainedModel, record: Record) -> list[str]:
    """The base model's weights that are this adapter's alone, with those that the user unfroze for it."""
    shared = getattr(model, "changed_weights", ())
    own = [key for key in record.changed if key not in shared and not task_heads.is_pooler(key)]
    if len(records(model)) == 1 and record.name in records(model):
        heads = {parameter for module in task_heads.holders(model) for parameter in module.parameters()}
        own += vocabulary.trained_rows(model)
        own += [key for key, p in base_parameters(model).items() if p.requires_grad and p not in heads]
    return ["the whole backbone"] if record.trains_backbone else own


def check_room(model: PreTrainedModel, record: Record) -> None:
    if not records(model):
        return
    if record.name in records(model):
        raise ValueError(
            f"the model already has the adapter {record.name!r}; give all methods in one call, or another name"
        )
    for one in (model.adapter_record, record):
        if changes := own_changes(model, one):
            raise ValueError(f"the adapter {one.name!r} changes {changes[0]}, so it cannot share a base with another")
    _check_unwrapped(model)


def _activate(model: PreTrainedModel, record: Record) -> None:
    registry = STATE[model].registry
    if registry.active != BASE:
        task_heads.switch(model, registry.active, record.name)
    registry.active = record.name
    patch_set.set_lasting(model, adapter_record=record)


def _install(model: PreTrainedModel) -> None:
    STATE[model].registry.unmixable = found = dict[str, str | None].fromkeys(records(model))
    for name, method in ((name, record.unmixable) for name, record in records(model).items() if record.unmixable):
        found[name] = f"the adapter {name!r} has {method}, which cannot be mixed with others in a batch"
    if changes := own_changes(model, model.adapter_record):
        found[BASE] = f"the adapter has changed {changes[0]}, so no row can have the base model"
    runtime.install(model, STATE[model])


def add(model: PreTrainedModel, record: Record, modules: Mapping[tuple[str, str], tuple[nn.Module, nn.Module]]) -> None:
    """It becomes the active one. `modules` has the host and the new module for each of its sites."""
    registry = STATE[model].registry
    registry.records[record.name] = record
    for site, (host, module) in modules.items():
        if site[1] not in torch_compat.children(host):
            patch_set.set_lasting(host, **{site[1]: Named(registry, site).train(host.training)})
        torch_compat.children(host)[site[1]][record.name] = module.train(host.training)
    _activate(model, record)
    _install(model)


def switch(model: PreTrainedModel, name: str) -> None:
    new, old = _record(model, name), model.adapter_record
    if new.name == old.name:
        return
    if patches := new.unmixable or old.unmixable:  # the patches serve the active adapter, and all that can be mixed
        _check_unwrapped(model)
    elif any(hasattr(p, "full_tensor") for m in task_heads.holders(model) for p in m.parameters(recurse=False)):
        raise ValueError("the task head is sharded, and cannot be switched; choose with adapter_names")
    _activate(model, new)
    if patches:
        _install(model)


def clear(model: PreTrainedModel) -> None:
    """Leave a plain model. Its task head keeps its values and its float32."""
    frozen = STATE[model].registry.frozen
    vocabulary.fold_rows(model)
    runtime.uninstall(model)
    for key, parameter in base_parameters(model).items():
        parameter.requires_grad_(key not in frozen)


def remove(model: PreTrainedModel, name: str) -> None:
    if changes := own_changes(model, record := _record(model, name)):
        raise ValueError(f"the adapter {name!r} has changed {changes[0]}, which cannot be undone; load the base again")
    _check_unwrapped(model)
    if len(records(model)) == 1:
        task_heads.restore_base(ModelSpec(model))
        return clear(model)
    if record.name == model.adapter_record.name:
        _activate(model, next(other for other in records(model).values() if other is not record))
    for host, path, named in list(containers(model)):
        if name in named:
            del named[name]
        if not named:
            patch_set.drop_attribute(host, path.rpartition(".")[2])
    del records(model)[name], STATE[model].registry.labels[name]
    return _install(model)
