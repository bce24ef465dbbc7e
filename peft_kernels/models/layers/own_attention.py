"""A prefix in an attention that our kernel cannot replace. The model's own code runs, with more keys in its softmax.

Behind transformers' `AttentionInterface`, as with sinks, they are put before the keys. Code that calls no interface,
such as DeBERTa's, is run in an `AttentionMode`, which adds them at its softmax.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from transformers.utils import TransformersKwargs

from peft_kernels.models.batch.packing import PackedAttention, Packing
from peft_kernels.models.layers import masks
from peft_kernels.models.patch.context import Prefix, current
from peft_kernels.models.patch.hf_compat import Arguments
from peft_kernels.models.patch.patch_set import Fused
from peft_kernels.models.patch.state import ATTENTION, HAS_PREFIX, HEADS
from peft_kernels.models.spec.found import Heads
from peft_kernels.ops.arguments import product_dtype

UNDERSTOOD = {  # of an attention function's options, those that our kernel honours or that change nothing
    *("dropout", "scaling", "is_causal", "softcap", "position_bias", "sliding_window"),  # a mask holds the window
    *("use_cache", "cache_position", "return_dict", "labels", "shift_labels", "ignore_index", "task_ids"),
    "deterministic",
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


class _Matmul(torch.autograd.Function):
    """`left @ right`, which saves what `saved` has of them: their real tokens. The padding's gradient is zero."""

    @staticmethod
    def forward(ctx: Any, left: Tensor, right: Tensor, restore: Callable[..., Any], *saved: Tensor) -> Tensor:
        ctx.save_for_backward(*saved)
        ctx.restore = restore
        return left @ right

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        left, right = (t.to(grad.dtype) for t in ctx.restore(*ctx.saved_tensors))
        wanted = ctx.needs_input_grad
        return grad @ right.mT if wanted[0] else None, left.mT @ grad if wanted[1] else None, None, None, None


def _real_rows(packing: Packing, heads: Tensor) -> Tensor:
    """Of [B, H, S, width] or [B × H, S, width]."""
    heads = heads.flatten(0, -3)
    return packing.for_heads(len(heads) // packing.shape[0]).pack(heads)


def _all_rows(packing: Packing, rows: Tensor, shape: torch.Size) -> Tensor:
    return packing.for_heads(shape[:-2].numel() // packing.shape[0]).pad(rows).view(shape)


class AttentionMode(TorchFunctionMode):
    """Follows one attention through its first batched matmul, its softmax and its next matmul.

    It adds a prefix to them, and with `rows` makes them save their real tokens alone.
    """

    def __init__(self, heads: Heads, prefix: Prefix | None, rows: PackedAttention | None = None) -> None:
        super().__init__()
        self.heads, self.prefix, self.rows, self.is_done = heads, prefix, rows, False
        self.q: Tensor | None = None
        self.count = 0  # of the weights of the model's own keys
        self.weights: Tensor | None = None  # the prefix's, [B, heads, queries, L]
        self.real: tuple[Tensor, Tensor] | None = None  # the softmax's result, and its real rows

    def _matmul(self, left: Tensor, right: Tensor, of_keys: bool) -> Tensor | None:
        """None unless they are laid out by the call's tokens."""
        rows, across = self.rows, right.mT if of_keys else right
        if rows is None or left.shape[:-2] != right.shape[:-2] or left.shape[:-2].numel() % rows.queries.shape[0]:
            return None
        if (left.shape[-2], across.shape[-2]) != (rows.queries.shape[1], rows.keys.shape[1]):
            return None
        shapes, known = (left.shape, across.shape), self.real

        def restore(*saved: Tensor) -> tuple[Tensor, Tensor]:
            first, second = map(_all_rows, (rows.queries, rows.keys), saved, shapes)
            return first, second.mT if of_keys else second

        with torch.no_grad():
            same = known is not None and known[0].data_ptr() == left.data_ptr() and known[0].is_contiguous()
            saved = known[1] if known and same else _real_rows(rows.queries, left), _real_rows(rows.keys, across)
        return _Matmul.apply(left, right, restore, *(t.detach() for t in saved))

    def _normalised(self, scores: Tensor, dtype: torch.dtype | None) -> Tensor:
        if self.rows is None or scores.shape[-2] != self.rows.queries.shape[1]:
            return scores.softmax(-1, dtype=dtype)
        real = _real_rows(self.rows.queries, scores).softmax(-1, dtype=dtype)
        self.real = _all_rows(self.rows.queries, real, scores.shape), real
        return self.real[0]

    def _softmax(self, scores: Tensor, dtype: torch.dtype | None) -> Tensor:
        assert self.q is not None
        self.count, prefix, size = scores.numel(), self.prefix, self.q.shape[-1]
        if prefix is None:
            return self._normalised(scores, dtype)
        q = self.q.reshape(-1, prefix.keys.shape[-3], *self.q.shape[-2:])
        more = (q @ prefix.keys[..., :size].to(q).mT * (size**-0.5 / self.heads.query_scale)).to(scores.dtype)
        if prefix.seen is not None:
            more = more.masked_fill(~prefix.seen.to(q.device)[:, None, None], -torch.inf)
        both = self._normalised(torch.cat([more, scores.reshape(*more.shape[:-1], -1)], dim=-1), dtype)
        (self.weights, own), self.real = both.split([more.shape[-1], scores.shape[-1]], dim=-1), None
        return own.contiguous().view(scores.shape)

    def _sdpa(self, prefix: Prefix, function: Any, args: tuple[Any, ...], kwargs: Arguments) -> Tensor:
        q, k, v, mask, causal, options = sdpa_arguments(*args, **kwargs)
        k, v = (t.repeat_interleave(q.shape[1] // t.shape[1], 1) for t in (k, v))
        self.is_done = True
        return function(q, *with_prefix(prefix, q, k, v, mask, causal, {})[:3], **options)

    def __torch_function__(self, function: Any, types: object, args: Any = (), kwargs: Any = None) -> object:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if name == SDPA and self.prefix is not None:
            return self._sdpa(self.prefix, function, args, kwargs)
        if name == "softmax" and self.q is not None and not self.count:
            return self._softmax(args[0], kwargs.get("dtype"))
        if name == "dropout" and self.weights is not None and not self.is_done and args[0].numel() == self.count:
            self.weights = function(self.weights, *args[1:], **kwargs | {"inplace": False})
        if self.is_done or name not in MATMULS:
            return function(*args, **kwargs)
        left, right = operands(name, args, kwargs)
        first, last = self.q is None and right.dim() > 2, left.numel() == self.count
        result = self._matmul(left, right, first) if (first or last) and name != "baddbmm" else None
        result = function(*args, **kwargs) if result is None else result
        self.q, self.is_done = left if first else self.q, last
        if last and self.prefix is not None and self.weights is not None:
            values = self.prefix.values[..., : result.shape[-1]].to(result)
            return result + (self.weights.to(result) @ values).view(result.shape)
        return result


class OwnAttention(Fused):
    """An attention that calls no interface, and whose softmax discovery has found."""

    optional = False
    keeps_name = True

    def fused(self, *args: Any, **kwargs: Any) -> Any:
        context, place = current(), ATTENTION[self]
        if context.stack is None and HAS_PREFIX.get(self):
            raise RuntimeError("a layer with a prefix was called on its own; its prefix is made by the whole model")
        prefix, own = context.prefixes.get(place), context.unpadding if torch.is_grad_enabled() else None
        rows = None if own is None or context.stack is None else own.of_attention(context.stack, place[0])
        rows = None if rows is not None and rows.queries.shares else rows  # it goes through the rows one by one
        if prefix is None and rows is None:
            return self.original(*args, **kwargs)
        return self._in_mode(prefix, rows, args, kwargs)

    @torch.compiler.disable
    def _in_mode(self, prefix: Prefix | None, rows: PackedAttention | None, args: Any, kwargs: Arguments) -> Any:
        with AttentionMode(HEADS[self], prefix, rows) as mode:
            output = self.original(*args, **kwargs)
        if prefix is not None and not mode.is_done:
            raise RuntimeError(f"{type(self).__name__} computed no softmax of q·k in this call, so it lost its prefix")
        return output
