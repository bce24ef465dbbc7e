"""The forward pass of a linear layer with LoRA, whether the weights are peft's or ours.

Of the layers that one module calls with one input, such as q, k and v, the first to be called computes for all.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from peft_kernels import ops
from peft_kernels.models.layers.blocks import Activation, GatedMLP
from peft_kernels.models.patch import context, patch_set, torch_compat
from peft_kernels.models.patch.context import SharedInput
from peft_kernels.models.patch.patch_set import Fused
from peft_kernels.models.spec.model_spec import Place
from peft_kernels.ops.dora import Dora, dora_linears


class _Shared(SharedInput):
    def __init__(self, parent: nn.Module, names: tuple[str, ...]) -> None:
        super().__init__(list(map(torch_compat.children(parent).get, names)))
        self.parent = parent


def _keeps_results(shared: SharedInput | None) -> bool:
    """Whether the layers' results go straight to an activation, which saves them and edits neither."""
    parent = shared.parent if isinstance(shared, _Shared) and context.current().verified else None
    return isinstance(parent, GatedMLP) and isinstance(parent.act_fn, Activation)


def _run(x: Tensor, layers: Sequence["LoraLayer"], shared: SharedInput | None = None) -> list[Tensor]:
    if (first := layers[0].dora(x)) is None:
        return ops.lora_linears(x, [layer.projection(x) for layer in layers])
    others: list[Any] = [layer.dora(x) for layer in layers[1:]]
    return dora_linears(x, [first, *others], _keeps_results(shared))


class LoraLayer(Fused):
    def fusion_key(self, x: Tensor) -> object:
        """None where the op cannot run this call. Layers with equal keys can share it."""
        raise NotImplementedError

    def projection(self, x: Tensor) -> ops.Projection:
        raise NotImplementedError

    def dora(self, x: Tensor) -> Dora | None:
        """In place of `projection`, where the adapter has a magnitude. Layers with equal keys agree in that."""
        raise NotImplementedError

    def unfused(self, x: Tensor, *args: object, **kwargs: object) -> Tensor:
        return self.original(x, *args, **kwargs)

    def fused(self, x: Tensor, *args: object, **kwargs: object) -> Tensor:
        shared = None if torch.compiler.is_compiling() else context.current().shared
        left = None if shared is None else shared.results.pop(self, None)
        if left and left[0] is x and left[1] == torch_compat.version(x) and not (args or kwargs):
            return left[2]
        if args or kwargs or (key := self.fusion_key(x)) is None:
            return self.unfused(x, *args, **kwargs)
        if shared is None or self not in shared.waiting:
            return _run(x, [self])[0]
        # One with a pre-hook cannot run now: that may change its input or gather its weights.
        ready = [
            m for m in shared.waiting if m is not self and isinstance(m, LoraLayer) and not torch_compat.pre_hooks(m)
        ]
        others, shared.waiting = [other for other in ready if other.fusion_key(x) == key], []
        result, *theirs = _run(x, [self, *others], shared)
        shared.results |= {other: (x, torch_compat.version(x), y) for other, y in zip(others, theirs, strict=True)}
        return result


def _begin_sharing(names: tuple[str, ...], parent: nn.Module, args: object) -> None:
    """For one call of the parent, which checkpointing replays as a whole. A compiled graph does without."""
    if not torch.compiler.is_compiling():
        context.enter(parent, context.current()._replace(shared=_Shared(parent, names)))


def share_input(place: Place) -> None:
    parent, names = torch_compat.unwrapped(place.module), tuple(place.sublayer.shared)
    if sum(isinstance(torch_compat.children(parent).get(name), LoraLayer) for name in names) > 1:
        patch_set.pre_hook(parent, partial(_begin_sharing, names))
        patch_set.post_hook(parent, context.leave, always_call=True)
