"""Each adapter's own task head and pooler. The active one's lie in the model's modules, and the others' beside them."""

from typing import Any

from torch import Tensor, nn

from peft_kernels.models.anatomy import Anatomy
from peft_kernels.models.call_state import frame
from peft_kernels.models.changes import HELD
from peft_kernels.models.mixture import Mixture
from peft_kernels.models.record import Named, added_parameters

_LABELS = ("id2label", "label2id", "problem_type")


class _Spare(nn.Module):
    def __init__(self, parameters: dict[str, nn.Parameter]) -> None:
        super().__init__()
        for name, parameter in parameters.items():
            self.register_parameter(name, parameter)


def is_pooler(key: str) -> bool:
    return "pooler" in key.split(".")


def _own(module: nn.Module) -> dict[str, nn.Parameter]:
    return dict(module.named_parameters(recurse=False))


def holders(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if "base_head" in vars(module)]


def _labels(model: Any) -> dict[str, Any]:
    return {name: getattr(model.config, name) for name in _LABELS}


def _refuse_other_active(module: Any, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    """The head's own keys, and its parameters' order in an optimiser, are those of the adapter that was active."""
    spares = getattr(module, "spare_heads", None)
    if spares is not None and any(key.startswith(f"{prefix}spare_heads.{spares._active}.") for key in state):
        saved = [name for name in spares if not any(key.startswith(f"{prefix}spare_heads.{name}.") for key in state)]
        other = " or ".join(map(repr, saved)) or "another adapter"
        raise ValueError(f"the state was saved with {other} active, not {spares._active!r}; call pk.set_adapter first")


def remember_base(anatomy: Anatomy) -> None:
    """Before the first adapter trains or loads them."""
    model, added, head = anatomy.model, added_parameters(anatomy.model), anatomy.task_head()
    poolers = [m for path, m in model.named_modules() if is_pooler(path) and not added.issuperset(_own(m).values())]
    for module in (*head, *poolers):
        values = {name: parameter.detach().clone() for name, parameter in _own(module).items()}
        guard = module.register_load_state_dict_pre_hook(_refuse_other_active)
        HELD.change(module, guard, base_head=values, head_trains=module in head)
    HELD.change(model, spare_labels={None: _labels(model)})


def _fresh(module: Any) -> dict[str, nn.Parameter]:
    values = {name: module.base_head[name].to(like, copy=True) for name, like in _own(module).items()}
    return {name: nn.Parameter(value, module.head_trains) for name, value in values.items()}


def switch(model: Any, old: str, new: str) -> None:
    """A new adapter starts from the base's. The parameters stay the same objects, for an optimiser's sake."""
    for module in holders(model):
        if "spare_heads" not in module._modules:
            HELD.change(module, spare_heads=Named())
        spares = module.spare_heads
        incoming = _own(spares.pop(new)) if new in spares else _fresh(module)
        spares[old] = _Spare(_own(module))
        for name in sorted(spares):  # whatever the order of switching was
            spares[name] = spares.pop(name)
        for name, parameter in incoming.items():
            setattr(module, name, parameter)
    model.spare_labels[old] = _labels(model)
    model.config.update(model.spare_labels.get(new, model.spare_labels[None]))


def forget(model: Any, name: str) -> None:
    for module in holders(model):
        del module.spare_heads[name]
    model.spare_labels.pop(name)


def restore_base(model: Any) -> None:
    added, stack = added_parameters(model), Anatomy(model).stacks[0].module
    dtype = next(p.dtype for p in stack.parameters() if p.is_floating_point() and p not in added)
    for module in holders(model):
        for name, parameter in _own(module).items():
            parameter.grad, parameter.data = None, module.base_head[name].to(parameter.device, dtype)
    model.config.update(model.spare_labels[None])


def mix(module: Any, args: tuple[Tensor], output: Tensor) -> Tensor | None:
    """A hook: in a mixed batch, each row gets its own adapter's layer."""
    if not isinstance(mixture := frame.outside, Mixture):
        return None
    if not isinstance(module, nn.Linear):
        raise ValueError(f"the task head holds a {type(module).__name__}, and rows can differ in linear layers only")
    spares, x = dict(getattr(module, "spare_heads", {})), args[0]
    weights = [_own(spares.get(name, module)) for name in mixture.names]
    y = mixture.linear(x, [*weights, module.base_head])  # type: ignore[list-item]
    return mixture.update(module.lora, x, y) if hasattr(module, "lora") else y  # type: ignore[arg-type]
