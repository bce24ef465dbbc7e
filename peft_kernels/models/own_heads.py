"""Each adapter's own task head and pooler. The active one's lie in the model's modules, and the others' beside them."""

from typing import Any

import torch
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


def remember_base(anatomy: Anatomy) -> None:
    """Before the first adapter trains or loads them."""
    model, added = anatomy.model, added_parameters(anatomy.model)
    poolers = [m for path, m in model.named_modules() if is_pooler(path) and not added.issuperset(_own(m).values())]
    for module in (*anatomy.task_head(), *poolers):
        HELD.change(module, base_head={name: parameter.detach().clone() for name, parameter in _own(module).items()})
    HELD.change(model, spare_labels={None: _labels(model)})


def _fresh(module: Any) -> dict[str, nn.Parameter]:
    return {
        name: nn.Parameter(module.base_head[name].to(like, copy=True), like.requires_grad)
        for name, like in _own(module).items()
    }


def switch(model: Any, old: str, new: str) -> None:
    """A new adapter starts from the base's. The parameters stay the same objects, for an optimiser's sake."""
    for module in holders(model):
        if "spare_heads" not in module._modules:
            HELD.change(module, spare_heads=Named())
        spares = module.spare_heads
        incoming = _own(spares.pop(new)) if new in spares else _fresh(module)
        spares[old] = _Spare(_own(module))
        for name, parameter in incoming.items():
            setattr(module, name, parameter)
    model.spare_labels[old] = _labels(model)
    model.config.update(model.spare_labels.get(new, model.spare_labels[None]))


def forget(model: Any, name: str) -> None:
    for module in holders(model):
        del module.spare_heads[name]
    model.spare_labels.pop(name)


@torch.no_grad()
def restore_base(model: Any) -> None:
    for module in holders(model):
        for name, parameter in _own(module).items():
            parameter.copy_(module.base_head[name])
    model.config.update(model.spare_labels[None])


def mix(module: Any, args: tuple[Tensor], output: Tensor) -> Tensor | None:
    """A hook: in a mixed batch, each row gets its own adapter's layer."""
    if not isinstance(mixture := frame.outside, Mixture):
        return None
    if not isinstance(module, nn.Linear):
        raise ValueError(f"the task head holds a {type(module).__name__}, and rows can differ in linear layers only")
    spares, x = getattr(module, "spare_heads", {}), args[0]
    weights = [_own(spares[name] if name in spares else module) for name in mixture.names]
    y = mixture.linear(x, [*weights, module.base_head])  # type: ignore[list-item]
    return mixture.update(module.lora, x, y) if hasattr(module, "lora") else y  # type: ignore[arg-type]
