"""The adapters that a model has: adding one to them, switching, and taking them out."""

import functools
from typing import Any

from peft_kernels.models import call_state, choosing, hooks, own_heads, trimming, vocabulary, wiring
from peft_kernels.models.anatomy import Anatomy
from peft_kernels.models.attention import IMPLEMENTATION
from peft_kernels.models.changes import ADAPTED, HELD
from peft_kernels.models.configs import switch_attention
from peft_kernels.models.record import BASE, Named, Record, added_parameters
from peft_kernels.models.swapping import is_sharded


def records(model: Any) -> dict[str, Record]:
    return vars(model).get("adapter_records", {})


def _record(model: Any, name: str) -> Record:
    if not isinstance(name, str) or name not in records(model):
        raise ValueError(f"the model has no adapter {name!r}; it has {', '.join(map(repr, records(model)))}")
    return records(model)[name]


def _check_unwrapped(model: Any) -> None:
    """Wiring again needs the layers as they were."""
    layers = {layer for stack in Anatomy(model).stacks for layer in stack.layers}
    places = (place for record in records(model).values() for added in record.additions for place in added.places)
    if any(map(is_sharded, model.modules())) or any(place.layer not in layers for place in places):
        raise ValueError("the model's layers were sharded, compiled or replaced; change its adapters before that")


def own_changes(model: Any, record: Record) -> list[str]:
    """The base model's weights that are this adapter's alone, with those that the user unfroze for it."""
    shared, kept = getattr(model, "changed_weights", ()), added_parameters(model)
    kept |= {parameter for module in own_heads.holders(model) for parameter in module.parameters()}
    own = [key for key in record.changed if key not in shared and not own_heads.is_pooler(key)]
    if list(records(model)) == [record.name]:
        own += vocabulary.trained_rows(model)
        own += [key for key, parameter in model.named_parameters() if parameter.requires_grad and parameter not in kept]
    return ["the whole backbone"] if record.trains_backbone else own


def check_room(model: Any, record: Record) -> None:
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


def _obstacles(model: Any) -> dict[str, str | None]:
    """For each adapter, and for the base where it has one: why a row of a mixed batch cannot have it."""
    found: dict[str, str | None] = dict.fromkeys(records(model))
    for name, record in records(model).items():
        if record.unmixable:
            found[name] = f"the adapter {name!r} has {record.unmixable}, which cannot be mixed with others in a batch"
    if changes := own_changes(model, model.adapter_record):
        found[BASE] = f"the adapter has changed {changes[0]}, so no row can have the base model"
    return found


def _activate(model: Any, record: Record) -> None:
    HELD.change(model, adapter_record=record)
    for module in model.modules():
        if isinstance(module, Named):
            module._active = record.name
    for stack in Anatomy(model).stacks:
        HELD.change(stack.module, active_name=record.name)


def _wire(model: Any, options: trimming.Options) -> None:
    """For the active adapter, and for all that a batch can mix."""
    trimming.untrim(model)
    ADAPTED.undo(model)
    anatomy, own, obstacles = Anatomy(model), model.adapter_record, _obstacles(model)
    running = {name: r.additions for name, r in records(model).items() if r is own or not r.unmixable}
    wiring.wire_matrices([addition for additions in running.values() for addition in additions])
    for stack in anatomy.stacks:
        wiring.wire(anatomy, stack, running, obstacles)
    for module in () if own.trains_backbone else anatomy.task_head():
        ADAPTED.change(module, module.register_forward_pre_hook(hooks.cast_input))
    for module in own_heads.holders(model):
        ADAPTED.change(module, module.register_forward_hook(own_heads.mix))
    for part in {model, model.base_model}:  # a pooler lies in the second
        entering = part.register_forward_pre_hook(choosing.enter_model, with_kwargs=True)
        leaving = part.register_forward_hook(choosing.leave_model, always_call=True)
        ADAPTED.change(part, entering, leaving, mixing_obstacles=obstacles)
    if hasattr(model, "_validate_model_kwargs"):
        generate, accept = (functools.partial(f, model) for f in (choosing.generate, choosing.accept_arguments))
        ADAPTED.change(model, generate=generate, _validate_model_kwargs=accept)
    trimming.trim(model, options)


def add(model: Any, record: Record, options: trimming.Options) -> None:
    """It becomes the active one."""
    if records(model):
        own_heads.switch(model, model.adapter_record.name, record.name)
    for host, attribute, module, method, _ in record.additions:
        if attribute not in host._modules:
            HELD.change(host, **{attribute: Named().train(host.training)})
        named = getattr(host, attribute)
        named[record.name], named._methods[record.name] = module.train(host.training), method
    HELD.change(model, adapter_records=records(model) | {record.name: record})
    _activate(model, record)
    switch_attention(model, lambda config: None if config._attn_implementation == IMPLEMENTATION else IMPLEMENTATION)
    _wire(model, options)


def switch(model: Any, name: str) -> None:
    new, old = _record(model, name), model.adapter_record
    if new is old:
        return
    if rewires := new.unmixable or old.unmixable:
        _check_unwrapped(model)
    elif any(hasattr(p, "full_tensor") for module in own_heads.holders(model) for p in module.parameters()):
        raise ValueError("the task head is sharded, and cannot be switched; choose with adapter_names")
    own_heads.switch(model, old.name, name)
    _activate(model, new)
    if rewires:
        _wire(model, model.trimming.options)


def clear(model: Any) -> None:
    """Leave a plain model. Its task head keeps its values and its float32."""
    record: Record = model.adapter_record
    trimming.untrim(model)
    ADAPTED.undo(model)
    HELD.undo(model)
    vocabulary.fold_rows(model)
    switch_attention(model, lambda config: record.attention if config._attn_implementation == IMPLEMENTATION else None)
    for module in model.modules():
        call_state.remove_replay(module)
    for key, parameter in model.named_parameters():
        parameter.requires_grad_(key not in record.frozen)


def remove(model: Any, name: str) -> None:
    record = _record(model, name)
    if changes := own_changes(model, record):
        raise ValueError(f"the adapter {name!r} has changed {changes[0]}, which cannot be undone; load the base again")
    _check_unwrapped(model)
    if len(records(model)) == 1:
        own_heads.restore_base(model)
        return clear(model)
    if record is model.adapter_record:
        switch(model, next(other for other in records(model) if other != name))
    own_heads.forget(model, name)
    for host, attribute, *_ in record.additions:
        named = getattr(host, attribute)
        del named[name], named._methods[name]
        if not named:
            HELD.drop(host, attribute)
    del model.adapter_records[name]
    return _wire(model, model.trimming.options)
