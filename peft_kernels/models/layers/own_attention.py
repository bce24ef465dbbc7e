"""A prefix in an attention that our kernel cannot replace. The model's own code runs, with more keys in its softmax.

Behind transformers' `AttentionInterface`, as with sinks, they are put before the keys. Code that calls no interface,
such as DeBERTa's, is run in a `PrefixMode`, which adds them at its softmax.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from transformers.utils import TransformersKwargs

from peft_kernels.models.layers import masks
from peft_kernels.models.patch.context import Prefix, current
from peft_kernels.models.patch.hf_compat import Arguments
from peft_kernels.models.patch.patch_set import Fused
from peft_kernels.models.patch.state import ATTENTION, HEADS
from peft_kernels.models.spec.found import Heads
from peft_kernels.ops.arguments import product_dtype

UNDERSTOOD = {  # of an attention function's options, those that our kernel honours or that change nothing
    *("dropout", "scaling", "is_causal", "softcap", "position_bias", "sliding_window"),  # a mask holds the window
    *("use_cache", "cache_position", "return_dict", "labels", "shift_labels", "ignore_index", "task_ids"),
    *("token_type_ids", "encoder_hidden_states", "encoder_attention_mask", *TransformersKwargs.__annotations__),
}
MATMULS, SDPA = ("matmul", "__matmul__", "bmm", "baddbmm"), "scaled_dot_product_attention"


def behind(prefix: Prefix, k: Tensor, v: Tensor) -> tuple[Tensor, ...]:
    """Where keys and values differ in size, a prefix has the larger one, and the smaller takes a part of it."""
    dtype = product_dtype(k)  # a CPU's autocast refuses to join tensors in the other half precision
    pairs = ((p[..., : t.shape[3]], t) for p, t in zip(prefix[:2], (k, v), strict=True))
    return tuple(torch.cat([p.to(t.device, dtype).expand(len(t), -1, -1, -1), t.to(dtype)], dim=2) for p, t in pairs)


def _seen(prefix: Prefix, rows: int, device: torch.device) -> Tensor:
    everything = torch.ones(rows, prefix.keys.shape[-2], dtype=torch.bool, device=device)
    return everything if prefix.seen is None else prefix.seen.to(device)


def with_prefix(
    prefix: Prefix, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, options: Arguments
) -> tuple[Tensor, Tensor, Tensor, Arguments]:
    """The keys, values, mask and options for an attention function. `causal` counts where there is no mask."""
    if mask is None:
        mask = q.new_zeros(1, 1, q.shape[2], k.shape[2])
        if causal and q.shape[2] > 1:
            mask = torch.full_like(mask, torch.finfo(q.dtype).min).triu(1)
    if (bias := options.get("position_bias")) is not None:
        options = options | {"position_bias": F.pad(bias, (prefix.keys.shape[-2], 0))}
    keys, values = behind(prefix, k, v)
    return keys, values, masks.behind(_seen(prefix, len(q), q.device), mask[..., : k.shape[2]], k), options


def operands(name: str, args: tuple[Any, ...], kwargs: Arguments) -> tuple[Tensor, Tensor]:
    """Of one of `MATMULS`, or of an `einsum`."""
    given = [*args, *(kwargs[key] for key in ("input", "batch1", "batch2", "other", "mat2") if key in kwargs)]
    *_, left, right = given[1] if name == "einsum" and isinstance(given[1], (tuple, list)) else given
    return left, right


def sdpa_arguments(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Any = None, dropout_p: float = 0.0, is_causal: bool = False,
    **options: Any,
) -> tuple[Tensor, Tensor, Tensor, Any, bool, Arguments]:  # fmt: skip
    return query, key, value, attn_mask, is_causal, options | {"dropout_p": dropout_p}


class PrefixMode(TorchFunctionMode):
    """Takes q from the first batched matmul, widens the softmax, and adds the prefix's values to the next matmul."""

    def __init__(self, prefix: Prefix, heads: Heads) -> None:
        super().__init__()
        self.prefix, self.heads, self.is_done = prefix, heads, False
        self.q: Tensor | None = None
        self.weights: Tensor | None = None  # the prefix's, [B, heads, queries, L]
        self.count = 0  # of the weights of the model's own keys

    def _softmax(self, scores: Tensor, dtype: torch.dtype | None) -> Tensor:
        assert self.q is not None
        keys, size = self.prefix.keys.to(self.q), self.q.shape[-1]
        q = self.q.reshape(-1, keys.shape[-3], *self.q.shape[-2:])
        more = (q @ keys[..., :size].mT * (size**-0.5 / self.heads.query_scale)).to(scores.dtype)
        if self.prefix.seen is not None:
            more = more.masked_fill(~self.prefix.seen.to(q.device)[:, None, None], -torch.inf)
        both = torch.cat([more, scores.reshape(*more.shape[:-1], -1)], dim=-1).softmax(-1, dtype=dtype)
        self.weights, own = both.split([more.shape[-1], scores.shape[-1]], dim=-1)
        self.count = own.numel()
        return own.contiguous().view(scores.shape)

    def __torch_function__(self, function: Any, types: object, args: Any = (), kwargs: Any = None) -> object:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if name == SDPA:
            q, k, v, mask, causal, options = sdpa_arguments(*args, **kwargs)
            self.is_done = True
            return function(q, *with_prefix(self.prefix, q, k, v, mask, causal, {})[:3], **options)
        if name == "softmax" and self.q is not None and self.weights is None:
            return self._softmax(args[0], kwargs.get("dtype"))
        result = function(*args, **kwargs)
        if self.is_done or name not in (*MATMULS, "dropout"):
            return result
        if name == "dropout":
            if self.weights is not None and result.numel() == self.count:
                self.weights = function(self.weights, *args[1:], **kwargs | {"inplace": False})
            return result
        left, right = operands(name, args, kwargs)
        if self.q is None and right.dim() > 2:
            self.q = left
        elif self.weights is not None and left.numel() == self.count:
            values, self.is_done = self.prefix.values[..., : result.shape[-1]].to(result), True
            return result + (self.weights.to(result) @ values).view(result.shape)
        return result


class PrefixedAttention(Fused):
    optional = False
    keeps_name = True

    def fused(self, *args: Any, **kwargs: Any) -> Any:
        if current().stack is None:
            raise RuntimeError("a layer with a prefix was called on its own; its prefix is made by the whole model")
        if (prefix := current().prefixes.get(ATTENTION[self])) is None:
            return self.original(*args, **kwargs)
        with PrefixMode(prefix, HEADS[self]) as mode:
            output = self.original(*args, **kwargs)
        if not mode.is_done:
            raise RuntimeError(f"{type(self).__name__} computed no softmax of q·k in this call, so it lost its prefix")
        return output
