"""A frozen layer's own modules on our ops: norms, activations, dropouts, two blocks of them, and linear layers.

Each keeps its own `forward` for whatever the op does not cover, and under `torch.compile`, which fuses them itself.
"""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers import activations
from transformers.pytorch_utils import Conv1D

from peft_kernels import ops
from peft_kernels.backends import choice
from peft_kernels.models.swapping import Swapped, hook_count, own_class, swap
from peft_kernels.ops import products
from peft_kernels.ops.add_norm.api import kernel_limit
from peft_kernels.ops.arguments import autocast_dtype

_ACTIVATIONS = {  # ReLU is left alone: it is quick, and keeps only its result
    activations.GELUActivation: "gelu",
    activations.NewGELUActivation: "gelu_tanh",
    activations.GELUTanh: "gelu_tanh",
    activations.SiLUActivation: "silu",
    nn.SiLU: "silu",
}
_PLAIN_RMS = ("LlamaRMSNorm", "MistralRMSNorm", "Qwen2RMSNorm", "Qwen3RMSNorm", "T5LayerNorm")
_SHIFTED_RMS = ("Gemma2RMSNorm", "Gemma3RMSNorm")  # they scale by 1 + weight
NORMS_KEEP_DTYPE = ("cpu",)  # on any other device, autocast runs a LayerNorm in float32
_JOINS = tuple(f"{family}{kind}Output" for family in ("Bert", "Roberta", "XLMRoberta") for kind in ("", "Self"))
_GATED = tuple(f"{family}MLP" for family in ("Llama", "Mistral", "Qwen2", "Qwen3", "Gemma2", "Gemma3"))


def _is_ordinary(x: Any) -> bool:
    if torch.compiler.is_compiling() or type(x) is not Tensor or x.is_nested or x.layout != torch.strided:
        return False
    return bool(x.dim() and x.numel())


def _runs_fused(x: Any, dropout: float = 0.0, limit: str | None = None) -> bool:
    if not _is_ordinary(x) or dropout == 1 or (not dropout and choice.too_small(x)):
        return False
    return choice.prefers_op(choice.requested_backend(), x.device, x.dtype, limit)


def _rate(dropout: Any) -> float:
    return dropout.p if dropout.training else 0.0


def _stands_alone(module: nn.Module, kind: type) -> bool:
    """Whether a block can do its work without calling it."""
    return isinstance(module, kind) and not hook_count(module)


class Block(Swapped):
    pass


class Dropout(Block):
    def forward(self: Any, input: Tensor) -> Tensor:
        if not (rate := _rate(self)) or self.inplace or not _runs_fused(input, rate):
            return super().forward(input)
        return ops.activate(input, None, dropout=rate)


class Activation(Block):
    def forward(self: Any, input: Tensor) -> Tensor:
        return ops.activate(input, _ACTIVATIONS[own_class(self)]) if _runs_fused(input) else super().forward(input)


class Norm(Block):
    def takes(self: Any, total: Tensor, dropout: float = 0.0) -> bool:
        weight = self.weight
        if type(weight) not in (nn.Parameter, Tensor) or not _runs_fused(total, dropout, kernel_limit(weight.numel())):
            return False
        return weight.device == total.device and (weight.dtype == torch.float64) == (total.dtype == torch.float64)

    def _result_dtype(self: Any, dtype: torch.dtype, device: torch.device) -> torch.dtype:
        """What the module's own `forward` gives for an input of this dtype."""
        if isinstance(self, nn.LayerNorm):
            widens = device.type not in NORMS_KEEP_DTYPE and autocast_dtype(device) is not None
            return torch.promote_types(dtype, torch.float32) if widens else dtype
        name = own_class(self).__name__
        if name == "T5LayerNorm":
            return self.weight.dtype
        return dtype if name in _SHIFTED_RMS else torch.promote_types(dtype, self.weight.dtype)

    def _add_norm(self: Any, x: Tensor, residual: Tensor | None, dropout: float) -> Tensor:
        if isinstance(self, nn.LayerNorm):
            return ops.add_norm(x, self.weight, self.bias, residual=residual, dropout=dropout, eps=self.eps)
        if own_class(self).__name__ in _PLAIN_RMS:
            return ops.add_norm(x, self.weight, eps=self.variance_epsilon, rms=True)
        return ops.add_norm(x, 1 + self.weight.float(), eps=self.eps, rms=True)

    def fused(self, x: Tensor, residual: Tensor | None = None, dropout: float = 0.0) -> Tensor:
        """The op's result has the residual's dtype, or else x's."""
        total = x.dtype if residual is None else torch.promote_types(x.dtype, residual.dtype)
        wanted = self._result_dtype(total, x.device)
        wide = torch.promote_types(total, wanted)
        x, residual = (x.to(wide), None) if residual is None else (x, residual.to(wide))
        return self._add_norm(x, residual, dropout).to(wanted)

    def forward(self, input: Tensor) -> Tensor:
        return self.fused(input) if self.takes(input) else super().forward(input)


class Join(Block):
    """The end of a post-LN sub-layer: its last matrix, dropout, the residual and the norm."""

    def forward(self: Any, hidden_states: Tensor, input_tensor: Tensor) -> Tensor:
        if not (_stands_alone(self.dropout, Dropout) and _stands_alone(self.LayerNorm, Norm)):
            return super().forward(hidden_states, input_tensor)
        if not self.LayerNorm.takes(input_tensor, _rate(self.dropout)):
            return super().forward(hidden_states, input_tensor)
        return self.LayerNorm.fused(self.dense(hidden_states), input_tensor, _rate(self.dropout))


class GatedFFN(Block):
    def forward(self: Any, x: Tensor) -> Tensor:
        if not (_stands_alone(self.act_fn, Activation) and _runs_fused(x)):
            return super().forward(x)
        gate, up = self.gate_proj(x), self.up_proj(x)
        if gate.dtype != up.dtype:
            return self.down_proj(self.act_fn(gate) * up)
        return self.down_proj(ops.activate(gate, _ACTIVATIONS[own_class(self.act_fn)], up=up))


class Linear(Block):
    """On a CPU where our product is the faster one."""

    def forward(self: Any, input: Tensor) -> Tensor:
        weight = self.weight if isinstance(self, nn.Linear) else self.weight.T
        return products.linear(input, weight, self.bias) if _takes(input, weight) else super().forward(input)


@torch.compiler.assume_constant_result
def _may_take(dtype: torch.dtype, requested: str) -> bool:
    return requested in ("auto", "cpu") and products.may_take(dtype)


def _takes(x: Any, weight: Tensor) -> bool:
    if not weight.is_cpu or not isinstance(x, Tensor) or type(weight) not in (nn.Parameter, Tensor):
        return False
    if weight.itemsize > 2 and not (_is_ordinary(x) and products.takes(x.numel() // x.shape[-1], weight)):
        return False
    alike = x.is_cpu and x.dtype == weight.dtype and x.shape[-1:] == weight.shape[1:]
    return alike and autocast_dtype(x.device) in (None, x.dtype) and _may_take(x.dtype, choice.requested_backend())


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return (products.linear if _takes(x, weight) else nn.functional.linear)(x, weight, bias)


@functools.cache
def _mixin(kind: type) -> type[Block] | None:
    if kind is nn.Dropout or kind in _ACTIVATIONS:
        return Dropout if kind is nn.Dropout else Activation
    name = kind.__name__ if kind.__module__.startswith("transformers.models.") else None
    if kind is nn.LayerNorm or name in (*_PLAIN_RMS, *_SHIFTED_RMS):
        return Norm
    return Join if name in _JOINS else GatedFFN if name in _GATED else None


def _candidates(module: nn.Module) -> Iterator[nn.Module]:
    """peft's layers keep their own dropouts, which a fused call reads and does not call."""
    yield module
    for child in () if hasattr(module, "adapter_layer_names") else module.children():
        yield from _candidates(child)


def swap_in(model: Any) -> None:
    """In a model of a known family."""
    module: Any
    for module in _candidates(model.base_model):
        mixin = _mixin(own_class(module))
        if mixin is Norm and (module.weight is None or module.weight.dim() != 1):
            continue
        if mixin is not None and not getattr(module, "inplace", False):
            swap(module, mixin)
    for module in model.modules():
        if own_class(module) in (nn.Linear, Conv1D) and module.weight.is_cpu and products.may_take(module.weight.dtype):
            swap(module, Linear)
