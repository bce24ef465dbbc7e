"""Living with what moves a model's weights while it runs: accelerate's device maps, and DeepSpeed's ZeRO-3."""

import contextlib
import types
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from peft_kernels.backends.choice import warn_once

ZERO_3 = "DeepSpeed's ZeRO-3 gathers a weight only while its own module is called; use FSDP2, or ZeRO-2"


def _hooks(module: nn.Module) -> list[Any]:
    """accelerate's. They run in a `forward` that it sets on the module, around the `_old_forward`."""
    hook = vars(module).get("_hf_hook")
    return [] if hook is None else list(getattr(hook, "hooks", [hook]))


def is_offloaded(module: nn.Module) -> bool:
    """Whether its own weights are on the meta device between its calls."""
    return any(getattr(hook, "offload", False) for hook in _hooks(module))


def _wraps_class_forward(module: nn.Module) -> bool:
    return getattr(vars(module).get("_old_forward"), "__func__", None) is type(module).forward


def only_moves_inputs(module: nn.Module) -> bool:
    """Whether the `forward` that was set on it does nothing for inputs that are on its device."""
    moves = all(type(hook).__name__ == "AlignDevicesHook" and not hook.offload for hook in _hooks(module))
    return moves and _wraps_class_forward(module)


def execution_device(module: nn.Module) -> torch.device | None:
    """Where a device map runs the module, or the first of its parts that it names."""
    devices = (getattr(hook, "execution_device", None) for part in module.modules() for hook in _hooks(part))
    return next((torch.device(device) for device in devices if device is not None), None)


@contextlib.contextmanager
def changing_class(module: nn.Module) -> Iterator[None]:
    """accelerate holds on to the `forward` of the class that it found."""
    wraps = _wraps_class_forward(module)
    yield
    if wraps:
        vars(module)["_old_forward"] = types.MethodType(type(module).forward, module)


def loaded(module: nn.Module) -> contextlib.AbstractContextManager[object]:
    """Inside, the module's own weights can be read without calling it."""
    if not is_offloaded(module):
        return contextlib.nullcontext()
    from accelerate.utils import align_module_device

    return align_module_device(module)


def is_partitioned(module: nn.Module) -> bool:
    return hasattr(next(module.parameters(), None), "ds_id")


@torch.compiler.assume_constant_result
def warn_of_partitions() -> None:
    warn_once(ZERO_3, "peft's own LoRA layers, and keeps the padding")
