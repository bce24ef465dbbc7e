"""Attention masks. transformers builds them as it would without us, and we note which ones a kernel can do without."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils

from peft_kernels.models.batch import packing as batch_packing
from peft_kernels.models.batch.packing import Packing
from peft_kernels.models.patch import torch_compat
from peft_kernels.models.patch.context import ForwardContext, current
from peft_kernels.models.patch.hf_compat import Arguments
from peft_kernels.ops.prefix_attention.call import HIDDEN

TAKE_A_MASK = ("sdpa", "eager", "flex_attention")  # any other, such as FlashAttention, goes by `is_causal`


class Pattern:
    """Of a mask that holds nothing but padding, and perhaps causality."""

    def __init__(self, causal: bool, padding: Tensor | None) -> None:
        self.causal, self.padding = causal, None if padding is None else padding[:, None, None, :]

    @functools.cached_property
    def leaves_no_row_empty(self) -> bool:
        return self.padding is None or bool((self.padding[..., :1] if self.causal else self.padding).any(-1).all())


def pattern_of(mask: object) -> Pattern | None:
    return vars(mask).get("pattern") if isinstance(mask, Tensor) and not torch.compiler.is_compiling() else None


def unbuilt_window(mask: Tensor | None) -> int | None:
    """Packed rows need no causal mask, and get an empty one. Its width is the window, or 0; for any other mask, None.

    Unlike a `Pattern`, a shape outlasts the copy to another device.
    """
    return mask.shape[3] if mask is not None and mask.dim() == 4 and mask.shape[2] == 0 else None


def _window(packing: Packing | None, plain: bool, call: Arguments) -> int:
    """Of a causal mask that offsets can replace, or -1. Holes count towards a window, and packing closes them."""
    if packing is None or plain:
        return -1 if packing is None else 0
    slides = call["local_size"] == getattr(call.get("config"), "sliding_window", None)
    return call["local_size"] if slides and not packing.has_holes else -1


def _for_our_kernel(ctx: ForwardContext, padding: Tensor) -> bool:
    """Without a prefix a GPU keeps SDPA, which is faster where transformers finds that it needs no mask."""
    adapted = ctx.state is not None and bool(ctx.state.registry.records)
    return adapted and (bool(ctx.prefixes) or padding.device.type not in batch_packing.GPUS)


def build_mask(build: Callable[..., Tensor | None], **call: Any) -> Tensor | None:
    """transformers allows a skip exactly where nothing was laid over the plain causal or bidirectional mask."""
    padding, queries, keys, past = call.get("attention_mask"), call["q_length"], call["kv_length"], call.get("q_offset")
    whole = not call.get("kv_offset") and (padding is None or padding.shape[-1] == keys)
    plain = whole and keys <= (call.get("local_size") or keys)
    bidirectional = plain and call.get("allow_is_bidirectional_skip")
    ends_together = call.get("allow_is_causal_skip") and type(past) is int and past + queries == keys
    causal, ctx = plain and ends_together, current()
    own = ctx.unpadding
    stack = 0 if own is not None and len(own.packings) == 1 else ctx.stack  # BERT makes its mask before the stack
    packing = None if own is None or stack is None or own.by_module or not ctx.verified else own.packings[stack]
    in_place = packing is not None and own is not None and stack in own.in_place
    if build is not masking_utils.sdpa_mask or (padding is None and not (packing and packing.shares)):
        mask = build(**call)
    elif causal and in_place and packing is not None and packing.pads_right:  # no token sees the padding
        mask, padding = build(**call | {"attention_mask": None}), None
    elif whole and ends_together and not past and not in_place and (window := _window(packing, plain, call)) >= 0:
        return torch.empty(1, 1, 0, window, dtype=torch.bool, device=call["device"])
    elif padding is not None and bidirectional and (packing is not None or _for_our_kernel(ctx, padding)):
        mask = padding[:, None, None, :]  # one row of keys, which the host need not read
    else:
        mask = build(**call)
    if mask is not None and not torch_compat.is_transformed() and (bidirectional or causal):
        vars(mask)["pattern"] = Pattern(not bidirectional, padding)
    return mask


def is_needless(mask: Tensor | None) -> bool:
    """Whether it is a row of keys of which none is padding. transformers would have given SDPA no mask."""
    return mask is not None and (pattern := pattern_of(mask)) is not None and not pattern.causal and bool(mask.all())


def simplified(original: str, is_causal: bool, mask: Tensor | None, verified: bool) -> tuple[Tensor | None, bool, bool]:
    """A mask and a causal flag that hide what `original` would; and whether that mask holds nothing but padding."""
    if mask is None:
        return None, is_causal and original != "eager", True
    if (pattern := pattern_of(mask)) is None or (original in TAKE_A_MASK and not verified):  # a hook may have edited it
        return mask, False, False
    if original not in TAKE_A_MASK:
        return pattern.padding, is_causal, True
    return pattern.padding, pattern.causal, True


def shows_all(mask: Tensor | None, length: int) -> bool:
    """Whether every query sees the first `length` keys."""
    if mask is None or torch.compiler.is_compiling():
        return mask is None
    return bool((mask[..., :length] == (mask.dtype == torch.bool)).all())


def behind(seen: Tensor, mask: Tensor | None, k: Tensor) -> Tensor:
    """With columns before its own, for a prefix of which each row has the keys in `seen`."""
    seen, keys = seen[:, None, None, :].to(k.device), k.shape[2]
    mask = seen.new_ones(1, 1, 1, keys) if mask is None else mask
    if mask.is_floating_point():
        seen = torch.zeros_like(seen, dtype=mask.dtype).masked_fill(~seen, -torch.inf)
    outer = (len(seen), *mask.shape[1:3])
    return torch.cat([seen.expand(*outer, -1), mask.expand(*outer, keys)], dim=3)


def leaves_no_row_empty(mask: Tensor) -> bool:
    if (pattern := pattern_of(mask)) is not None:
        return pattern.leaves_no_row_empty
    return bool((mask.amax(-1) > (False if mask.dtype == torch.bool else HIDDEN)).all())
