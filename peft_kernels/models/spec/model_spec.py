"""`ModelSpec`: a model's stacks, layers and heads, found through its family's entry."""

import functools
import inspect
import operator
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers import PreTrainedModel

from peft_kernels.models.adapters.registry import base_modules
from peft_kernels.models.patch import torch_compat
from peft_kernels.models.patch.hf_compat import Arguments
from peft_kernels.models.spec.families import FAMILIES, Stack, SubLayer

_signature = functools.cache(inspect.signature)


def find_module(module: nn.Module, path: str) -> Any:
    try:
        return module.get_submodule(path)
    except AttributeError:
        return None


@torch.compiler.assume_constant_result
def parameters_of(kind: type[nn.Module]) -> tuple[str, ...]:
    """The names that its `forward` takes."""
    return tuple(_signature(kind.forward).parameters)[1:]


def by_name(module: nn.Module, args: tuple[object, ...], kwargs: Arguments) -> Arguments:
    return {**dict(zip(parameters_of(type(module)), args, strict=False)), **kwargs} if args else dict(kwargs)


class Place(NamedTuple):
    """One sub-layer of a model."""

    position: int  # of the layer
    layer: nn.Module
    sublayer: SubLayer

    def at(self, path: str | None) -> Any:
        return self.layer.get_submodule(str(path))

    @property
    def module(self) -> Any:
        return self.at(self.sublayer.path)

    @property
    def inputs(self) -> list[str]:
        return [path for path in self.sublayer.inputs if find_module(self.layer, path) is not None]

    @property
    def matrices(self) -> list[nn.Module]:
        return [self.at(path) for path in (*self.inputs, self.sublayer.output)]


class StackSpec(NamedTuple):
    module: PreTrainedModel | nn.Module
    entry: Stack
    layers: list[nn.Module]
    places: list[Place]

    @property
    def attentions(self) -> list[Place]:
        return [place for place in self.places if place.sublayer.kind != "ffn"]

    @property
    def is_causal(self) -> bool:
        return any(getattr(p.module, "is_causal", False) for p in self.places if p.sublayer.kind == "self")

    @property
    def role(self) -> str:
        return "decoder" if self.is_causal else "encoder"


def _stack(module: nn.Module | None, entry: Stack) -> StackSpec | None:
    if module is None or (items := find_module(module, entry.layers)) is None:
        return None
    layers = [torch_compat.unwrapped(item) for item in items.children()]
    places = [Place(index, layer, sublayer) for index, layer in enumerate(layers) for sublayer in entry.sublayers]
    places = [place for place in places if find_module(place.layer, place.sublayer.path) is not None]
    return StackSpec(module, entry, layers, places) if places else None


class ModelSpec:
    """Of a model of a known family. It is made when needed, and no model holds one."""

    def __init__(self, model: PreTrainedModel) -> None:
        self.model, self.family = model, FAMILIES[model.config.model_type]
        entries = self.family.stacks
        found = [_stack(find_module(model.base_model, entry.path), entry) for entry in entries]
        if not any(found):  # an encoder or a decoder, taken out of its model
            found = [_stack(model, entries[-1])]
        self.stacks = [stack for stack in found if stack]

    @classmethod
    def for_adapting(cls, model: PreTrainedModel) -> "ModelSpec":
        if not isinstance(model, PreTrainedModel):
            raise TypeError(f"model must be a transformers PreTrainedModel, not {type(model).__name__}")
        supported = [name for name, family in FAMILIES.items() if family.adaptable]
        if model.config.model_type not in supported:
            raise ValueError(
                f"{type(model).__name__} is of the family {model.config.model_type!r}; "
                f"the families that adapt supports are {', '.join(supported)}"
            )
        if not (spec := cls(model)).stacks:
            raise ValueError(spec.mismatch)
        return spec

    @property
    def mismatch(self) -> str:
        """For a model that is of the family by name, but not by build."""
        paths = (".".join(filter(None, (e.path, e.layers, "*", e.sublayers[0].path))) for e in self.family.stacks)
        name, kind = self.model.config.model_type, type(self.model).__name__
        return f"{kind} has no {' or '.join(paths)}, which the family {name!r} names"

    @functools.cached_property
    def paths(self) -> dict[nn.Module, str]:
        return base_modules(self.model)

    @property
    def kinds(self) -> tuple[str, ...]:
        """Of the sub-layers that run. A decoder that was taken out of its model keeps a cross-attention for nothing."""
        crosses = len(self.stacks) > 1 or getattr(self.model.config, "add_cross_attention", False)
        return ("self", "cross", "ffn") if crosses else ("self", "ffn")

    @property
    def places(self) -> list[Place]:
        return [place for stack in self.stacks for place in stack.places if place.sublayer.kind in self.kinds]

    def kv_shape(self, attention: nn.Module) -> tuple[int, int]:
        return operator.attrgetter(str(self.family.kv_heads), str(self.family.head_size))(attention)

    @property
    def embedder(self) -> PreTrainedModel | None:
        """The module that turns the first stack's tokens into embeddings; None for images and sound."""
        owner = first if isinstance(first := self.stacks[0].module, PreTrainedModel) else self.model.base_model
        return owner if "input_ids" in parameters_of(type(owner)) else None

    def _modules_at(self, paths: tuple[str, ...]) -> list[nn.Module]:
        return [m for path in paths if (top := find_module(self.model, path)) is not None for m in base_modules(top)]

    @property
    def lm_head(self) -> list[nn.Module]:
        return self._modules_at(self.family.lm_head)

    @functools.cached_property
    def task_head(self) -> list[nn.Module]:
        """The modules with parameters of their own that belong neither to the base model nor to the LM head."""
        base = {*base_modules(self.model.base_model), *self.lm_head} - set(self._modules_at(self.family.task_heads))
        others = {parameter for module in base for parameter in torch_compat.own_tensors(module)[0].values()}
        return [m for m in self.paths if m not in base and not others.issuperset(m.parameters(recurse=False))]


def find_specs(root: nn.Module) -> list[ModelSpec]:
    """Of each outermost model of a known family in it. One that is not built as its family says has no stacks."""
    found, taken = list[ModelSpec](), set[nn.Module]()
    for part in base_modules(root):
        if isinstance(part, PreTrainedModel) and part not in taken and part.config.model_type in FAMILIES:
            found.append(spec := ModelSpec(part))
            taken.update(spec.paths if spec.stacks else ())
    built = {spec.model.config.model_type for spec in found if spec.stacks}
    return [spec for spec in found if spec.stacks or spec.model.config.model_type not in built]
