"""Unpadding where a whole layer cannot run on packed rows: each module that treats tokens alone gets them packed.

What lies between those, such as a convolution or the model's own attention, sees zeros at the padding.
"""

from typing import Any

import torch
from torch import Tensor, nn

from peft_kernels.models.batch.packing import Packing
from peft_kernels.models.patch import patch_set, torch_compat
from peft_kernels.models.patch.context import ForwardContext, LayerCall, current
from peft_kernels.models.patch.patch_set import Slot
from peft_kernels.models.spec.discovery.token_wise import SCALARS
from peft_kernels.models.spec.model_spec import ModelSpec

_READS_ENCODER = Slot[bool]("reads_encoder")


def packing_in(context: ForwardContext, of_encoder: bool = False) -> Packing | None:
    if (own := context.unpadding) is None or context.stack is None or context.call is None:
        return None
    return own.of_modules(context.stack, of_encoder)


def _packed(packing: Packing, call: LayerCall, states: Tensor) -> Tensor:
    """Once for all the modules that read it, and not at all where a module has just made it."""
    known, versions = call.packed.get(id(states)), None
    if known is not None and known[0] is packing:
        versions = torch_compat.version(states), torch_compat.version(known[2])
    if known is None or known[3] != versions:
        return _remember(packing, call, states, packing.pack(states))[2]
    return known[2]


def _remember(packing: Packing, call: LayerCall, padded: Tensor, packed: Tensor) -> tuple[Any, ...]:
    entry = call.packed[id(padded)] = packing, padded, packed, tuple(map(torch_compat.version, (padded, packed)))
    return entry


def _padded(packing: Packing, call: LayerCall, result: Tensor | None) -> Tensor | None:
    if result is None:
        return None
    if result.dim() < 3:  # as a router's logits are
        return packing.pad(result[None]).flatten(0, 1)
    return _remember(packing, call, packing.pad(result), result)[1]


def _call(module: nn.Module, /, *args: Any, **kwargs: Any) -> object:
    run = getattr(type(module), torch_compat.CALL)
    if torch.compiler.is_compiling() or (packing := packing_in(context := current(), _READS_ENCODER[module])) is None:
        return run(module, *args, **kwargs)
    tensors, call = [value for value in args if not isinstance(value, SCALARS)], context.call
    padded = tensors and all(isinstance(t, Tensor) and t.dim() > 2 and packing.is_padded(t) for t in tensors)
    if call is None or not (padded and all(isinstance(value, SCALARS) for value in kwargs.values())):
        return run(module, *args, **kwargs)
    output = run(module, *(_packed(packing, call, v) if isinstance(v, Tensor) else v for v in args), **kwargs)
    if isinstance(output, tuple):
        return tuple(_padded(packing, call, result) for result in output)
    return _padded(packing, call, output)


def laid_out_as(x: Tensor, h: Tensor) -> Tensor:
    """For an adapter, whose x and h may come from a module that is packed and from one that is not."""
    if x.numel() != h.numel() and (packing := packing_in(current())) is not None:
        x = packing.pack(x) if packing.is_padded(x) else packing.pad(x)
    return x if x.shape == h.shape else x.reshape(h.shape)


def patch(spec: ModelSpec) -> None:
    """Around the call and not as hooks, which would keep a layer from being fused whole."""
    for stack in spec.stacks:
        for layer, layout in zip(stack.layers, stack.layouts, strict=False):
            for path, reads_encoder in layout.token_wise:
                _READS_ENCODER[module := layer.get_submodule(path)] = reads_encoder
                patch_set.override_call(module, torch_compat.CALL, _call)
