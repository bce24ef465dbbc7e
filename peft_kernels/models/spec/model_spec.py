"""`ModelSpec`: a model's stacks, layers and heads, found through its family's entry or by discovery."""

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
from peft_kernels.models.patch.state import STATE
from peft_kernels.models.spec import user_code
from peft_kernels.models.spec.discovery.family import discover
from peft_kernels.models.spec.families import BUILT_IN, FAMILIES, Family, Stack, SubLayer
from peft_kernels.models.spec.found import FoundFamily, FoundStack, FoundSubLayer, Heads, Layout, heads_of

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
        return [self.at(path) for path in (*self.inputs, self.sublayer.output) if path is not None]

    @property
    def heads(self) -> Heads:
        return heads_of(self.sublayer)


class StackSpec(NamedTuple):
    module: PreTrainedModel | nn.Module
    entry: Stack
    layers: list[nn.Module]
    places: list[Place]

    @property
    def attentions(self) -> list[Place]:
        return [place for place in self.places if place.sublayer.kind != "ffn"]

    @property
    def layouts(self) -> tuple[Layout, ...]:
        """By layer, where it was discovered."""
        return self.entry.layouts if isinstance(self.entry, FoundStack) else ()

    @property
    def at_interface(self) -> list[Place]:
        """The attentions that call transformers' `AttentionInterface`."""
        return [place for place in self.attentions if place.heads.interface]

    @property
    def is_causal(self) -> bool:
        if isinstance(self.entry, FoundStack):
            return self.entry.causal
        return any(getattr(p.module, "is_causal", False) for p in self.places if p.sublayer.kind == "self")

    @property
    def role(self) -> str:
        return "decoder" if self.is_causal else "encoder"


def _stack(module: nn.Module | None, entry: Stack) -> StackSpec | None:
    if module is None or (items := find_module(module, entry.layers)) is None:
        return None
    layers = [torch_compat.unwrapped(item) for item in items.children()]
    if isinstance(entry, FoundStack):
        found = enumerate(zip(layers, entry.layouts, strict=False))
        places = [Place(index, layer, sublayer) for index, (layer, own) in found for sublayer in own.sublayers]
        return StackSpec(module, entry, layers, places)
    places = [Place(index, layer, sublayer) for index, layer in enumerate(layers) for sublayer in entry.sublayers]
    places = [place for place in places if find_module(place.layer, place.sublayer.path) is not None]
    return StackSpec(module, entry, layers, places) if places else None


def _stacks(model: PreTrainedModel, family: Family) -> list[StackSpec]:
    found = [_stack(find_module(model.base_model, entry.path), entry) for entry in family.stacks]
    if not any(found):  # an encoder or a decoder, taken out of its model
        found = [_stack(model, family.stacks[-1])]
    return [stack for stack in found if stack]


def lacks_matrices(model: PreTrainedModel) -> bool:
    """Whether a user has registered a family for it whose sub-layers it has, but not their matrices."""
    family = FAMILIES.get(name := model.config.model_type)
    if family is None or family is BUILT_IN.get(name) or not family.adaptable:
        return False
    places = (place for stack in _stacks(model, family) for place in stack.places)
    return any(not p.inputs or find_module(p.layer, str(p.sublayer.output)) is None for p in places)


def _family(model: PreTrainedModel) -> Family | str:
    """Or why there is none. An adapter's modules lie where discovery once found room for them, so that stays."""
    state, family = STATE.get(model), FAMILIES.get(model.config.model_type)
    if state is not None and state.family is not None and state.registry.records:
        return state.family
    if state is not None and isinstance(state.family, FoundFamily):
        resized = state.fused and any(len(own.layers) != len(own.layouts) for own in _stacks(model, state.family))
        if not resized and (family is None or lacks_matrices(model)):
            return state.family
    return discover(model) if family is None or lacks_matrices(model) else family


class ModelSpec:
    """It is made when needed, and no model holds one. Without stacks, `mismatch` says why."""

    def __init__(self, model: PreTrainedModel, family: Family | None = None) -> None:
        found = family or _family(model)
        self.model, self.undiscovered = model, found if isinstance(found, str) else None
        self.family = FAMILIES["llama"] if isinstance(found, str) else found
        self.stacks = [] if isinstance(found, str) else _stacks(model, found)
        self.is_discovered = isinstance(found, FoundFamily)

    @classmethod
    def for_adapting(cls, model: PreTrainedModel) -> "ModelSpec":
        if not isinstance(model, PreTrainedModel):
            raise TypeError(f"model must be a transformers PreTrainedModel, not {type(model).__name__}")
        if not (spec := cls(model)).stacks:
            raise ValueError(spec.mismatch)
        if not spec.family.adaptable:
            raise ValueError(
                f"the family {model.config.model_type!r} was registered without its sub-layers' matrices, "
                "which adapt needs; name them, or leave the family to discovery"
            )
        return spec

    @property
    def mismatch(self) -> str:
        if self.undiscovered is not None:
            return f"the layers of {type(self.model).__name__} were not found: {self.undiscovered}"
        paths = (".".join(filter(None, (e.path, e.layers, "*", e.sublayers[0].path))) for e in self.family.stacks)
        name, kind = self.model.config.model_type, type(self.model).__name__
        return f"{kind} has no {' or '.join(paths)}, which the family {name!r} names"

    @functools.cached_property
    def paths(self) -> dict[nn.Module, str]:
        return base_modules(self.model)

    @property
    def kinds(self) -> tuple[str, ...]:
        """Of the sub-layers that run. A decoder that was taken out of its model keeps a cross-attention for nothing."""
        crosses = self.is_discovered or len(self.stacks) > 1 or getattr(self.model.config, "add_cross_attention", False)
        return ("self", "cross", "ffn") if crosses else ("self", "ffn")

    @property
    def places(self) -> list[Place]:
        return [place for stack in self.stacks for place in stack.places if place.sublayer.kind in self.kinds]

    def kv_shape(self, place: Place) -> tuple[int, int]:
        names = str(self.family.kv_heads), str(self.family.head_size)
        return place.heads.shape or operator.attrgetter(*names)(place.module)

    def width(self, place: Place | None = None) -> int:
        """Of a sub-layer's input and result, or else of the first stack's hidden states."""
        if place is not None and isinstance(place.sublayer, FoundSubLayer):
            return place.sublayer.width
        entry = self.stacks[0].entry
        return entry.width if isinstance(entry, FoundStack) else self.model.config.hidden_size

    def matrices(self, stack: StackSpec, unordered: bool = False) -> list[tuple[int, nn.Module]]:
        """A discovered stack's linear layers, or the unordered ones of them, each with the index of its layer."""
        found = []
        for path, layouts in (stack.entry.layers, stack.layouts), *getattr(stack.entry, "beside", ()):
            layers = map(torch_compat.unwrapped, stack.module.get_submodule(path).children())
            for index, (layer, own) in enumerate(zip(layers, layouts, strict=False)):
                found += [(index, layer.get_submodule(at)) for at in (own.unordered if unordered else own.matrices)]
        return found

    @property
    def unordered(self) -> set[nn.Module]:
        """The linear layers whose input does not keep the batch's rows apart."""
        return {matrix for stack in self.stacks for _, matrix in self.matrices(stack, unordered=True)}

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


def _outermost(model: PreTrainedModel) -> ModelSpec | None:
    """None for a model that is better taken part by part, as one that joins a ViT to a GPT-2 is."""
    parts = [part for part in base_modules(model) if isinstance(part, PreTrainedModel)]
    known = [part for part in parts if part.config.model_type in FAMILIES]
    if model in known or STATE.get(model):
        return ModelSpec(model)
    if any(map(STATE.get, parts)) or (known and not user_code.is_library_code(type(model))):
        return None
    spec = ModelSpec(model)
    holds_stack = len(spec.stacks) == 1 and all(spec.stacks[0].layers[0] in base_modules(part) for part in known)
    return spec if holds_stack or not known else None


def find_specs(root: nn.Module) -> list[ModelSpec]:
    """Of each outermost transformers model in it whose layers are found, and of those in which none are."""
    found, taken = list[ModelSpec](), set[nn.Module]()
    for part in base_modules(root):
        if isinstance(part, PreTrainedModel) and part not in taken and (spec := _outermost(part)) is not None:
            found.append(spec)
            taken.update(spec.paths if spec.stacks else ())
    built = {spec.model.config.model_type for spec in found if spec.stacks}
    found = [spec for spec in found if spec.stacks or spec.model.config.model_type not in built]
    return [spec for spec in found if not spec.undiscovered or taken.isdisjoint(spec.paths)]
