"""`Tuner`: what a method has to say to be put into a model."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import torch
from torch import nn

from peft_kernels.methods import Primitive
from peft_kernels.methods.scope import Scope
from peft_kernels.models.adapters.registry import base_modules, running
from peft_kernels.models.patch.dispatch import execution_device
from peft_kernels.models.spec.model_spec import ModelSpec, Place, StackSpec

M = TypeVar("M", bound=Primitive)


class Site(NamedTuple):
    """`make(device=..., dtype=...)` is to become `host.attribute[adapter's name]`."""

    host: nn.Module
    attribute: str
    make: Callable[..., nn.Module]
    places: tuple[Place, ...] = ()  # the sub-layers that it serves, where its patches need them

    @property
    def near(self) -> nn.Module:
        return self.places[0].layer if self.places else self.host


class Addition(NamedTuple):
    site: Site
    module: Any
    method: Primitive


class Tuner(Generic[M]):
    """A subclass is registered by being defined."""

    method: ClassVar[type[Primitive]]  # its dataclass
    form: ClassVar[str | None] = None  # for a `Delta`

    def __init_subclass__(cls) -> None:
        TUNERS.append(cls())

    def sites(self, spec: ModelSpec, method: M) -> Iterable[Site]:
        """Where its modules go. This must not touch the model."""
        raise NotImplementedError

    def patch(self, spec: ModelSpec) -> None:
        """Make the model run the modules that it has of this method, if any, through `patch/patch_set.py`."""
        raise NotImplementedError

    def check(self, spec: ModelSpec, method: M, others: Sequence[Primitive]) -> None:
        """Raise if it cannot go with the adapter's other methods."""

    def start(self, spec: ModelSpec, method: M, additions: Sequence[Addition]) -> None:
        """Give its new modules first values that depend on the model."""

    def mixes(self, method: M) -> bool:
        """Whether it can serve some rows of a batch and not others."""
        return False


TUNERS: list[Tuner[Any]] = []


def tuner_of(method: Primitive) -> Tuner[Any]:
    for tuner in reversed(TUNERS):
        if isinstance(method, tuner.method) and tuner.form in (None, getattr(method, "form", None)):
            return tuner
    raise TypeError(f"no Tuner has the method {type(method).__name__}")


def hosts(spec: ModelSpec, attribute: str) -> list[nn.Module]:
    """The modules that hold something there that a pass can choose."""
    return [module for module in spec.paths if any(running(module, attribute))]


def check_plain(spec: ModelSpec, method: object, place: Place) -> None:
    """For what only our own attention function can do."""
    if not place.heads.plain:
        how = "is no plain softmax, as with sinks" if place.heads.interface else "is computed by the model's own code"
        raise ValueError(f"{method} needs our attention kernel, but the attention of {spec.paths[place.module]} {how}")


def _covers(method: Scope, stack: StackSpec, layer: int) -> bool:
    wanted = method.scope["layers"]
    return wanted is None or layer in wanted or layer - len(stack.layers) in wanted


def all_matrices(spec: ModelSpec, method: Scope) -> list[nn.Module]:
    """Every linear layer within the method's scope. In a discovered family, some belong to no sub-layer."""
    found, wanted = places(spec, method, "all"), method.scope
    if not spec.is_discovered:
        return [matrix for place in found for matrix in place.matrices]
    left_out = (place for place in spec.places if place.sublayer.kind != "ffn" and place not in found)
    others = {module for place in left_out for module in (*base_modules(place.module), *place.matrices)}
    return [
        matrix
        for stack in spec.stacks
        for index, matrix in spec.matrices(stack)
        if stack.role in (wanted["stacks"] or [stack.role]) and matrix not in others
        if _covers(method, stack, index)
    ]


def placement(near: nn.Module) -> dict[str, Any]:
    """New parameters go where the layer's are, in float32 at least, since half precision loses small updates."""
    weight = next(near.parameters())
    device = execution_device(near) or weight.device if weight.is_meta else weight.device  # it may be offloaded
    return {"device": device, "dtype": torch.float64 if weight.dtype == torch.float64 else torch.float32}


def _check_found(spec: ModelSpec, method: Scope, site: str, stacks: list[StackSpec], found: list[Place]) -> None:
    """A layer may lack a sub-layer, as a recurrent one lacks attention. A whole model may not."""
    model, name = type(spec.model).__name__, "FFN" if site == "ffn" else site
    for path, layouts in (pair for stack in stacks for pair in getattr(stack.entry, "beside", ())):
        if site == "ffn" or any(own.site == site for layout in layouts for own in layout.sublayers):
            raise ValueError(f"{method} needs one list of layers in a stack, and {model} has {path} as well")
    if not found:
        raise ValueError(f"{method} needs an {name}, and none was found in those layers of {model}")


def places(spec: ModelSpec, method: Scope, site: str) -> list[Place]:
    """Those of "attention", "ffn" or "all" within the method's scope. What it names and the model lacks is an error."""
    model, wanted, kinds = type(spec.model).__name__, method.scope, spec.kinds
    stacks = [stack for stack in spec.stacks if stack.role in (wanted["stacks"] or [stack.role])]
    for role in set(wanted["stacks"] or ()) - {stack.role for stack in stacks}:
        raise ValueError(f"{method} is limited to the {role}, but {model} has none")
    deepest = max(len(stack.layers) for stack in stacks)
    for index in wanted["layers"] or ():
        if not -deepest <= index < deepest:
            raise ValueError(f"{method} is limited to layer {index}, but {model} has {deepest} layers there")
    found = [
        place
        for stack in stacks
        for place in stack.places
        if _covers(method, stack, place.position)
        if site in (place.sublayer.site, "all") and place.sublayer.kind in kinds
        if place.sublayer.kind in ("ffn", *(wanted["attentions"] or kinds))
    ]
    if site != "all" and spec.is_discovered:
        _check_found(spec, method, site, stacks, found)
    for kind in set(wanted["attentions"] or ()) - {place.sublayer.kind for place in found}:
        raise ValueError(f"{method} is limited to {kind}-attention, but {model} has none there")
    return found
