"""Reading a model through its family's entry."""

import inspect
import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import nn
from transformers import PreTrainedModel

from peft_kernels.models.families import FAMILIES, Stack, SubLayer
from peft_kernels.models.record import added_parameters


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
    def role(self) -> str:
        return "decoder" if self.is_causal else "encoder"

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

    @property
    def kinds(self) -> tuple[str, ...]:
        """Of the sub-layers that run. A decoder that was taken out of its model keeps a cross-attention for nothing."""
        crosses = len(self.stacks) > 1 or getattr(self.model.config, "add_cross_attention", False)
        return ("self", "cross", "ffn") if crosses else ("self", "ffn")

    def kv_shape(self, attention: nn.Module) -> tuple[int, int]:
        return operator.attrgetter(str(self.family.kv_heads), str(self.family.head_size))(attention)

    def embedder(self, stack: FoundStack) -> nn.Module | None:
        """The module that turns the stack's tokens into embeddings; None for images and sound."""
        inside = isinstance(stack.module, PreTrainedModel)
        owner = stack.module if inside else self.model.base_model
        return owner if "input_ids" in inspect.signature(owner.forward).parameters else None

    def _modules_at(self, paths: tuple[str, ...]) -> list[nn.Module]:
        return [m for path in paths if (top := find_module(self.model, path)) is not None for m in top.modules()]

    def lm_head(self) -> list[nn.Module]:
        return self._modules_at(self.family.lm_head)

    def task_head(self) -> list[nn.Module]:
        """The modules with parameters of their own that belong neither to the base model nor to the LM head."""
        base = {*self.model.base_model.modules(), *self.lm_head()} - set(self._modules_at(self.family.task_heads))
        others = {parameter for module in base for parameter in module.parameters(recurse=False)}
        others |= added_parameters(self.model)
        return [module for module in self.model.modules() if not others.issuperset(module.parameters(recurse=False))]
