"""PyTorch's varlen flash attention, over packed sequences.

`torch.nn.attention.varlen` has no dropout, and its arguments differ between versions. The operators under it have
dropout, GQA and a window, and the arguments that are passed here are those of every supported version.
"""

import math

import torch
from torch import Tensor

from peft_kernels.ops.prefix_attention.call import Call, Upstream, aligned

DEVICES = ("cuda",)  # the types that have the kernel


def obstacle(call: Call) -> str | None:
    """Why the kernel does not take the real keys of this call, or None."""
    q, size = call.q, call.q.shape[3]
    if q.device.type not in DEVICES or torch.version.hip is not None or q.itemsize != 2:
        return "the vendor's kernel takes packed sequences on NVIDIA's GPUs only, in half precision"
    if call.mask is not None or call.bias is not None or call.softcap or call.scale <= 0 or not call.k.shape[2]:
        return "the vendor's kernel takes no mask, bias or soft cap, and needs keys and a positive scale"
    if size % 8 or (size > 192 and (size != 256 or call.dropout)):  # the backward kernel needs an A100's shared memory
        return "the vendor's kernel takes head sizes that are multiples of 8 up to 192, and 256 without dropout"
    return None


def _rows(heads: Tensor) -> Tensor:
    """[1, H, T, D] to [T, H, D]."""
    return aligned(heads.squeeze(0).transpose(0, 1))


def _options(call: Call) -> dict[str, float]:
    if not call.window:
        return {"scale": call.scale}
    behind, ahead = call.reach
    return {"scale": call.scale, "window_size_left": behind, "window_size_right": ahead}


def _sequences(call: Call, longest: int) -> tuple[object, ...]:
    """With a longest length of 1, the kernel would take every sequence to have exactly one query."""
    longest = max(longest, 2) if longest else max(call.q.shape[2], call.k.shape[2], 2)
    return call.cu_seqlens, call.cu_seqlens_k, longest, longest


def attend(call: Call, longest: int) -> tuple[Tensor, Tensor]:
    """The output, [1, T, H, D], which autograd can differentiate, and lse, [H, T]. The dropout is PyTorch's own.

    No sequence has more than `longest` tokens; 0 says that this is not known.
    """
    out, lse, *_ = torch.ops.aten._flash_attention_forward.default(
        *map(_rows, call[:3]), *_sequences(call, longest), call.dropout, call.causal, False, **_options(call)
    )
    return out.unsqueeze(0), lse


def over_keys(call: Call, longest: int) -> tuple[Tensor, Tensor]:
    """As `vendor.over_keys`."""
    out, lse = attend(call, longest)
    return out.transpose(1, 2), lse.unsqueeze(0)


def grads_over_keys(call: Call, upstream: Upstream, longest: int) -> tuple[Tensor, ...]:
    unused = call.q.new_empty(2, dtype=torch.uint64)  # the state of a dropout that is off
    grads = torch.ops.aten._flash_attention_backward.default(
        *map(_rows, (upstream.d_out, *call[:3], upstream.out)), upstream.lse[0] * math.log(2),
        *_sequences(call, longest), 0.0, call.causal, unused, unused[0], **_options(call),
    )  # fmt: skip
    return tuple(grad.unsqueeze(0).transpose(1, 2) for grad in grads)
