"""A cheap key for all that a layer is made of, so that what was found out about it need not be found out again.

It holds each module's class, attributes, hooks and parts by identity, and the comparison runs in C. The parameters have
a key of their own: FSDP2 exchanges them around every call, and `.to()` changes them in place.
"""

import itertools
import operator
import sys
from collections.abc import Collection, Iterator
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


class Snapshot:
    """It holds neither the layer nor the layer's own dictionary, which would be a reference cycle."""

    def __init__(self, layer: nn.Module, adapter: str | None) -> None:
        self.adapter, self.modules = adapter, modules_in([layer], adapter)[1:]
        self.memo: dict[object, Any] = {}  # for what holds as long as the snapshot does
        everything, kind = [layer, *self.modules], original_class(layer)
        containers = [found for module in everything for found in torch_compat.containers(module)]
        configs = {id(c): c for m in everything if isinstance(c := vars(m).get("config"), PreTrainedConfig)}
        owners = *self.modules, *configs.values(), kind, sys.modules.get(kind.__module__, kind)
        filled = (*map(vars, owners), *filter(None, containers))
        self.views: list[Collection[object]] = [c.values() if hasattr(c, "values") else c for c in filled]
        self.empty = [container for container in containers if not container]
        self.classes = list({base for m in everything for base in (type(m), original_class(m))})
        parts = (part for module in everything for part in torch_compat.children(module).values())
        self.named = [torch_compat.children(part) for part in parts if type(part) is Named]
        self.values = list(self._values(layer))

    def _values(self, layer: nn.Module) -> Iterator[object]:
        own = [value for value in vars(layer).values() if type(value) is not Snapshots]
        chosen = map(dict.get, self.named, itertools.repeat(self.adapter))
        kinds = map(type, self.modules), map(_FORWARD, self.classes)
        return itertools.chain(own, *kinds, chosen, itertools.chain.from_iterable(self.views), (type(layer),))

    def holds(self, layer: nn.Module, adapter: str | None) -> bool:
        """The last value is the layer's class, so a longer or a shorter sequence differs there."""
        alike = adapter == self.adapter and not any(self.empty)
        return alike and all(map(operator.is_, self._values(layer), self.values))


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
