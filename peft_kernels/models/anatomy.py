"""Reading a model through its family's entry."""

import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import nn
from transformers import PreTrainedModel

from peft_kernels.models.families import FAMILIES, Stack, SubLayer


def find_module(module: nn.Module, path: str) -> nn.Module | None:
    try:
        return module.get_submodule(path)
    except AttributeError:
        return None


class FoundStack(NamedTuple):
    model_type: str
    module: nn.Module
    sublayers: list[tuple[nn.Module, SubLayer]]  # each one that the model has, with its layer
    entry: Stack

    @property
    def layers(self) -> dict[nn.Module, list[SubLayer]]:
        layers: dict[nn.Module, list[SubLayer]] = {}
        for layer, sublayer in self.sublayers:
            layers.setdefault(layer, []).append(sublayer)
        return layers

    @property
    def is_causal(self) -> bool:
        return any(getattr(attention, "is_causal", False) for attention, _ in self.modules("self"))

    @property
    def is_adapted(self) -> bool:
        return hasattr(self.module, "adaptation")

    def modules(self, *kinds: str) -> Iterator[tuple[Any, SubLayer]]:
        return ((layer.get_submodule(s.path), s) for layer, s in self.sublayers if s.kind in kinds)


def _found(model_type: str, module: nn.Module | None, stack: Stack) -> FoundStack | None:
    layers = None if module is None else find_module(module, stack.layers)
    if module is None or layers is None:
        return None
    sublayers = [
        (layer, s) for layer in layers.children() for s in stack.sublayers if find_module(layer, s.path) is not None
    ]
    return FoundStack(model_type, module, sublayers, stack)


def find_stacks(model: nn.Module) -> list[FoundStack]:
    """The stacks of every part of the model whose family is known."""
    stacks: dict[nn.Module, FoundStack] = {}
    for part in model.modules():
        if isinstance(part, PreTrainedModel) and part not in stacks and (name := part.config.model_type) in FAMILIES:
            entries = FAMILIES[name].stacks
            found = [_found(name, find_module(part.base_model, entry.path), entry) for entry in entries]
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
        self.stacks = [stack for stack in find_stacks(model) if stack.model_type == model.config.model_type]
        if not self.stacks:
            raise ValueError(next(iter(misplaced(model, self.stacks).values())))

    def kv_shape(self, attention: nn.Module) -> tuple[int, int]:
        return operator.attrgetter(str(self.family.kv_heads), str(self.family.head_size))(attention)

    def task_head(self) -> list[nn.Module]:
        """The modules with parameters of their own that belong neither to the base model nor to the LM head."""

        def parameters_at(*paths: str) -> set[nn.Parameter]:
            return {p for path in paths if (m := find_module(self.model, path)) is not None for p in m.parameters()}

        frozen = set(self.model.base_model.parameters()) | parameters_at(*self.family.lm_head)
        frozen -= parameters_at(*self.family.task_heads)
        return [m for m in self.model.modules() if not frozen.issuperset(m.parameters(recurse=False))]


def adapted_parts(model: nn.Module) -> list[Anatomy]:
    """The outermost transformers models in `model` that have been adapted."""
    known = isinstance(model, PreTrainedModel) and model.config.model_type in FAMILIES
    if known and any(stack.is_adapted for stack in find_stacks(model)):
        return [Anatomy(model)]
    return [part for child in model.children() for part in adapted_parts(child)]
