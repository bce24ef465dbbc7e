"""The attention of a fused model: our kernel where it gives the same numbers faster, else the model's own.

It stands in for "sdpa" or for "eager", takes that one's masks, and says which by its registered name.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, masking_utils
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.utils.output_capturing import _active_collector

from peft_kernels import ops
from peft_kernels.backends import choice
from peft_kernels.models.rows import ROWS_KEYWORD
from peft_kernels.models.swapping import is_watched
from peft_kernels.ops.arguments import product_dtype
from peft_kernels.ops.prefix_attention.api import kernel_limit
from peft_kernels.ops.prefix_attention.call import HIDDEN

STAND_INS = {"sdpa": "peft_kernels_sdpa", "eager": "peft_kernels_eager"}
ORIGINALS = {ours: original for original, ours in STAND_INS.items()}
PREFIX_KEYWORD = "peft_kernels_prefix"  # keys and values, [1, Hkv, L, D], that the mask covers and k and v lack
_WEIGHTS_KEYWORD = "peft_kernels_weights"
VENDOR_ON_GPU = "on a GPU the model's own attention is the default, until ours is measured to be faster"


def original_of(config: Any) -> str:
    """The implementation that the model asked for, whether or not ours stands in for it."""
    return ORIGINALS.get(config._attn_implementation, config._attn_implementation)


def own_eager(module: nn.Module) -> Callable[..., Any] | None:
    """transformers keeps it beside each model's classes."""
    for owner in type(module).__mro__:
        if found := getattr(sys.modules.get(owner.__module__), "eager_attention_forward", None):
            return found
    return None


def _has_kernel(q: Tensor, dropout: float) -> bool:
    if not dropout and choice.too_small(q):
        return False
    requested = choice.requested_backend()
    dtype = product_dtype(q)
    return requested != "auto" or choice.backend_for(requested, q.device, dtype, kernel_limit(q.shape[3])) == "cpu"


def collects_weights() -> bool:
    """GPT-2 does not hand `output_attentions` down, so what transformers is collecting is looked at too."""
    return any("attentions" in key for key in _active_collector.get() or ())


def replay_keywords(layer: nn.Module) -> dict[str, bool]:
    """Nothing is being collected when checkpointing replays a layer, which must still take the same path."""
    configs = (getattr(module, "config", None) for module in layer.modules())
    wanted = collects_weights() and any(getattr(c, "_attn_implementation", None) == STAND_INS["eager"] for c in configs)
    return {_WEIGHTS_KEYWORD: True} if wanted else {}


def _same_numbers(original: str, mask: Tensor | None, options: dict[str, Any]) -> bool:
    if options.get("s_aux") is not None or (original == "sdpa" and options.get("softcap") is not None):
        return False
    if mask is None or (original == "sdpa" and mask.dtype == torch.bool and options.get("position_bias") is None):
        return True
    if torch.compiler.is_compiling() or not (
        mask.is_floating_point() or (original == "sdpa" and mask.dtype == torch.bool)
    ):
        return False
    # Where a mask is added to the scores, a query that sees nothing (left padding) gets the mean of all values
    # and not our zeros. The loss reads such a position if the first real token has a label.
    return bool((mask.amax(-1) > (False if mask.dtype == torch.bool else HIDDEN)).all())


def _sees_whole_prefix(mask: Tensor | None, length: int, causal: bool) -> bool:
    if mask is None:
        return not causal
    return not torch.compiler.is_compiling() and bool((mask[..., :length] == (mask.dtype == torch.bool)).all())


def _fused(q: Tensor, k: Tensor, v: Tensor, prefix: Any, options: dict[str, Any], **seen: Any) -> tuple[Tensor, None]:
    prefix_k, prefix_v = prefix or (None, None)
    out = ops.prefix_attention(
        q, k, v, prefix_k, prefix_v, scale=options.get("scaling"), dropout=options.get("dropout", 0.0),
        softcap=options.get("softcap"), **seen,
    )  # fmt: skip
    return out.transpose(1, 2).contiguous(), None


def _attention(
    original: str, module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, **options: Any
) -> tuple[Tensor, Tensor | None]:
    if (rows := options.pop(ROWS_KEYWORD, None)) is not None:
        kernel = k.shape == v.shape and _has_kernel(q, options.get("dropout", 0.0))
        kernel = kernel and _same_numbers(original, None, options)
        return rows.attend(functools.partial(_attention, original), kernel, module, q, k, v, mask, options)
    prefix = options.pop(PREFIX_KEYWORD, None)
    causal = options.get("is_causal")
    causal = getattr(module, "is_causal", True) if causal is None else causal
    if (offsets := options.get("offsets")) is not None:
        return _fused(q, k, v, prefix, options, causal=causal, cu_seqlens=offsets[0], cu_seqlens_k=offsets[1])
    causal = bool(causal and original == "sdpa" and mask is None and q.shape[2] > 1)
    ours = k.shape == v.shape and _has_kernel(q, options.get("dropout", 0.0))
    ours = ours and _same_numbers(original, mask, options) and not (causal and k.shape[2] < q.shape[2])
    if ours and original == "eager":  # sdpa gives no weights either
        asked = options.get("output_attentions") or options.get(_WEIGHTS_KEYWORD)
        ours = not (asked or collects_weights() or is_watched(module, before=False))  # a hook is there to read them

    if prefix is not None and ours and _sees_whole_prefix(mask, prefix[0].shape[2], causal):
        mask = None if mask is None else mask[..., prefix[0].shape[2] :]
    elif prefix is not None:
        k, v = (torch.cat([p.expand(len(t), -1, -1, -1), t], dim=2) for p, t in zip(prefix, (k, v), strict=True))
        prefix = None
    if not ours:
        own: Any = sdpa_attention_forward if original == "sdpa" else own_eager(module)
        return own(module, q, k, v, mask, **options)

    bias = options.get("position_bias")
    if causal and k.shape[2] > q.shape[2]:  # a static cache's prefill: the rest of it is empty
        k, v, bias = k[:, :, : q.shape[2]], v[:, :, : q.shape[2]], None if bias is None else bias[..., : q.shape[2]]
    return _fused(q, k, v, prefix, options, mask=mask, causal=causal, position_bias=bias)


for _original, _mask in (("sdpa", masking_utils.sdpa_mask), ("eager", masking_utils.eager_mask)):
    AttentionInterface.register(STAND_INS[_original], functools.partial(_attention, _original))
    AttentionMaskInterface.register(STAND_INS[_original], _mask)
