"""Giving one module another `forward`, by a subclass in place of its class. It stays the same object."""

import functools
import sys
from typing import Any

from torch import nn

from peft_kernels.models import dispatching


class Swapped(nn.Module):
    """A mixin derives from this, and comes before the module's own class in the bases."""

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _blank, _without_fsdp(self).__bases__, self.__getstate__()


@functools.cache
def _subclass(mixin: type, own: type) -> type:
    return type(f"Fused{own.__name__}", (mixin, own), {})


def _blank(mixin: type, own: type) -> Any:
    return object.__new__(_subclass(mixin, own))


def is_sharded(module: nn.Module) -> bool:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return fsdp is not None and isinstance(module, fsdp.FSDPModule)


def _without_fsdp(module: nn.Module) -> type:
    """FSDP2 has swapped the class of a module that it shards, as we do."""
    return type(module).__bases__[-1] if is_sharded(module) else type(module)


def own_class(module: nn.Module) -> type:
    kind = _without_fsdp(module)
    return kind.__bases__[-1] if isinstance(module, Swapped) else kind


def is_just(module: nn.Module, *kinds: type) -> bool:
    """Whether it is of one of these classes, or of our subclass of one, and of no other subclass."""
    return type(module) in kinds or (own_class(module) in kinds and not is_sharded(module))


def _set_class(module: nn.Module, new: type) -> None:
    sharded = is_sharded(module)
    with dispatching.changing_class(module):
        module.__class__ = type(f"FSDP{new.__name__}", (*type(module).__bases__[:-1], new), {}) if sharded else new


def swap(module: nn.Module, mixin: type) -> None:
    _set_class(module, _subclass(mixin, own_class(module)))


def unswap(module: nn.Module) -> None:
    _set_class(module, own_class(module))


def has_own_forward(module: nn.Module) -> bool:
    return "forward" in module.__dict__ and not dispatching.only_moves_inputs(module)


def hook_count(module: nn.Module) -> int:
    """How many things would be passed over if the module were not called, on an input that is on its device."""
    forward = len(module._forward_pre_hooks) + len(module._forward_hooks) + has_own_forward(module)
    return forward + len(module._backward_pre_hooks) + len(module._backward_hooks)


def is_patched(module: nn.Module) -> bool:
    """Whether it has a `forward` of its own, other than the one by which accelerate moves tensors."""
    return "forward" in vars(module) and "_old_forward" not in vars(module)


def is_watched(module: nn.Module, before: bool = True) -> bool:
    """Whether it has a hook of the user's: after its call, or with `before`, any."""
    hooks = [*module._forward_hooks.values()]
    if before:
        hooks += (*module._forward_pre_hooks.values(), *module._backward_hooks.values())
    owners = (getattr(getattr(hook, "func", hook), "__module__", None) or "" for hook in hooks)
    return any(not owner.startswith(("peft_kernels.", "transformers.", "torch.")) for owner in owners)
