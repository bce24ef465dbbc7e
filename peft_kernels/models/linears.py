"""A base model's matrix with LoRA, BitFit or HyperGrid on it.

A plain linear layer stays the same object, with a subclass in place of its class, and makes one fused call. Any other
module, such as a quantised layer or a norm, is called as before, and a hook adds to its result.
"""

import types
from typing import Any

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from peft_kernels import ops
from peft_kernels.models import blocks, siblings
from peft_kernels.models.call_state import chosen, frame
from peft_kernels.models.changes import ADAPTED
from peft_kernels.models.gating import gate_of
from peft_kernels.models.mixture import Mixture
from peft_kernels.models.record import active
from peft_kernels.models.swapping import hook_count, is_just, is_patched

LINEARS = (nn.Linear, Conv1D)


def weight_of(linear: Any) -> Tensor:
    """As [out, in]."""
    return linear.weight.T if isinstance(linear, Conv1D) else linear.weight


def shape_of(linear: Any) -> tuple[int, int]:
    """(out, in), of a quantised layer too."""
    return (linear.nf, linear.nx) if isinstance(linear, Conv1D) else (linear.out_features, linear.in_features)


def _bias(linear: Any) -> Tensor | None:
    bias = linear.bias
    if (change := active(linear, "bitfit")) is not None:
        bias = change(linear.weight.new_zeros(shape_of(linear)[0]) if bias is None else bias)
    return bias


def _gated(linear: Any, h: Tensor) -> Tensor:
    state, x, residual = frame.state, frame.ffn_input, frame.residual
    if state is None or state.gating is None or x is None:
        raise RuntimeError("a layer with HyperGrid was called on its own; the whole model finds its sequences")
    network = active(linear, "hypergrid")
    gate = gate_of(network, linear.gate_slot, state.gating, frame.layer, x, h)
    frame.ffn_input, frame.residual = x, residual  # a learned x0 has been through the FFN's first matrix since
    offsets = state.gating.sequences.offsets
    offsets = None if offsets is None else offsets.to(h.device)
    return ops.hypergrid_linear(h, weight_of(linear), _bias(linear), gate, cu_seqlens=offsets, backend=state.backend)


def _shared_update(linear: Any, x: Tensor) -> Any:
    """The update, where its weights may be read without calling it: FSDP2 and a device map fetch them for a call."""
    update = chosen(linear, "lora") if isinstance(linear, Adapted) and active(linear, "hypergrid") is None else None
    return (
        None
        if update is None or hook_count(update) or {linear.weight.device, update.up.device} != {x.device}
        else update
    )


def _mixed(linear: Any, x: Tensor, y: Tensor) -> Tensor:
    choice = frame.choice
    return choice.update(linear.lora, x, y) if isinstance(choice, Mixture) and "lora" in linear._modules else y


class Adapted(nn.Module):
    def forward(self: Any, x: Tensor) -> Tensor:
        if (result := siblings.take_result(self, x)) is not None:
            return result
        gated = _gated(self, x) if active(self, "hypergrid") is not None else None
        if (update := chosen(self, "lora")) is None:
            return _mixed(self, x, blocks.linear(x, weight_of(self), _bias(self))) if gated is None else gated
        if gated is not None:
            return update(x, base=gated)
        others = [other for other in siblings.take_waiting(self) if _shared_update(other, x) is not None]
        if not others or _shared_update(self, x) is None:
            return update(x, weight_of(self), _bias(self))
        projections = [_shared_update(layer, x).projection(weight_of(layer), _bias(layer)) for layer in (self, *others)]
        result, *theirs = ops.lora_linears(x, projections)
        siblings.leave_results(others, x, theirs)
        return result


class AdaptedLinear(Adapted, nn.Linear):
    pass


class AdaptedConv1D(Adapted, Conv1D):
    pass


_CLASSES: dict[type, type] = {nn.Linear: AdaptedLinear, Conv1D: AdaptedConv1D}


def _add_to_result(module: Any, args: tuple[Tensor, ...], y: Tensor) -> Tensor:
    update = chosen(module, "lora")
    y = _mixed(module, args[0], y) if update is None else update(args[0], base=y)
    if (change := active(module, "bitfit")) is not None:
        y = change(y, 1 if isinstance(module, (nn.Conv1d, nn.Conv2d)) else -1)
    return y


def is_plain(module: Any) -> bool:
    """Whether a subclass can do its work. accelerate's `forward`, for a device map, can be pointed at that."""
    known = is_just(module, *_CLASSES, *_CLASSES.values())
    return known and not is_patched(module) and type(module.weight) is nn.Parameter


def take_over(module: Any) -> None:
    if not is_plain(module):
        ADAPTED.change(module, module.register_forward_hook(_add_to_result, prepend=True))
        return
    ADAPTED.change(module, __class__=_CLASSES[type(module)])
    if "_old_forward" in vars(module):
        ADAPTED.change(module, _old_forward=types.MethodType(Adapted.forward, module))
