"""A base model's linear layer: on our matmul where that is faster, and with LoRA, BitFit or HyperGrid on it.

A plain one gets a subclass in place of its class, and makes one fused call. Any other module, such as a quantised layer
or a norm, is called as before, and a hook adds to its result.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from peft_kernels import ops
from peft_kernels.backends import choice
from peft_kernels.models.adapters import mixed_batch
from peft_kernels.models.adapters.registry import chosen
from peft_kernels.models.layers import dequantise
from peft_kernels.models.layers.blocks import is_ordinary
from peft_kernels.models.layers.lora import LoraLayer
from peft_kernels.models.patch import dispatch, patch_set
from peft_kernels.models.patch.patch_set import Fused, Slot
from peft_kernels.models.spec.probe import LINEARS, shape_of
from peft_kernels.ops import products
from peft_kernels.ops.arguments import autocast_dtype
from peft_kernels.ops.dora import Dora, Quantised

# Takes the layer, its input, weight and bias; returns None where this pass's adapter leaves the matmul alone.
MATMUL = Slot[Callable[[nn.Module, Tensor, Tensor, Tensor | None], Tensor | None]]("matmul")
_PLAIN = (nn.Parameter, Tensor)
_HOOKED, _WAS_PLAIN = Slot[bool]("adds_to_result"), Slot[bool]("was_plain", lasting=True)


def weight_of(linear: Any) -> Tensor:
    """As [out, in]."""
    return linear.weight.T if isinstance(linear, Conv1D) else linear.weight


def dora_fault(linear: Any) -> str | None:
    """Why DoRA cannot have the norm of this layer's weight."""
    if hasattr(linear, "new_rows"):
        return "has new words' rows beside it"
    plain = type(linear.weight) in _PLAIN or torch.compiler.is_exporting()  # an export's weights are fake tensors
    if not (plain and linear.weight.itemsize > 1) and not dequantise.bits_of(linear):
        return f"is a {type(linear.weight).__name__} of {linear.weight.dtype}"
    return None


def _dora_weight(linear: Any, x: Tensor) -> Tensor | Quantised:
    if fault := dora_fault(linear):
        raise RuntimeError(f"DoRA needs the norm of its layer's weight, which {fault}")
    return dequantise.source(linear, x) if dequantise.bits_of(linear) else weight_of(linear)


@torch.compiler.assume_constant_result
def _may_take(dtype: torch.dtype, requested: str) -> bool:
    return requested in ("auto", "cpu") and products.may_take(dtype)


def _takes(x: Tensor, weight: Tensor) -> bool:
    if not weight.is_cpu or type(weight) not in _PLAIN or not isinstance(x, Tensor):
        return False
    if weight.itemsize > 2 and not (is_ordinary(x) and products.takes(x.numel() // x.shape[-1], weight)):
        return False
    alike = x.is_cpu and x.dtype == weight.dtype and x.shape[-1:] == weight.shape[1:]
    return alike and autocast_dtype(x.device) in (None, x.dtype) and _may_take(x.dtype, choice.requested_backend())


class Linear(Fused):
    bias: Tensor | None

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "qconfig" and self.is_swapped:  # torch.ao goes by the exact class, and would skip it in silence
            raise RuntimeError("torch.ao cannot quantise a fused linear layer; call pk.unfuse or pk.merge first")
        super().__setattr__(name, value)

    def fused(self, input: Tensor) -> Tensor:
        weight = self.weight if isinstance(self, nn.Linear) else weight_of(self)
        return products.linear(input, weight, self.bias) if _takes(input, weight) else self.original(input)


class AdaptedLinear(LoraLayer, Linear):  # type: ignore[misc]  # peft names the input x
    optional = False

    def _bias(self) -> Tensor | None:
        if (change := chosen(self, "bitfit")) is None:
            return self.bias
        return change(weight_of(self).new_zeros(shape_of(self)[0]) if self.bias is None else self.bias)

    def fusion_key(self, x: Tensor) -> object:
        """The update's weights are read without calling it, but FSDP2 and a device map fetch them for a call."""
        update, weight = chosen(self, "lora"), weight_of(self)
        if update is None or MATMUL.get(self) or dispatch.hook_count(update) or type(weight) not in _PLAIN:
            return None
        return (update.up.dtype, update.magnitude is None) if weight.device == update.up.device == x.device else None

    def projection(self, x: Tensor) -> ops.Projection:
        return chosen(self, "lora").projection(weight_of(self), self._bias())

    def dora(self, x: Tensor) -> Dora | None:
        update = chosen(self, "lora")
        return None if update.magnitude is None else update._dora(_dora_weight(self, x), self._bias())

    def unfused(self, x: Tensor, *args: object, **kwargs: object) -> Tensor:
        weight, bias, matmul = weight_of(self), self._bias(), MATMUL.get(self)
        if matmul is None or (y := matmul(self, x, weight, bias)) is None:
            if (update := chosen(self, "lora")) is not None and type(weight) in _PLAIN:
                return update(x, weight, bias)
            if update is not None and update.magnitude is not None:
                return update(x, _dora_weight(self, x), bias)
            y = (products.linear if _takes(x, weight) else nn.functional.linear)(x, weight, bias)
        return _with_lora(self, x, y)


def _with_lora(module: Any, x: Tensor, y: Tensor) -> Tensor:
    if (update := chosen(module, "lora")) is None:
        return mixed_batch.update(module, "lora", x, y)
    return update(x, base=y) if update.magnitude is None else update(x, _dora_weight(module, x), module.bias, y)


def _add_to_result(module: nn.Module, args: tuple[Tensor, ...], y: Tensor) -> Tensor:
    y, change = _with_lora(module, args[0], y), chosen(module, "bitfit")
    return y if change is None else change(y, 1 if isinstance(module, (nn.Conv1d, nn.Conv2d)) else -1)


def is_plain(module: nn.Module) -> bool:
    """Whether a subclass can do its work. accelerate's `forward`, for a device map, can be pointed at that."""
    own = patch_set.is_just(module, *LINEARS) and not dispatch.has_users_forward(module)
    return own and type(module.weight) is nn.Parameter


def adapt_layer(module: nn.Module) -> None:
    if is_plain(module) or _WAS_PLAIN.get(module):  # a wrapper that came since goes around the adapter
        _WAS_PLAIN[module] = True
        patch_set.swap(module, AdaptedLinear)
    elif not _HOOKED.get(module):
        _HOOKED[module] = True
        patch_set.post_hook(module, _add_to_result, prepend=True)


def fuse_layer(module: Any) -> None:
    plain = not isinstance(module, Fused) and patch_set.original_class(module) in LINEARS
    if plain and module.weight.is_cpu and products.may_take(module.weight.dtype):
        patch_set.swap(module, Linear)
