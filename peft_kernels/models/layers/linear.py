"""A base model's linear layer: on our matmul where that is faster, and with LoRA, BitFit or HyperGrid on it.

A plain one gets a subclass in place of its class, and makes one fused call. Any other module, such as a quantised layer
or a norm, is called as before, and a hook adds to its result.
"""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from peft_kernels import ops
from peft_kernels.backends import choice, native, processor
from peft_kernels.models.adapters import mixed_batch
from peft_kernels.models.adapters.registry import base_modules, chosen
from peft_kernels.models.layers import dequantise
from peft_kernels.models.layers.blocks import is_ordinary
from peft_kernels.models.layers.lora import LoraLayer
from peft_kernels.models.layers.matmuls import is_decoding
from peft_kernels.models.patch import dispatch, patch_set
from peft_kernels.models.patch.patch_set import Fused, Slot
from peft_kernels.models.spec.probe import LINEARS, shape_of
from peft_kernels.ops import four_bit, products
from peft_kernels.ops.arguments import autocast_dtype
from peft_kernels.ops.dora import Dora, Quantised

# Takes the layer, its input, weight and bias; returns None where this pass's adapter leaves the matmul alone.
MATMUL = Slot[Callable[[nn.Module, Tensor, Tensor, Tensor | None], Tensor | None]]("matmul")
_PLAIN = (nn.Parameter, Tensor)
_HOOKED, _WAS_PLAIN = Slot[bool]("adds_to_result"), Slot[bool]("was_plain", lasting=True)
_ROUNDED, _SWAPPING = Slot[torch.dtype]("rounded"), threading.Lock()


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


def _taken(x: Tensor, weight: Tensor) -> Tensor | None:
    """x as our matmul takes it, if that does. Under autocast it reads the weight as it is, with no copy."""
    if not weight.is_cpu or type(weight) not in _PLAIN or not isinstance(x, Tensor):
        return None
    if not x.is_cpu or x.shape[-1:] != weight.shape[1:]:
        return None
    dtype = autocast_dtype(x.device) or x.dtype
    if x.dtype == weight.dtype == dtype:
        fits = weight.itemsize == 2 or (is_ordinary(x) and products.takes(x.numel() // x.shape[-1], weight))
    else:
        known = x.dtype in choice.KERNEL_DTYPES and weight.dtype in choice.KERNEL_DTYPES
        fits = known and autocast_dtype(x.device) is not None and is_ordinary(x)
    return x.to(dtype) if fits and _may_take(dtype, choice.requested_backend()) else None


class Linear(Fused):
    bias: Tensor | None

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "qconfig" and self.is_swapped:  # torch.ao goes by the exact class, and would skip it in silence
            raise RuntimeError("torch.ao cannot quantise a fused linear layer; call pk.unfuse or pk.merge first")
        super().__setattr__(name, value)

    def fused(self, input: Tensor) -> Tensor:
        weight = self.weight if isinstance(self, nn.Linear) else weight_of(self)
        if (x := _taken(input, weight)) is None:
            return self.original(input)
        return products.linear(x, weight, self.bias, not is_decoding(x))


class FourBitLinear(Fused):
    """bitsandbytes' layer, on a CPU. Its own `forward` dequantises the whole weight, or repacks it with a loss."""

    keeps_name = True

    def fused(self: Any, x: Tensor) -> Tensor:
        if (weight := dequantise.packed(self, x)) is None:
            return self.original(x)
        if not self.compute_type_is_set:
            self.set_compute_type(x)
            self.compute_type_is_set = True
        dtype = autocast_dtype(x.device) or self.compute_dtype or x.dtype
        bias = None if self.bias is None else self.bias.to(dtype)
        return four_bit.linear(x.to(dtype), weight, bias, not is_decoding(x)).to(x.dtype)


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
        if update.magnitude is None and is_decoding(x):
            return None
        return (update.up.dtype, update.magnitude is None) if weight.device == update.up.device == x.device else None

    def projection(self, x: Tensor) -> ops.Projection:
        return chosen(self, "lora").projection(weight_of(self), self._bias())

    def dora(self, x: Tensor) -> Dora | None:
        update = chosen(self, "lora")
        if update.magnitude is None:
            return None
        return update._dora(_dora_weight(self, x), self._bias())._replace(rounds=not is_decoding(x))

    def unfused(self, x: Tensor, *args: object, **kwargs: object) -> Tensor:
        weight, bias, matmul = weight_of(self), self._bias(), MATMUL.get(self)
        if matmul is None or (y := matmul(self, x, weight, bias)) is None:
            update = chosen(self, "lora")
            if update is not None and type(weight) in _PLAIN and not (update.magnitude is None and is_decoding(x)):
                return update(x, weight, bias)
            if update is not None and update.magnitude is not None:
                return update(x, _dora_weight(self, x), bias)
            if (taken := _taken(x, weight)) is None:
                y = nn.functional.linear(x, weight, bias)
            else:
                y = products.linear(taken, weight, bias, not is_decoding(x))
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


def fuse_layer(module: Any, dtype: torch.dtype | None = None) -> None:
    """`dtype` is that of its matmul, where the weight does not give it."""
    if isinstance(module, Fused) or not isinstance(module, LINEARS):
        return
    if patch_set.original_class(module) in LINEARS:
        if module.weight.is_cpu and products.may_take(dtype or module.weight.dtype):
            patch_set.swap(module, Linear)
    elif dequantise.bits_of(module) == 4 and module.weight.is_cpu and native.fault() is None:
        patch_set.swap(module, FourBitLinear)
        dequantise.keep_layout(module)


def fuse_for_precision(model: nn.Module) -> None:
    """At a call. Autocast or "medium" can make our matmul the faster one for layers that were left to the vendor."""
    if torch.is_autocast_enabled("cpu"):
        dtype = torch.get_autocast_dtype("cpu")
    elif processor.rounds_float32():
        dtype = torch.float32
    else:
        return
    if _ROUNDED.get(model) != dtype:
        with _SWAPPING:
            _ROUNDED[model] = dtype
            for module in base_modules(model):
                fuse_layer(module, dtype)
