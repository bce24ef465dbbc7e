"""Finding what the user has put into a model. It must see the values, and the shapes, that it would see without us."""

import functools
from collections.abc import Iterable
from typing import Any

from torch import nn

from peft_kernels.models.adapters.registry import Named
from peft_kernels.models.patch import dispatch, torch_compat
from peft_kernels.models.patch.torch_compat import children

# Of a discovered family, the Python modules that count as its library. Its probe judges torch's modules too.
Home = tuple[str, ...] | None
_LIBRARIES = ("torch.", "torchao.", "transformers.", "peft.", "bitsandbytes.", "peft_kernels.", "kernels.", "abc")
_OWN_FORWARD = "has a forward of its own, which may tell rows apart"
_TOKEN_BY_TOKEN = ("module", "container", "linear", "dropout", "normalization", "activation", "sparse")  # of torch.nn
_ROW_BY_ROW = ("lora.layer", "lora.bnb", "lora.dora", "ia3", "tuners_utils", "_buffer_dict", "trainable_tokens")


def modules_in(roots: Iterable[nn.Module], adapter: Any = None, skipped: Iterable[nn.Module] = ()) -> list[nn.Module]:
    """With the modules of one adapter. It is done often, so it builds no paths."""
    found, left_out = list(roots), {None, *skipped}
    for module in found:
        for child in children(module).values():
            part: Any = children(child).get(adapter) if type(child) is Named else child
            if part not in left_out:
                found.append(part)
    return found


def is_library_code(kind: Any, home: Home = None) -> bool:
    """The class, and the `forward` that it has now, which someone may have replaced."""
    return _is_library_code(kind, home or (), kind.forward, getattr(kind.__bases__[-1], "forward", None))


@functools.cache
def _is_library_code(kind: type, home: tuple[str, ...], *forwards: object) -> bool:
    bases = [base for base in kind.__mro__ if issubclass(base, nn.Module)]
    origins = [getattr(vars(base).get("forward"), "__globals__", {}).get("__name__", "torch.") for base in bases]
    names = (*origins, *(base.__module__ for base in bases))
    return all(name.startswith(_LIBRARIES) or name in home for name in names)


def origin(function: object) -> str:
    """The module where its code is, which `functools.wraps` does not change."""
    function = getattr(function, "func", function)
    return getattr(function, "__globals__", {}).get("__name__", type(function).__module__)


def is_from(function: object, *packages: str) -> bool:
    return origin(function).startswith(packages)


def is_hooked(module: nn.Module) -> bool:
    """Whether it has a hook of the user's."""
    return not all(is_from(hook, "peft_kernels.", "transformers.", "torch.") for hook in torch_compat.hooks(module))


def _class_fault(kind: type, home: Home) -> str | None:
    if not is_library_code(kind, home):
        return _OWN_FORWARD
    by_row = not kind.__module__.startswith("peft.tuners.") or kind.__module__[12:].startswith(_ROW_BY_ROW)
    mixes = kind.__module__.startswith("torch.nn.modules.") and kind.__module__[17:] not in _TOKEN_BY_TOKEN
    return None if by_row and not (mixes and home is None) else f"is a {kind.__name__}, which may tell rows apart"


def _fault(module: nn.Module) -> str | None:
    if is_hooked(module):
        return "has a hook, which expects padded rows"
    if torch_compat.is_compiled(module):
        return "is compiled, and its shapes stay as they are"
    return _OWN_FORWARD if dispatch.has_users_forward(module) else None


def fault_in(modules: list[nn.Module], home: Home = None) -> tuple[nn.Module, str] | None:
    """The first of them that holds something of the user's, and what."""
    faults = {kind: fault for kind in set(map(type, modules)) if (fault := _class_fault(kind, home))}
    for module in modules if faults else torch_compat.altered(modules):
        if fault := _fault(module) or faults.get(type(module)):
            return module, fault
    return None


def find(root: nn.Module, modules: list[nn.Module], home: Home = None) -> str | None:
    """The same in words, with its path."""
    if torch_compat.has_global_hooks():
        return "a global module hook is set, which expects padded rows"
    found = fault_in(modules, home)
    return found and f"{next(path for path, other in root.named_modules() if other is found[0])} {found[1]}"
