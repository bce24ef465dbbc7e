"""The attention and mask functions of an adapted model, registered with transformers under one name."""

from typing import Any

from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface, masking_utils

from peft_kernels import ops
from peft_kernels.backends import choice
from peft_kernels.models import flattening
from peft_kernels.models.call_state import KEYWORD, frame
from peft_kernels.models.mixture import behind_keys
from peft_kernels.models.record import active
from peft_kernels.models.rows import ROWS_KEYWORD
from peft_kernels.models.stand_in import collects_weights
from peft_kernels.ops.arguments import product_dtype
from peft_kernels.ops.prefix_attention.api import kernel_limit

IMPLEMENTATION = "peft_kernels"


def fused_attention(
    module: Any,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """k and v have been through the cache already, so the prefix never enters it."""
    if kwargs.get("output_attentions", module.config.output_attentions) or collects_weights():
        raise ValueError("output_attentions is set, but fused attention never builds the matrix of weights")
    if (rows := kwargs.pop(ROWS_KEYWORD, None)) is not None:
        state = kwargs.get(KEYWORD)
        backend = choice.requested_backend(None if state is None else state.backend)
        kernel = choice.prefers_op(backend, q.device, product_dtype(q), kernel_limit(q.shape[3]))
        options = kwargs | {"dropout": dropout, "scaling": scaling, "is_causal": is_causal}
        return rows.attend(fused_attention, kernel, module, q, k, v, mask, options)
    state, slot = kwargs.get(KEYWORD) or frame.state, getattr(module, "prefix_slot", None)
    prefix_k = prefix_v = None
    if slot is not None:
        if state is None:
            raise RuntimeError("a layer with a prefix was called on its own; its prefix is made by the whole model")
        if slot.layer in state.prefixes[slot.kind]:  # not while a prompt's own keys are being made
            prefix_k, prefix_v = (t.to(q.device, q.dtype) for t in state.prefixes[slot.kind][slot.layer])
    causal = bool(getattr(module, "is_causal", True) if is_causal is None else is_causal) and mask is None
    bias, seen = kwargs.get("position_bias"), state and slot and (state.prefix_masks or {}).get(slot[:2])
    if seen is not None and prefix_k is not None and prefix_v is not None:
        k, v, mask, bias = behind_keys((prefix_k, prefix_v), seen, k, v, mask, bias)
        prefix_k = prefix_v = None
    watch = None if state is None else state.watch
    gate_option: dict[str, Any] = {"return_gate": watch is not None}
    cu_seqlens, cu_seqlens_k = kwargs.get("offsets", (None, None))
    if state is not None and state.flattened is not None and not getattr(module, "crosses", False):
        if len(q) == 1 and k.shape[2] == q.shape[2]:
            cu_seqlens = state.flattened.to(q.device)
        else:
            mask = flattening.apart(mask, state.flattened.to(q.device), q, k)
    out: Any = ops.prefix_attention(
        q,
        k,
        v,
        prefix_k,
        prefix_v,
        mask=mask,
        causal=causal,  # a mask holds the causal pattern itself
        scale=scaling,
        dropout=dropout,
        gated=slot is None or slot.gated,
        softcap=None if getattr(module, "ignores_softcap", False) else kwargs.get("softcap"),  # as SDPA does
        position_bias=bias,
        cu_seqlens=cu_seqlens,
        cu_seqlens_k=cu_seqlens_k,
        backend=None if state is None else state.backend,
        **gate_option,
    )
    if watch is not None:
        out, gate = out
        watch(module, k, v, mask, gate)
    out = out.transpose(1, 2)
    if (adapter := active(module, "head_adapter")) is not None:
        out = adapter(q.transpose(1, 2), out)
    return out.contiguous(), None


def fused_mask(**call: Any) -> Tensor | None:
    """As for SDPA, but padding stays one row of keys, which the kernels skip without the host reading it."""
    padding, queries, keys = call.get("attention_mask"), call["q_length"], call["kv_length"]
    if call.get("mask_function") is masking_utils.bidirectional_mask_function:
        if padding is None:
            return None if call.get("allow_is_bidirectional_skip") else masking_utils.sdpa_mask(**call)
        if padding.shape[-1] == keys and not call.get("kv_offset"):
            return padding[:, None, None, :]
    # With more keys than queries, "no mask" would mean that the first query is aligned with the first key
    # (a static cache's prefill), and our causal flag aligns the last ones.
    if queries != 1 and queries != keys:
        call["allow_is_causal_skip"] = False
    return masking_utils.sdpa_mask(**call)


AttentionInterface.register(IMPLEMENTATION, fused_attention)
AttentionMaskInterface.register(IMPLEMENTATION, fused_mask)
