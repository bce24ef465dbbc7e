"""The private names of torch that `models/` relies on. tests/models/test_compat.py says what it expects of each."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

CALL, REPLICATE = "_call_impl", "_replicate_for_data_parallel"  # methods that an instance can override
_WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module")  # by torch.compile, and by torch's checkpoint wrapper
_HOOKS = "_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks"
_OF_ALL = frozenset(vars(nn.Module()))  # the attributes that every module has


def children(module: nn.Module) -> dict[str, Any]:
    """By name. Unlike `getattr`, this is quick, and does not look through a wrapper."""
    return module._modules


def own_tensors(module: nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """Its parameters and its buffers, with those that are None."""
    return module._parameters, module._buffers


def add_own_state(module: nn.Module, state: dict[str, Tensor], prefix: str) -> None:
    module._save_to_state_dict(state, prefix, keep_vars=False)


def unwrapped(module: nn.Module) -> nn.Module:
    return next((unwrapped(children(module)[name]) for name in _WRAPPED if name in children(module)), module)


def plain_key(key: str) -> str:
    """Without what torch's wrappers put into the path of a layer."""
    return ".".join(part for part in key.split(".") if part not in _WRAPPED)


def hooks(module: nn.Module) -> list[Callable[..., object]]:
    if not (module._forward_pre_hooks or module._forward_hooks or module._backward_pre_hooks or module._backward_hooks):
        return []
    kinds = module._forward_pre_hooks, module._forward_hooks, module._backward_pre_hooks, module._backward_hooks
    return [hook for kind in kinds for hook in kind.values()]


def attribute_names(module: nn.Module) -> tuple[str, tuple[str, ...], tuple[str, ...]]:
    """Of the dictionary of its parts, of those of its hooks, and of all else that a call of it may read."""
    return "_modules", _HOOKS, ("training", "_parameters", *(name for name in vars(module) if name not in _OF_ALL))


def plain_attributes(module: nn.Module) -> list[Any]:
    """Without those that every module has."""
    return [value for name, value in vars(module).items() if name not in _OF_ALL]


def altered(modules: list[nn.Module]) -> list[nn.Module]:
    """Those with a hook or a `forward` of their own, and the compiled ones. A module's attributes are slow to read."""
    return [
        m
        for m, own in zip(modules, map(vars, modules), strict=True)
        if own["_forward_pre_hooks"] or own["_forward_hooks"] or own["_backward_pre_hooks"] or own["_backward_hooks"]
        or "forward" in own or own.get("_compiled_call_impl") or _WRAPPED[0] in own["_modules"]
    ]  # fmt: skip


def checkpoint_wrappers(modules: list[nn.Module]) -> list[tuple[nn.Module, bool]]:
    """What each of torch's wraps, and whether it is reentrant."""
    found = (module for module in modules if "checkpoint_impl" in module.__dict__)
    return [(unwrapped(module), vars(module)["checkpoint_impl"].name == "REENTRANT") for module in found]


def pre_hooks(module: nn.Module) -> list[Callable[..., object]]:
    return list(module._forward_pre_hooks.values())


def run_last(module: nn.Module, pre_hook: Callable[..., object]) -> None:
    for key in [key for key, hook in list(module._forward_pre_hooks.items())[:-1] if hook is pre_hook]:
        module._forward_pre_hooks.move_to_end(key)  # type: ignore[attr-defined]


def has_global_hooks() -> bool:
    return bool(torch_module._has_any_global_hook())


def is_compiled(module: nn.Module) -> bool:
    return module._compiled_call_impl is not None or _WRAPPED[0] in module._modules


def is_replica(module: nn.Module) -> bool:
    """Of `DataParallel`."""
    return "_is_replica" in vars(module)


def is_transformed() -> bool:
    """Whether a tracer, the compiler or `torch.func` is running the call, so that no tensor's values can be read."""
    return torch.compiler.is_compiling() or torch.jit.is_tracing() or torch._C._are_functorch_transforms_active()


def version(tensor: Tensor) -> int:
    """It grows with each change in place."""
    return 0 if tensor.is_inference() else tensor._version


def is_sharded(module: nn.Module) -> bool:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return fsdp is not None and isinstance(module, fsdp.FSDPModule)


def tensor_hooks(tensor: Tensor) -> int:
    return len(tensor._backward_hooks or ())


def is_gradient_read(tensor: Tensor, hooks: int) -> bool:
    """In a backward pass: whether it is retained, goes to more than so many hooks, or is where the pass ends."""
    inputs = (node for node, _ in tensor.grad_fn.next_functions if node is not None) if tensor.grad_fn else ()
    goes_on = any(hasattr(node, "variable") or torch._C._will_engine_execute_node(node) for node in inputs)
    return tensor.retains_grad or tensor_hooks(tensor) > hooks or not goes_on
