"""A cheap key for all that a layer is made of, so that what was found out about it need not be found out again.

It holds each module's class, attributes, hooks and parts, and the comparison runs in C. The parameters have
a key of their own: FSDP2 exchanges them around every call, and `.to()` changes them in place.
"""

import contextlib
import itertools
import operator
import sys
import weakref
from collections.abc import Hashable, Iterator
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedConfig

from peft_kernels.backends import tracing
from peft_kernels.models.adapters.registry import Named
from peft_kernels.models.patch import torch_compat
from peft_kernels.models.patch.patch_set import Slot, original_class
from peft_kernels.models.spec.user_code import modules_in

_KEPT = 4  # training and evaluation, each with the adapters on and off
_KIND = operator.attrgetter("dtype", "device", "shape", "requires_grad")
_GET: Any = dict.get
_FORWARD = operator.attrgetter("forward")


def _watched(module: nn.Module) -> tuple[dict[str, object], list[dict[Any, Any]]]:
    """The attributes that decide what a call of it does, and of those its parts and hooks.

    Nothing calls a mere container.
    """
    own, (parts, hooks, rest) = vars(module), torch_compat.attribute_names(module)
    if type(module) in (nn.ModuleDict, nn.ParameterDict, nn.ModuleList):
        hooks, rest = (), ("training",)
    watched = {name: own[name] for name in (parts, *hooks, *rest) if type(own[name]) is not Snapshots}
    return watched, [own[name] for name in (parts, *hooks)]


class _Code:
    """The classes, files and configs that a layer's modules run by. The layers of a stack have one between them."""

    def __init__(self, classes: frozenset[type], owners: list[object]) -> None:
        self.classes, self.owners, self.namespaces = classes, owners, list(map(vars, owners))
        self.forwards, self.contents = list(map(_FORWARD, classes)), list(map(dict, self.namespaces))

    def holds(self) -> bool:
        return list(map(_FORWARD, self.classes)) == self.forwards and self.namespaces == self.contents


_codes: "weakref.WeakValueDictionary[Hashable, _Code]" = weakref.WeakValueDictionary()
_UNCOMPARABLE = KeyError, RuntimeError, ValueError  # an attribute is gone, or is another tensor or array


def _code_of(kind: type, modules: list[nn.Module], values: list[object]) -> _Code:
    classes = frozenset(base for module in modules for base in (type(module), original_class(module)))
    owners = {id(value): value for value in values if isinstance(value, PreTrainedConfig)}
    owners |= {id(owner): owner for owner in (kind, sys.modules.get(kind.__module__, kind))}
    with contextlib.suppress(*_UNCOMPARABLE):
        if (known := _codes[key := (classes, *owners)]).holds():
            return known
    made = _codes[key] = _Code(classes, list(owners.values()))
    return made


class Snapshot:
    """It holds neither the layer nor the layer's own dictionary, which would be a reference cycle."""

    def __init__(self, layer: nn.Module, adapter: str | None) -> None:
        self.adapter, self.modules = adapter, modules_in([layer], adapter)[1:]
        self.memo: dict[object, Any] = {}  # for what holds as long as the snapshot does
        everything = [layer, *self.modules]
        watched, held = zip(*map(_watched, everything), strict=True)
        self.dicts, self.getters = list(map(vars, self.modules)), [operator.itemgetter(*own) for own in watched]
        self.attributes = [tuple(own.values()) for own in watched]
        self.sizes = list(map(len, (vars(layer), *self.dicts)))

        values = [value for module in everything for value in torch_compat.plain_attributes(module)]
        containers = [value for value in values if type(value) in (dict, list, set)]  # such as peft's scalings
        containers += itertools.chain.from_iterable(held)
        self.views = [dict.values(own) if isinstance(own, dict) else own for own in containers if own]
        self.empty = [own for own in containers if not own]
        parts = (part for module in everything for part in torch_compat.children(module).values())
        self.named = [torch_compat.children(part) for part in parts if type(part) is Named]
        self.objects, self.code = list(self._objects(layer)), _code_of(original_class(layer), everything, values)

    def _objects(self, layer: nn.Module) -> Iterator[object]:
        """The last is the layer's class, so a longer or a shorter sequence differs there."""
        chosen = map(_GET, self.named, itertools.repeat(self.adapter))
        return itertools.chain(map(type, self.modules), chosen, *self.views, (type(layer),))

    def holds(self, layer: nn.Module, adapter: str | None, sound: set[_Code]) -> bool:
        """`sound` has the code that was just found unchanged, and gets this layer's."""
        dicts = vars(layer), *self.dicts
        if adapter != self.adapter or list(map(len, dicts)) != self.sizes or any(self.empty):
            return False
        try:
            if list(map(operator.call, self.getters, dicts)) != self.attributes:
                return False
            if self.code not in sound and not self.code.holds():
                return False
        except _UNCOMPARABLE:
            return False
        sound.add(self.code)
        return all(map(operator.is_, self._objects(layer), self.objects))


class Signature:
    """Of some modules' parameters: all but their values."""

    def __init__(self, modules: list[nn.Module]) -> None:
        self.views = [parameters.values() for module in modules if (parameters := torch_compat.own_tensors(module)[0])]
        tensors = list(itertools.chain.from_iterable(self.views))
        self.kinds, self.present = list(map(type, tensors)), [tensor is not None for tensor in tensors]
        self.guard = tracing.guard(own := list(itertools.compress(tensors, self.present)))
        self.described = None if self.guard(*own) else _described(own)  # the guard refuses tied parameters

    def holds(self) -> bool:
        tensors = list(itertools.chain.from_iterable(self.views))
        if list(map(type, tensors)) != self.kinds:
            return False
        own = itertools.compress(tensors, self.present)
        return self.guard(*own) if self.described is None else _described(list(own)) == self.described


def _described(tensors: list[Tensor]) -> list[object]:
    return [*map(_KIND, tensors), *map(Tensor.is_contiguous, tensors)]


class Snapshots:
    """A layer's latest ones. A copy of the layer starts with none."""

    def __init__(self) -> None:
        self.latest: list[Snapshot] = []

    def __reduce__(self) -> tuple[object, ...]:
        return Snapshots, ()


SNAPSHOTS = Slot[Snapshots]("snapshots")


def snapshot_of(layer: nn.Module, adapter: object, sound: set[Any] | None = None) -> Snapshot:
    """With the modules of one adapter, or of none for a mixed batch. Layers that are seen in one go share `sound`."""
    name, kept = adapter if isinstance(adapter, str) else None, SNAPSHOTS.get(layer)
    if kept is None or torch_compat.is_replica(layer):
        return Snapshot(layer, name)
    for snapshot in kept.latest:
        if snapshot.holds(layer, name, set() if sound is None else sound):
            return snapshot
    new = Snapshot(layer, name)
    kept.latest = [new, *(old for old in kept.latest if old.modules == new.modules or old.adapter != name)][:_KEPT]
    return new
