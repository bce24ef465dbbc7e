"""The one way to change a model: each change is recorded in its module's `PatchSet`, which undoes it."""

import functools
import types
import weakref
from collections.abc import Callable, Container, Iterable
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from peft_kernels.models.patch import dispatch, torch_compat

T = TypeVar("T")
_KEYS = {False: "peft_kernels_patches", True: "peft_kernels_lasting_patches"}


class PatchSet:
    """A module holds its own, so that a copy of the model, or of a part of it, can be restored too."""

    def __init__(self) -> None:
        self.handles: list[RemovableHandle] = []
        self.added: list[str] = []
        self.replaced: dict[str, object] = {}
        self.cleanups: list[Callable[[nn.Module], None]] = []

    def restore(self, module: nn.Module) -> None:
        for name in self.added:
            delattr(module, name)
        for name, value in self.replaced.items():
            setattr(module, name, value)


def patches(module: nn.Module, lasting: bool = False) -> PatchSet:
    """Lasting ones hold weights and options. The others are made again whenever those change."""
    return vars(module).setdefault(_KEYS[lasting], PatchSet())


def pop_patches(module: nn.Module, lasting: bool) -> list[PatchSet]:
    return [vars(module).pop(key) for lasts, key in _KEYS.items() if key in vars(module) and (lasting or not lasts)]


def undo(modules: Iterable[nn.Module], lasting: bool = False, keep: Container[str] = ()) -> None:
    """`keep` names lasting attributes that stay."""
    for module in modules:
        for own in pop_patches(module, lasting):
            if kept := [name for name in own.added if name in keep]:
                own.added, patches(module, True).added = [name for name in own.added if name not in keep], kept
            for handle in own.handles:
                handle.remove()
            own.restore(module)
            for cleanup in own.cleanups:
                cleanup(module)


def set_attributes(module: nn.Module, lasting: bool = False, /, **attributes: object) -> None:
    own = patches(module, lasting)
    for name, value in attributes.items():
        if name not in own.added and (name in vars(module) or name in torch_compat.children(module)):
            own.replaced.setdefault(name, getattr(module, name))
        elif name not in own.added:
            own.added.append(name)
        setattr(module, name, value)


def set_lasting(module: nn.Module, /, **attributes: object) -> None:
    set_attributes(module, True, **attributes)


def drop_attribute(module: nn.Module, name: str) -> None:
    patches(module, lasting=True).added.remove(name)
    delattr(module, name)


def pre_hook(module: nn.Module, hook: Callable[..., object], **options: bool) -> None:
    patches(module).handles.append(module.register_forward_pre_hook(hook, **options))


def post_hook(module: nn.Module, hook: Callable[..., object], **options: bool) -> None:
    patches(module).handles.append(module.register_forward_hook(hook, **options))


class Slot(Generic[T]):
    """A typed attribute that we put on modules."""

    def __init__(self, name: str, lasting: bool = False) -> None:
        self.name, self.lasting = f"peft_kernels_{name}", lasting

    def get(self, module: nn.Module) -> T | None:
        return module.__dict__.get(self.name)

    def __getitem__(self, module: nn.Module) -> T:
        return module.__dict__[self.name]

    def __setitem__(self, module: nn.Module, value: T) -> None:
        set_attributes(module, self.lasting, **{self.name: value})


class _Unbound(NamedTuple):
    function: Callable[..., object]


class Override:
    """A method of one module. It makes no reference cycle, so `del model` frees the weights at once.

    In `adapt(model).generate()` the method outlives the module, which is then made again from its attributes.
    """

    def __init__(self, module: nn.Module, name: str, function: Callable[..., object]) -> None:
        self.name, self.function, self.kind, self.attributes = name, function, type(module), vars(module)
        attributes, unbound = vars(module), _Unbound(function)
        self.module = weakref.ref(module, lambda _: attributes.update({name: unbound}))

    @property
    def __self__(self) -> nn.Module:
        if (module := self.module()) is None:
            vars(module := object.__new__(self.kind)).update(self.attributes)
            rebind(module)
        return module

    @property
    def __wrapped__(self) -> object:
        """For its signature."""
        return types.MethodType(getattr(self.kind, self.name, self.function), self.__self__)

    def __call__(self, /, *args: object, **kwargs: object) -> object:
        return self.function(self.__self__, *args, **kwargs)

    def __reduce__(self) -> tuple[object, ...]:
        return getattr, (self.__self__, self.name)


def rebind(module: nn.Module) -> nn.Module:
    """For a shallow copy, whose overrides are still the original's."""
    found = [(name, own.function) for name, own in vars(module).items() if isinstance(own, (Override, _Unbound))]
    vars(module).update({name: Override(module, name, function) for name, function in found})
    return module


def _with_overrides(make: Callable[..., nn.Module], args: tuple[object, ...], overrides: dict[str, _Unbound]) -> Any:
    module = make(*args)
    vars(module).update(overrides)
    return rebind(module)


def _reduce(module: nn.Module, protocol: Any) -> tuple[object, ...]:
    """A copy, deep or not, gets overrides of its own."""
    state = module.__getstate__()
    own = {name: _Unbound(state.pop(name).function) for name, value in vars(module).items() if type(value) is Override}
    return _with_overrides, (*type(module).__reduce_ex__(module, protocol)[:2], own), state


def override(module: nn.Module, name: str, function: Callable[..., object], lasting: bool = False) -> None:
    for key, method in ((name, function), ("__reduce_ex__", _reduce)):
        set_attributes(module, lasting, **{key: Override(module, key, method)})


def _replicate(module: nn.Module) -> nn.Module:
    return rebind(getattr(type(module), torch_compat.REPLICATE)(module))


def override_call(module: nn.Module, name: str, function: Callable[..., object], lasting: bool = False) -> None:
    """For a method that runs in a pass, so that a replica of `DataParallel` needs one of its own."""
    override(module, name, function, lasting)
    override(module, torch_compat.REPLICATE, _replicate, lasting)


class Fused(nn.Module):
    """Gives one module another `forward`. A mixin derives from this, and `swap` puts it before the module's class."""

    replaces: ClassVar[Callable[..., object]]  # the class's `forward` at that time
    is_swapped = False
    keeps_name = False
    optional = True  # whether the module's own `forward` gives the same results

    def __reduce_ex__(self, protocol: Any) -> str | tuple[Any, ...]:
        if original_class(self) is _without_fsdp(self):
            return super().__reduce_ex__(protocol)
        return _blank, _without_fsdp(self).__bases__, self.__getstate__()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """A wrapper or a subclass may still lead here after the swap was undone."""
        if not isinstance(self, Fused):
            return type(self).forward(self, *args, **kwargs)
        own: Any = super().forward
        unchanged = torch.compiler.is_compiling() or getattr(own, "__func__", None) is self.replaces
        if self.is_swapped and (unchanged or not self.optional):
            return self.fused(*args, **kwargs)
        return own(*args, **kwargs)

    def original(self, *args: Any, **kwargs: Any) -> Any:
        return super().forward(*args, **kwargs)

    fused: Callable[..., Any]


@functools.cache
def _subclass(mixin: Any, own: type, forward: Callable[..., object]) -> type:
    name = own.__name__ if mixin.keeps_name else f"Fused{own.__name__}"
    return type(name, (mixin, own), {"replaces": staticmethod(forward)})


def _blank(mixin: type, own: Any) -> nn.Module:
    return object.__new__(_subclass(mixin, own, own.forward))


def _without_fsdp(module: nn.Module) -> type:
    """FSDP2 has swapped the class of a module that it shards, as we do."""
    return type(module).__bases__[-1] if torch_compat.is_sharded(module) else type(module)


def original_class(module: nn.Module) -> Any:
    kind = _without_fsdp(module)
    return kind.__bases__[-1] if "replaces" in vars(kind) else kind


def is_just(module: nn.Module, *kinds: type) -> bool:
    """Whether it is of one of these classes, or of our subclass of one, and of no other subclass."""
    return type(module) in kinds or (original_class(module) in kinds and not torch_compat.is_sharded(module))


def is_fused(module: nn.Module, mixin: type) -> bool:
    """Whether calling it would run that mixin, and nothing else."""
    kind: Any = type(module)
    exact = isinstance(module, mixin) and "replaces" in vars(kind) and kind.__bases__[-1].forward is kind.replaces
    return exact and not dispatch.hook_count(module)


def _set_class(module: nn.Module, new: type) -> None:
    if torch_compat.is_sharded(module):
        new = type(f"FSDP{new.__name__}", (*type(module).__bases__[:-1], new), {})
    with dispatch.changing_class(module):
        module.__class__ = new


def unswap(module: nn.Module) -> None:
    _set_class(module, original_class(module))


def swap(module: nn.Module, mixin: type) -> None:
    patches(module).cleanups.append(unswap)
    set_attributes(module, is_swapped=True)
    if not isinstance(module, mixin):  # as it still is under a subclass of the user's
        _set_class(module, _subclass(mixin, own := original_class(module), own.forward))
