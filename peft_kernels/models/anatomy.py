"""Reading a model through its family's entry."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import nn
from transformers import PreTrainedModel

from peft_kernels.models.families import FAMILIES, Stack, SubLayer


def _at(module: nn.Module, path: str) -> nn.Module | None:
    try:
        return module.get_submodule(path)
    except AttributeError:
        return None


class FoundStack(NamedTuple):
    model_type: str
    module: nn.Module
    sublayers: list[tuple[nn.Module, SubLayer]]  # each one that the model has, with its layer

    @property
    def is_adapted(self) -> bool:
        return hasattr(self.module, "adaptation")

    def modules(self, *kinds: str) -> Iterator[tuple[Any, SubLayer]]:
        return ((layer.get_submodule(s.path), s) for layer, s in self.sublayers if s.kind in kinds)


def _found(model_type: str, module: nn.Module | None, stack: Stack) -> FoundStack | None:
    layers = None if module is None else _at(module, stack.layers)
    if module is None or layers is None:
        return None
    sublayers = [(layer, s) for layer in layers.children() for s in stack.sublayers if _at(layer, s.path) is not None]
    return FoundStack(model_type, module, sublayers)


def find_stacks(model: nn.Module) -> list[FoundStack]:
    """The stacks of every part of the model whose family is known."""
    stacks: dict[nn.Module, FoundStack] = {}
    for part in model.modules():
        if isinstance(part, PreTrainedModel) and part not in stacks and (name := part.config.model_type) in FAMILIES:
            entries = FAMILIES[name].stacks
            found = [_found(name, _at(part.base_model, entry.path), entry) for entry in entries]
            if not any(found):  # an encoder or a decoder, taken out of its model
                found = [_found(name, part, entries[-1])]
            stacks |= {stack.module: stack for stack in found if stack and stack.sublayers}
    return list(stacks.values())


def misplaced(model: nn.Module, stacks: list[FoundStack]) -> dict[nn.Module, str]:
    """The parts that are of a known family by name but not by build, with what they lack."""
    reasons = {}
    for part in model.modules():
        name = part.config.model_type if isinstance(part, PreTrainedModel) else None
        if name in FAMILIES and all(stack.model_type != name for stack in stacks):
            paths = (
                ".".join(filter(None, (e.path, e.layers, "*", e.sublayers[0].path))) for e in FAMILIES[name].stacks
            )
            reasons[name] = part, f"{type(part).__name__} has no {' or '.join(paths)}, which the family {name!r} names"
    return dict(reasons.values())


class Anatomy:
    """A model that `adapt` takes."""

    def __init__(self, model: Any) -> None:
        if not isinstance(model, PreTrainedModel):
            raise TypeError(f"model must be a transformers PreTrainedModel, not {type(model).__name__}")
        supported = [name for name, family in FAMILIES.items() if family.adaptable]
        if model.config.model_type not in supported:
            raise ValueError(
                f"{type(model).__name__} is of the family {model.config.model_type!r}; "
                f"the families that adapt supports are {', '.join(supported)}"
            )
        self.model, self.family = model, FAMILIES[model.config.model_type]
        name, entry = model.config.model_type, self.family.stacks[0]
        found = _found(name, _at(model.base_model, entry.path), entry)
        if found is None:
            raise ValueError(f"the base model of {type(model).__name__} has no {entry.path}.{entry.layers}")
        _, self.stack, self.sublayers = found

    def kv_shape(self, attention: nn.Module) -> tuple[int, int]:
        return getattr(attention, str(self.family.kv_heads)), getattr(attention, str(self.family.head_size))

    def task_head(self) -> list[nn.Module]:
        """The modules with parameters of their own that belong neither to the base model nor to the LM head."""
        modules = dict(self.model.named_modules())
        frozen = [self.model.base_model, *([modules[self.family.lm_head]] if self.family.lm_head in modules else [])]
        frozen_ids = {id(parameter) for module in frozen for parameter in module.parameters()}
        return [m for m in modules.values() if any(id(p) not in frozen_ids for p in m.parameters(recurse=False))]
