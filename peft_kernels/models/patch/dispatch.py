"""Living with what moves a model's weights while it runs: accelerate's device maps, FSDP2 and DeepSpeed's ZeRO-3."""

import contextlib
import types
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from peft_kernels.backends.choice import warn_once
from peft_kernels.models.adapters.registry import base_modules
from peft_kernels.models.patch import torch_compat

ZERO_3 = "DeepSpeed's ZeRO-3 gathers a weight only while its own module is called; use FSDP2, or ZeRO-2"


def _hooks(module: nn.Module) -> list[object]:
    """accelerate's. They run in a `forward` that it sets on the module, around the `_old_forward`."""
    hook = vars(module).get("_hf_hook")
    return [] if hook is None else list(getattr(hook, "hooks", [hook]))


def is_offloaded(module: nn.Module) -> bool:
    """Whether its own weights are on the meta device between its calls."""
    return any(getattr(hook, "offload", False) for hook in _hooks(module))


def _wraps_class_forward(module: nn.Module) -> bool:
    return getattr(vars(module).get("_old_forward"), "__func__", None) is type(module).forward


def has_users_forward(module: nn.Module) -> bool:
    """Whether a `forward` was set on it, other than the one by which accelerate moves tensors."""
    if "forward" not in module.__dict__:
        return False
    return not _wraps_class_forward(module) or any(type(h).__name__ != "AlignDevicesHook" for h in _hooks(module))


def has_own_forward(module: nn.Module) -> bool:
    """Whether that `forward` does anything for inputs that are on its device."""
    return "forward" in module.__dict__ and (has_users_forward(module) or is_offloaded(module))


def hook_count(module: nn.Module) -> int:
    """How many things would be passed over if the module were not called."""
    return len(torch_compat.hooks(module)) + has_own_forward(module) + torch_compat.has_global_hooks()


def execution_device(module: nn.Module) -> torch.device | None:
    """Where a device map runs the module, or the first of its parts that it names."""
    devices = (getattr(hook, "execution_device", None) for part in base_modules(module) for hook in _hooks(part))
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


def reshard(model: nn.Module) -> None:
    """After a forward pass alone: FSDP2 leaves the root gathered for a backward pass."""
    if callable(method := getattr(model, "reshard", None)):
        method()


def gathered(tensor: Tensor) -> Tensor:
    """All ranks must call this for a tensor that FSDP2 has sharded."""
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def shared_out(whole: Tensor, like: Tensor) -> Tensor:
    """On the device of `like`, and sharded as it is. Every rank has the whole, so none waits for another."""
    from torch.distributed.tensor import DTensor, distribute_tensor

    if not isinstance(like, DTensor):
        return whole.to(like.device)
    return distribute_tensor(whole.to(like.device), like.device_mesh, like.placements, src_data_rank=None)
