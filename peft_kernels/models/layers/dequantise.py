"""The weight of a bitsandbytes layer, for DoRA's norm and for a fused layer."""

import sys
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from peft_kernels.models.patch import patch_set
from peft_kernels.ops.dora import Quantised


def bits_of(linear: Any) -> int | None:
    """4 or 8 for a layer of bitsandbytes whose weight can be dequantised, and else None."""
    bnb, kind = sys.modules.get("bitsandbytes"), patch_set.original_class(linear)
    if bnb is None or kind is nn.Linear:
        return None
    if kind in (bnb.nn.Linear4bit, bnb.nn.LinearNF4, bnb.nn.LinearFP4):
        return None if getattr(linear.weight, "quant_state", None) is None else 4
    if kind is bnb.nn.Linear8bitLt and type(linear.weight) is bnb.nn.Int8Params:
        return 8 if linear.weight.dtype == torch.int8 else None
    return None


def dequantised(linear: Any) -> Tensor:
    functional, weight = sys.modules["bitsandbytes"].functional, linear.weight
    if bits_of(linear) == 8:  # the layer's first call moves the scales into its state
        scales = weight.SCB if linear.state.SCB is None else linear.state.SCB
        return functional.int8_vectorwise_dequant(weight.data, scales.to(weight.device))
    weight = in_usual_layout(linear)
    return functional.dequantize_4bit(weight.data, weight.quant_state)


def is_repacked(linear: Any) -> bool:
    """On some CPUs a 4-bit layer repacks its weight for inference, and that layout cannot be dequantised."""
    return getattr(linear.weight.quant_state, "packing_format_for_cpu", False)


def in_usual_layout(linear: Any) -> Any:
    if is_repacked(linear):
        linear.state_dict()  # which undoes that, but leaves scales that were not quantised as they were repacked
        if (state := linear.weight.quant_state).absmax.dim() == 2:
            state.absmax = state.absmax.T.flatten().float()
    return linear.weight


def keep_layout(linear: nn.Module) -> None:
    if getattr(linear, "support_avx512bf16_for_cpu", False):
        patch_set.set_attributes(linear, support_avx512bf16_for_cpu=False)


def source(linear: Any, x: Tensor) -> Quantised:
    """With the dtype in which the layer itself would multiply x."""
    chosen = getattr(linear, "compute_dtype", None) and (linear.compute_type_is_set or x.dtype == torch.float16)
    return Quantised(partial(dequantised, linear), linear.compute_dtype if chosen else x.dtype)
