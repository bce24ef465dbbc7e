"""Each adapter's own task head and pooler. The active one's lie in the model's modules, and the others' beside them."""

from typing import NamedTuple

from torch import Tensor, nn
from transformers import PreTrainedModel

from peft_kernels.models.adapters import mixed_batch
from peft_kernels.models.adapters.registry import BASE, AdapterRegistry, Named, base_modules, base_parameters, choice_in
from peft_kernels.models.patch import patch_set
from peft_kernels.models.patch.hf_compat import Arguments
from peft_kernels.models.patch.patch_set import Slot
from peft_kernels.models.patch.state import STATE
from peft_kernels.models.patch.torch_compat import children
from peft_kernels.models.spec.model_spec import ModelSpec

_LABELS = ("id2label", "label2id", "problem_type")


class BaseHead(NamedTuple):
    values: dict[str, Tensor]  # of the module's parameters, before the first adapter
    trains: bool
    registry: AdapterRegistry


BASE_HEAD = Slot[BaseHead]("base_head", lasting=True)


class _Spare(nn.Module):
    def __init__(self, parameters: dict[str, nn.Parameter]) -> None:
        super().__init__()
        for name, parameter in parameters.items():
            self.register_parameter(name, parameter)


def is_pooler(key: str) -> bool:
    return "pooler" in key.split(".")


def _own(module: nn.Module) -> dict[str, nn.Parameter]:
    return dict(module.named_parameters(recurse=False))


def holders(model: nn.Module) -> list[nn.Module]:
    return list(filter(BASE_HEAD.get, base_modules(model)))


def _labels(model: PreTrainedModel) -> dict[str, object]:
    return {name: getattr(model.config, name) for name in _LABELS}


def _refuse_other_active(module: nn.Module, state: dict[str, Tensor], prefix: str, *_: object) -> None:
    """The head's own keys, and its parameters' order in an optimiser, are those of the adapter that was active."""
    spares, active = children(module).get("spare_heads", ()), BASE_HEAD[module].registry.active
    if spares and any(key.startswith(f"{prefix}spare_heads.{active}.") for key in state):
        saved = [name for name in spares if not any(key.startswith(f"{prefix}spare_heads.{name}.") for key in state)]
        other = " or ".join(map(repr, saved)) or "another adapter"
        raise ValueError(f"the state was saved with {other} active, not {active!r}; call pk.set_adapter first")


def remember_base(spec: ModelSpec) -> None:
    """Before the first adapter trains or loads them."""
    registry = STATE[spec.model].registry
    for module in {*spec.task_head, *(m for m, path in spec.paths.items() if is_pooler(path) and _own(m))}:
        values = {name: parameter.detach().clone() for name, parameter in _own(module).items()}
        BASE_HEAD[module] = BaseHead(values, module in spec.task_head, registry)
        guard = module.register_load_state_dict_pre_hook(_refuse_other_active)
        patch_set.patches(module, lasting=True).handles.append(guard)
    registry.labels = {BASE: _labels(spec.model)}


def switch(model: PreTrainedModel, old: str, new: str) -> None:
    """A new adapter starts from the base's. The parameters stay the same objects, for an optimiser's sake."""
    registry = STATE[model].registry
    for module in holders(model):
        if "spare_heads" not in children(module):
            patch_set.set_lasting(module, spare_heads=Named(registry, ("", "spare_heads")))
        spares, base, own = children(children(module)["spare_heads"]), BASE_HEAD[module], _own(module)
        fresh = ((name, nn.Parameter(base.values[name].to(like, copy=True), base.trains)) for name, like in own.items())
        for name, parameter in _own(spares.pop(new)).items() if new in spares else fresh:
            setattr(module, name, parameter)
        spares[old] = _Spare(own)
        spares |= {name: spares.pop(name) for name in sorted(spares)}  # whatever the order of switching was
    registry.labels[old] = _labels(model)
    model.config.update(registry.labels.get(new, registry.labels[BASE]))


def restore_base(spec: ModelSpec) -> None:
    dtype = next(p.dtype for p in base_parameters(spec.stacks[0].module).values() if p.is_floating_point())
    for module in holders(spec.model):
        for name, parameter in _own(module).items():
            if parameter.is_floating_point():  # a quantised pooler has not changed, and must keep its bytes
                parameter.grad, parameter.data = None, BASE_HEAD[module].values[name].to(parameter.device, dtype)
    spec.model.config.update(STATE[spec.model].registry.labels[BASE])


def _cast_input(head: nn.Module, args: tuple[object, ...]) -> tuple[object, ...]:
    """A task head trains in float32 on top of a half-precision base."""
    weight = getattr(head, "weight", None)
    if not isinstance(weight, Tensor) or not weight.is_floating_point():  # a quantised layer casts for itself
        return args
    return tuple(a.to(weight.dtype) if isinstance(a, Tensor) and a.is_floating_point() else a for a in args)


def _as_base(module: nn.Module, args: tuple[Tensor], kwargs: Arguments) -> Tensor | None:
    """On a shallow copy, since other threads go on calling the module."""
    own = _own(module)
    if not all(parameter.is_floating_point() for parameter in own.values()):  # quantised, and so never trained
        return None
    twin = object.__new__(kind := patch_set.original_class(module))
    vars(twin).update(vars(module) | {name: BASE_HEAD[module].values[name].to(like) for name, like in own.items()})
    return kind.forward(twin, *args, **kwargs)


def _mix(module: nn.Module, args: tuple[Tensor], kwargs: Arguments, output: Tensor) -> Tensor | None:
    """In a mixed batch, each row gets its own adapter's layer. With no adapter, all get the base's."""
    if not isinstance(batch := choice_in(BASE_HEAD[module].registry), mixed_batch.MixedBatch):
        return _as_base(module, args, kwargs) if batch == BASE else None
    if not isinstance(module, nn.Linear):
        raise ValueError(f"the task head holds a {type(module).__name__}, and rows can differ in linear layers only")
    spares = children(module.get_submodule("spare_heads")) if "spare_heads" in children(module) else {}
    weights = [_own(spares.get(name, module)) for name in batch.names]
    return mixed_batch.update(module, "lora", args[0], batch.linear(args[0], [*weights, BASE_HEAD[module].values]))


def patch(spec: ModelSpec) -> None:
    for module in () if spec.model.adapter_record.trains_backbone else spec.task_head:
        patch_set.pre_hook(module, _cast_input)
    for module in holders(spec.model):
        patch_set.post_hook(module, _mix, with_kwargs=True)
