"""The weight of a bitsandbytes layer: dequantised, or as the CPU's matmul reads it."""

import sys
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from peft_kernels.backends import choice, native
from peft_kernels.models.patch import patch_set
from peft_kernels.ops.arguments import autocast_dtype
from peft_kernels.ops.dora import Quantised
from peft_kernels.ops.products import FourBit

# Where this is set, a 4-bit layer is repacked as it first evaluates, for a kernel without a backward pass.
REPACKS = "support_avx512bf16_for_cpu"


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


def _is_array(tensor: Any, dtype: torch.dtype, count: int) -> bool:
    usual = type(tensor) is Tensor and tensor.is_cpu and tensor.dtype == dtype and tensor.is_contiguous()
    return usual and tensor.numel() == count


def four_bit_of(linear: Any) -> FourBit | None:
    """None unless all of it is here, in a known form. The kernel follows these sizes, and a file has given them."""
    if (state := getattr(linear.weight, "quant_state", None)) is None or state.quant_type not in ("nf4", "fp4"):
        return None
    data, shape = in_usual_layout(linear).data, (linear.out_features, linear.in_features)
    inner = state.state2 if state.nested else state
    if tuple(state.shape) != shape or state.dtype not in native.DTYPE_CODES or not data.is_contiguous():
        return None
    if any(size < 2 or size & (size - 1) for size in (state.blocksize, inner.blocksize)):
        return None
    count, codes = shape[0] * shape[1], data if data.dtype is torch.uint8 else data.view(torch.uint8)
    blocks, shifts = -(-count // state.blocksize), [own.blocksize.bit_length() - 1 for own in (state, inner)]
    arrays = [(codes, torch.uint8, (count + 1) // 2), (state.code, torch.float32, 16)]
    arrays += [(inner.absmax, torch.float32, -(-blocks // inner.blocksize) if state.nested else blocks)]
    double: Any = None, None, None
    if state.nested:
        double = state.absmax, inner.code, state.offset.float()
        arrays += zip(double, (torch.uint8, torch.float32, torch.float32), (blocks, 256, 1), strict=True)
    fields: Any = codes, state.code, inner.absmax, *double, *shifts, *shape, native.DTYPE_CODES[state.dtype]
    return FourBit(*fields) if all(_is_array(*array) for array in arrays) else None


def packed(linear: Any, x: Tensor) -> FourBit | None:
    """Where the CPU's kernels can take this layer's call on x."""
    if type(x) is not Tensor or x.is_nested or not (x.is_cpu and x.dim() and x.numel() and bits_of(linear) == 4):
        return None
    dtypes = x.dtype, autocast_dtype(x.device) or linear.compute_dtype or x.dtype
    usable = all(dtype in choice.KERNEL_DTYPES for dtype in dtypes) and x.shape[-1] == linear.in_features
    wanted = usable and choice.backend_for(choice.requested_backend(), x.device, dtypes[1], None) == "cpu"
    return four_bit_of(linear) if wanted else None


def keep_layout(linear: nn.Module) -> None:
    if getattr(linear, REPACKS, False):
        patch_set.set_attributes(linear, **{REPACKS: False})


def source(linear: Any, x: Tensor) -> Quantised:
    """With the dtype in which the layer itself would multiply x."""
    chosen = getattr(linear, "compute_dtype", None) and (linear.compute_type_is_set or x.dtype == torch.float16)
    weight = None if torch.compiler.is_compiling() else packed(linear, x)  # the norm's op takes a tensor
    return Quantised(partial(dequantised, linear), linear.compute_dtype if chosen else x.dtype, weight)
