"""peft's LoRA layers on the fused op, with DoRA or without.

A fused layer is the same object with a subclass in place of its class. peft goes on owning its state, which
every call reads afresh, and whatever the op does not cover goes to peft's own `forward`.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from peft_kernels import ops
from peft_kernels.backends import choice
from peft_kernels.models.adapters.registry import Named
from peft_kernels.models.layers import dequantise
from peft_kernels.models.layers.linear import dora_fault, weight_of
from peft_kernels.models.layers.lora import LoraLayer
from peft_kernels.models.layers.matmuls import is_decoding
from peft_kernels.models.patch import dispatch
from peft_kernels.models.patch.dispatch import has_own_forward, hook_count
from peft_kernels.models.patch.patch_set import is_just, original_class, swap
from peft_kernels.models.patch.torch_compat import is_sharded
from peft_kernels.models.spec import user_code
from peft_kernels.models.spec.probe import LINEARS
from peft_kernels.ops.arguments import autocast_dtype, product_dtype
from peft_kernels.ops.dora import Dora, dora_linears
from peft_kernels.ops.low_rank.api import kernel_limit

_LAYERS = {
    ("peft.tuners.lora.layer", "Linear"),
    ("peft.tuners.lora.bnb", "Linear4bit"),
    ("peft.tuners.lora.bnb", "Linear8bitLt"),
}


def _is_plain(tensor: Tensor) -> bool:
    return type(tensor) in (nn.Parameter, Tensor)


def active_adapters(layer: Any) -> list[str]:
    return [name for name in layer.active_adapters if name in layer.lora_A]


def _is_dora(layer: Any, name: str) -> bool:
    return name in layer.lora_variant and type(layer.lora_variant[name]).__name__ == "DoraLinearVariant"


def has_dora(layer: Any) -> bool:
    """Among its active adapters."""
    return bool(layer.lora_variant) and any(_is_dora(layer, name) for name in layer.active_adapters)


def _matrix_fallback(name: str, linear: Any, gathered: bool) -> str | None:
    if (hooks := hook_count(linear)) == 2 and is_sharded(linear):  # FSDP2's own pair
        return None
    if not is_just(linear, nn.Linear):
        return f"its {name} is a {type(linear).__name__}"
    if hooks:
        if dispatch.is_offloaded(linear) or dispatch.is_partitioned(linear):
            return f"its {name} is offloaded" if dispatch.is_offloaded(linear) else dispatch.ZERO_3
        return f"its {name} has hooks, which have to run"
    return f"its {name} holds a {type(linear.weight).__name__}" if gathered and not _is_plain(linear.weight) else None


def _dora_fallback(layer: Any, name: str, gathered: bool) -> str | None:
    """The magnitude and the base layer's weight are read, and their modules are not called."""
    magnitude, base = layer.lora_magnitude_vector[name], layer.base_layer
    for part, module in (("magnitude", magnitude), ("base layer", base)):
        if is_sharded(module) or dispatch.is_offloaded(module):
            return f"DoRA reads its {part}, which is {'sharded on its own' if is_sharded(module) else 'offloaded'}"
        if hook_count(module):
            return dispatch.ZERO_3 if dispatch.is_partitioned(module) else f"its {part} has hooks, which have to run"
    if (kind := type(magnitude)).__module__ != "peft.tuners.lora.dora" or kind.__name__ != "DoraLinearLayer":
        return f"its magnitude is a {kind.__name__}"
    if gathered and not _is_plain(magnitude.weight):
        return f"its magnitude holds a {type(magnitude.weight).__name__}"
    if not (is_just(base, *LINEARS) or dequantise.bits_of(base)):
        return f"DoRA cannot read the weight of its base layer, a {type(base).__name__}"
    return f"DoRA reads its base layer's weight, which {fault}" if gathered and (fault := dora_fault(base)) else None


def _adapter_fallback(layer: Any, name: str, dtype: torch.dtype, gathered: bool) -> str | None:
    if name in layer.lora_variant:
        if not _is_dora(layer, name):
            variant = type(layer.lora_variant[name]).__name__.removesuffix("Variant").removesuffix("Linear")
            return f"there is no fused kernel for {variant}"
        if reason := _dora_fallback(layer, name, gathered):
            return reason
    down, up, dropout = layer.lora_A[name], layer.lora_B[name], layer.lora_dropout[name]
    if reason := _matrix_fallback("lora_A", down, gathered) or _matrix_fallback("lora_B", up, gathered):
        return reason
    if type(dropout) not in (nn.Dropout, nn.Identity) or hook_count(dropout) or getattr(dropout, "p", 0) == 1:
        return f"its dropout is {dropout}{', with hooks' if hook_count(dropout) else ''}"
    if isinstance(layer.scaling[name], Tensor):
        return "its scaling is a tensor"
    own = down.weight.dtype
    if own != dtype and not (dtype.itemsize == 2 and (own == torch.float32 or autocast_dtype(down.weight.device))):
        return f"its update is in {own} and its input in {dtype}"
    return None


def fallback_reason(layer: Any, dtype: torch.dtype, gathered: bool = True) -> str | None:
    """Why peft's own code runs a fused layer on an input of this dtype, or None.

    `gathered` is false where FSDP2 has yet to turn the parameters into plain tensors.
    """
    if has_own_forward(layer):
        return "its forward has been replaced"
    if layer.disable_adapters or layer.merged:
        return "the adapters are disabled" if layer.disable_adapters else "the update is merged into the weight"
    names = active_adapters(layer)
    for name in names:
        if found := _adapter_fallback(layer, name, dtype, gathered):
            return found
    return None if names else "no active adapter is in this layer"


def size_limit(layer: Any) -> str | None:
    rank = max([layer.lora_A[name].out_features for name in active_adapters(layer)])
    return kernel_limit(rank, max(layer.in_features, layer.out_features))


def reads_weight(layer: Any, gathered: bool = True) -> bool:
    """Whether the op makes the base layer's matmul too. If not, the base layer is called, as a quantised one is."""
    base = layer.base_layer
    return is_just(base, *LINEARS) and not hook_count(base) and (_is_plain(base.weight) or not gathered)


class _Borrower:
    """Passed to a linear layer in place of its input, and gets copies of the weight and the bias.

    FSDP2 gathers a module's parameters only while the module is being called.
    """

    @classmethod
    def __torch_function__(cls, function: object, types: object, args: Any, kwargs: object = None) -> object:
        return tuple(None if tensor is None else tensor.clone() for tensor in args[1:])


def _weight_and_bias(linear: Any) -> tuple[Tensor, Tensor | None]:
    return (linear.weight, linear.bias) if is_just(linear, nn.Linear) else linear(_Borrower())


def _projection(layer: Any, name: str, x: Tensor, so_far: Tensor | None = None) -> ops.Projection:
    """One adapter's update, on top of the base layer or of the result `so_far`."""
    weight, bias, base = None, None, layer.base_layer
    if so_far is None and reads_weight(layer) and base.weight.device == x.device and not is_decoding(x):
        weight, bias = weight_of(base), base.bias
    elif so_far is None:
        so_far = base(x)
    (down, _), (up, up_bias) = _weight_and_bias(layer.lora_A[name]), _weight_and_bias(layer.lora_B[name])
    scale, dropout = float(layer.scaling[name]), layer.lora_dropout[name]
    if up_bias is not None:
        bias = scale * up_bias if bias is None else bias + scale * up_bias
    rate = dropout.p if type(dropout) is nn.Dropout and dropout.training else 0.0
    return ops.Projection(weight, bias, down, up, so_far, scale, float(rate))


def _dora(layer: Any, name: str, x: Tensor, so_far: Tensor | None = None) -> Dora:
    """As `_projection`. An 8-bit layer quantises its input too, so only its own call gives its result."""
    base, dropout = layer.base_layer, layer.lora_dropout[name]
    if (bits := dequantise.bits_of(base)) == 8 and so_far is None:
        so_far = base(x)
    weight = dequantise.source(base, x) if bits else weight_of(base)
    (down, _), (up, _) = _weight_and_bias(layer.lora_A[name]), _weight_and_bias(layer.lora_B[name])
    drops = layer.training and type(dropout) is nn.Dropout  # peft then makes a second matmul, even at a rate of 0
    magnitude, rate = layer.lora_magnitude_vector[name].weight, dropout.p if drops and dropout.training else 0.0
    return Dora(
        weight,
        base.bias,
        down,
        up,
        magnitude,
        so_far,
        float(layer.scaling[name]),
        float(rate),
        not drops,
        not is_decoding(x),
    )


class FusedLora(LoraLayer):
    def _on_kernel(self: Any, x: Tensor) -> list[str]:
        """The active adapters, where the op can run them."""
        dora = has_dora(self)  # peft's own builds the whole updated weight, however small x is
        if not dora and choice.too_small(x) and not any(dropout.training for dropout in self.lora_dropout.values()):
            return []
        if x.is_nested or x.layout != torch.strided:
            return []
        if reason := fallback_reason(self, dtype := product_dtype(x)):
            if reason == dispatch.ZERO_3:
                dispatch.warn_of_partitions()
            return []
        names = active_adapters(self)
        if any(self.lora_A[name].weight.device != x.device for name in names):
            return []  # a device map moves x as peft calls each part
        if dora and self.base_layer.weight.device != x.device:
            return []
        return names if choice.prefers_op(choice.requested_backend(), x.device, dtype, size_limit(self)) else []

    def fusion_key(self: Any, x: Tensor) -> object:
        names = self._on_kernel(x)
        if len(names) != 1:
            return None
        return names, self.in_features, self.lora_A[names[0]].weight.dtype, names[0] in self.lora_variant

    def projection(self, x: Tensor) -> ops.Projection:
        return _projection(self, active_adapters(self)[0], x)

    def dora(self, x: Tensor) -> Dora | None:
        return _dora(self, active_adapters(self)[0], x) if has_dora(self) else None

    def unfused(self: Any, x: Tensor, *args: object, **kwargs: object) -> Tensor:
        """With several adapters, each is a call of the op."""
        result = None
        for name in () if args or kwargs or len(self.lora_A) < 2 else self._on_kernel(x):
            if name in self.lora_variant:
                [result] = dora_linears(x, [_dora(self, name, x, result)])
            else:
                [result] = ops.lora_linears(x, [_projection(self, name, x, result)])
        return super().unfused(x, *args, **kwargs) if result is None else result


def can_fuse(layer: nn.Module) -> bool:
    return ((own := original_class(layer)).__module__, own.__name__) in _LAYERS and user_code.is_library_code(own)


def fuse_layers(modules: Iterable[nn.Module]) -> None:
    for layer in filter(can_fuse, modules):
        swap(layer, FusedLora)


def outside_layers(module: nn.Module) -> Iterator[nn.Module]:
    """peft's layers keep their own dropouts, which a fused call reads and does not call."""
    yield module
    for child in () if hasattr(module, "adapter_layer_names") or isinstance(module, Named) else module.children():
        yield from outside_layers(child)
