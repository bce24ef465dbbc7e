"""The parity probe's tools. A rewrite is first run beside the model's own code, on a stub copy of the model.

The copy has the model's classes and attributes, but no hooks and made-up weights that take no memory. So a probe is
quick at any size, works on quantised, sharded and meta-device models, and leaves no trace.
"""

import copy
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig
from transformers.pytorch_utils import Conv1D

from peft_kernels.backends.choice import use_backend
from peft_kernels.models.adapters.registry import base_modules
from peft_kernels.models.patch import hf_compat, patch_set, torch_compat
from peft_kernels.models.patch.patch_set import original_class
from peft_kernels.models.patch.torch_compat import children

T = TypeVar("T")
LINEARS = (nn.Linear, Conv1D)


def shape_of(linear: Any) -> tuple[int, int]:
    """(out, in), of a quantised layer too."""
    return (linear.nf, linear.nx) if isinstance(linear, Conv1D) else (linear.out_features, linear.in_features)


def values(*shape: int) -> Tensor:
    """Between -1 and 1, from no random numbers. The axes overlap in memory."""
    pool = torch.arange(1, sum(shape) + 2, dtype=torch.float64).square().sin().float()
    return pool.as_strided(shape, (1,) * len(shape))


def agree(ours: Tensor, theirs: Tensor) -> bool:
    return ours.shape == theirs.shape and bool((ours - theirs).abs().max() <= 1e-4 * theirs.abs().max())


def attempt(probe: Callable[[], T], failed: Callable[[Exception], T] | None = None) -> T | None:
    """In a thread of its own, which has none of the caller's autocast, grad mode, tensor modes or context.

    Code that cannot take the probe's input is not the code that we would replace.
    """
    with ThreadPoolExecutor(1) as thread:
        try:
            return thread.submit(use_backend("reference")(probe)).result()
        except Exception as error:
            return None if failed is None else failed(error)


class StubLinear(nn.Module):
    def __init__(self, out: int, width: int, seed: int = 0, gain: float = 1) -> None:
        super().__init__()
        self.weight, self.scale, self.index = values(out, width), gain * values(out), (torch.arange(out) + seed) % width

    def forward(self, x: Tensor) -> Tensor:
        return x[..., self.index] * self.scale


def stub_copy(module: nn.Module, memo: dict[int, Any] | None = None) -> Any:
    """Without our patches, adapters and wrappers, on the CPU, in float32, and with one layer of each kind."""
    memo, module = {} if memo is None else memo, torch_compat.unwrapped(module)
    if id(module) in memo:
        return memo[id(module)]
    if "base_layer" in children(module):  # peft's
        return stub_copy(children(module)["base_layer"], memo)
    if isinstance(module, LINEARS):
        return memo.setdefault(id(module), StubLinear(*shape_of(module), len(memo)))
    stub: Any = object.__new__(original_class(module))
    nn.Module.__init__(stub)
    own = {name: value for name, value in vars(module).items() if name not in vars(stub)}
    vars(stub).update({name: copy.copy(v) if isinstance(v, (list, dict, set)) else v for name, v in own.items()})
    children(stub).update(children(module))
    for real, stubbed in zip(torch_compat.own_tensors(module), torch_compat.own_tensors(stub), strict=True):
        stubbed.update({name: None if tensor is None else _stub_tensor(tensor) for name, tensor in real.items()})
    for patches in patch_set.pop_patches(stub, lasting=True):
        patches.restore(stub)
    for name in ("forward", "_old_forward", "_hf_hook", hf_compat.OWN_LOSS):
        vars(stub).pop(name, None)
    if isinstance(config := vars(stub).get("config"), PreTrainedConfig):
        stub.config = copy.deepcopy(config, memo)
    parts = children(stub)
    if isinstance(stub, nn.ModuleList):
        kinds = {tuple(map(original_class, base_modules(layer))): layer for layer in parts.values()}
        kept = kinds.values() if all(hasattr(layer, "gradient_checkpointing") for layer in stub) else parts.values()
        parts = {str(index): layer for index, layer in enumerate(kept)}
    parts = {name: None if part is None else stub_copy(part, memo) for name, part in parts.items()}
    children(stub).clear()
    children(stub).update(parts)
    stub.training = False
    return memo.setdefault(id(module), stub)


def _stub_tensor(tensor: Tensor) -> Tensor:
    if isinstance(tensor, nn.Parameter) or (tensor.is_meta and tensor.is_floating_point()):
        return nn.Parameter(values(*getattr(tensor, "ds_shape", tensor.shape)), requires_grad=False)
    tensor = torch.zeros_like(tensor, device="cpu") if tensor.is_meta else tensor.detach().cpu()
    return tensor.float() if tensor.is_floating_point() else tensor
