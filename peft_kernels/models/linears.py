"""A base model's linear layer that `adapt` has changed: the same object, with a subclass in place of its class."""

import types
from typing import Any

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from peft_kernels import ops
from peft_kernels.models.call_state import frame
from peft_kernels.models.gating import gate_of


def weight_of(linear: Any) -> Tensor:
    """As [out, in]."""
    return linear.weight.T if isinstance(linear, Conv1D) else linear.weight


def _gated(linear: Any, h: Tensor) -> Tensor:
    state, x = frame.state, frame.ffn_input
    if state is None or state.gating is None or x is None:
        raise RuntimeError("a layer with HyperGrid was called on its own; the whole model finds its sequences")
    [network] = linear.hypergrid.values()
    gate = gate_of(network, linear.gate_slot, state.gating, frame.layer, x, h)
    frame.ffn_input = x  # a learned x0 has been through the FFN's first matrix since
    offsets = state.gating.sequences.offsets
    offsets = None if offsets is None else offsets.to(h.device)
    return ops.hypergrid_linear(h, weight_of(linear), linear.bias, gate, cu_seqlens=offsets, backend=state.backend)


class Adapted(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return _gated(self, x)


class AdaptedLinear(Adapted, nn.Linear):
    pass


class AdaptedConv1D(Adapted, Conv1D):
    pass


_CLASSES: dict[type, type] = {nn.Linear: AdaptedLinear, Conv1D: AdaptedConv1D}


def check_plain(linear: nn.Module, path: str, method: object) -> None:
    if type(linear) not in _CLASSES:
        raise ValueError(f"{method} needs the weight of {path}, which is a {type(linear).__name__}, not a plain linear")
    if "forward" in vars(linear) and "_old_forward" not in vars(linear):
        raise ValueError(f"{method} has to run {path}, whose forward has been replaced")


def take_over(linear: Any) -> None:
    linear.__class__ = _CLASSES[type(linear)]
    if "_old_forward" in vars(linear):  # what accelerate calls in a model with a device map
        linear._old_forward = types.MethodType(Adapted.forward, linear)
