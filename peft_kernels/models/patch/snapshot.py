"""A cheap key for all that a layer is made of, so that what was found out about it need not be found out again.

It holds each module's class, attributes, hooks and parts, and the comparison runs in C. The parameters have
a key of their own: FSDP2 exchanges them around every call, and `.to()` changes them in place.
"""

import itertools
import operator
import sys
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedConfig

from peft_kernels.models.adapters.registry import Named
from peft_kernels.models.patch import torch_compat
from peft_kernels.models.patch.patch_set import Slot, original_class
from peft_kernels.models.spec.user_code import modules_in

_KEPT = 4  # training and evaluation, each with the adapters on and off
_KIND = operator.attrgetter("__class__", "dtype", "device", "shape", "requires_grad")
_FORWARD = operator.attrgetter("forward")


def _watched(module: nn.Module) -> dict[str, object]:
    """The attributes that decide what a call of it does, as they are now. Nothing calls a mere container."""
    own, (parts, hooks, rest) = vars(module), torch_compat.attribute_names(module)
    if type(module) in (nn.ModuleDict, nn.ParameterDict, nn.ModuleList):
        hooks, rest = (), ("training",)
    copies = {name: own[name].copy() for name in (parts, *hooks)}
    return copies | {name: own[name] for name in rest if type(own[name]) is not Snapshots}


class Snapshot:
    """It holds neither the layer nor the layer's own dictionary, which would be a reference cycle."""

    def __init__(self, layer: nn.Module, adapter: str | None) -> None:
        self.adapter, self.modules = adapter, modules_in([layer], adapter)[1:]
        self.memo: dict[object, Any] = {}  # for what holds as long as the snapshot does
        everything, kind = [layer, *self.modules], original_class(layer)
        watched = list(map(_watched, everything))
        self.dicts, self.getters = list(map(vars, self.modules)), [operator.itemgetter(*own) for own in watched]
        self.attributes = [tuple(own.values()) for own in watched]

        values = [value for module in everything for value in torch_compat.plain_attributes(module)]
        containers = [value for value in values if type(value) in (dict, list, set)]  # such as peft's scalings
        self.views = [own.values() if type(own) is dict else own for own in containers if own]
        self.empty = [own for own in containers if not own]
        parts = (part for module in everything for part in torch_compat.children(module).values())
        self.named = [torch_compat.children(part) for part in parts if type(part) is Named]
        self.classes = list({base for module in everything for base in (type(module), original_class(module))})
        self.objects = list(self._objects(layer))

        configs = {id(value): value for value in values if isinstance(value, PreTrainedConfig)}
        self.namespaces = list(map(vars, (*configs.values(), kind, sys.modules.get(kind.__module__, kind))))
        self.contents, self.sizes = list(map(dict, self.namespaces)), list(map(len, (vars(layer), *self.dicts)))

    def _objects(self, layer: nn.Module) -> Iterator[object]:
        """The last is the layer's class, so a longer or a shorter sequence differs there."""
        chosen = map(dict.get, self.named, itertools.repeat(self.adapter))
        kinds = map(type, self.modules), map(_FORWARD, self.classes)
        return itertools.chain(*kinds, chosen, *self.views, (type(layer),))

    def holds(self, layer: nn.Module, adapter: str | None) -> bool:
        dicts = vars(layer), *self.dicts
        if adapter != self.adapter or list(map(len, dicts)) != self.sizes or any(self.empty):
            return False
        try:
            alike = (
                list(map(operator.call, self.getters, dicts)) == self.attributes and self.namespaces == self.contents
            )
        except (KeyError, RuntimeError, ValueError):  # an attribute is gone, or is another tensor or array
            return False
        return alike and all(map(operator.is_, self._objects(layer), self.objects))


class Signature:
    """Of some modules' parameters: all but their values."""

    def __init__(self, modules: list[nn.Module]) -> None:
        self.views = [parameters.values() for module in modules if (parameters := torch_compat.own_tensors(module)[0])]
        self.described = self._described()

    def _described(self) -> list[object]:
        tensors = [tensor for tensor in itertools.chain.from_iterable(self.views) if tensor is not None]
        return [*map(_KIND, tensors), *map(Tensor.is_contiguous, tensors)]

    def holds(self) -> bool:
        return self._described() == self.described


class Snapshots:
    """A layer's latest ones. A copy of the layer starts with none."""

    def __init__(self) -> None:
        self.latest: list[Snapshot] = []

    def __reduce__(self) -> tuple[object, ...]:
        return Snapshots, ()


SNAPSHOTS = Slot[Snapshots]("snapshots")


def snapshot_of(layer: nn.Module, adapter: object) -> Snapshot:
    """With the modules of one adapter, or of none for a mixed batch."""
    name, kept = adapter if isinstance(adapter, str) else None, SNAPSHOTS.get(layer)
    if kept is None or torch_compat.is_replica(layer):
        return Snapshot(layer, name)
    for snapshot in kept.latest:
        if snapshot.holds(layer, name):
            return snapshot
    new = Snapshot(layer, name)
    kept.latest = [new, *(old for old in kept.latest if old.modules == new.modules or old.adapter != name)][:_KEPT]
    return new
