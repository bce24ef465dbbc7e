"""The attention function: our kernel where it gives the model's own numbers faster, or a method needs it.

It is registered with transformers under a name for each implementation that it replaces, and takes that one's masks.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig, masking_utils
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from peft_kernels import ops
from peft_kernels.backends import choice, trust
from peft_kernels.models.adapters.registry import chosen
from peft_kernels.models.batch import packing, sequences
from peft_kernels.models.batch.packing import PackedAttention
from peft_kernels.models.batch.shared_packing import SharedPacking
from peft_kernels.models.layers import masks, own_attention, row_by_row
from peft_kernels.models.layers.own_attention import UNDERSTOOD, behind
from peft_kernels.models.patch import hf_compat, torch_compat
from peft_kernels.models.patch.context import KEYWORD, ForwardContext, Prefix, current, plans
from peft_kernels.models.patch.hf_compat import Arguments
from peft_kernels.models.patch.state import ATTENTION, HAS_PREFIX, HEADS
from peft_kernels.models.spec import probe, user_code
from peft_kernels.ops.arguments import product_dtype
from peft_kernels.ops.prefix_attention import planned
from peft_kernels.ops.prefix_attention.api import kernel_limit, prefix_attention

FUSED = {"sdpa": "peft_kernels_sdpa", "eager": "peft_kernels_eager"}
ANY_OTHER = "peft_kernels"  # in an adapted model that asked for another implementation, such as FlashAttention
ORIGINALS = {ours: original for original, ours in FUSED.items()} | {ANY_OTHER: ANY_OTHER}
NAMES = tuple(ORIGINALS)
SDPA_ON_GPU = "on a GPU PyTorch's attention is the default: varlen flash attention on packed rows, and else SDPA"
Result = tuple[Tensor, Tensor | None]  # the output, and the weights
Heads = tuple[object, ...]  # the shapes of q, k and v, their dtypes, that of their products, and their device
Plan = planned.Plan | Callable[..., Result]  # our op, or the model's own function


def original_of(config: PreTrainedConfig) -> str:
    """The implementation that the model asked for, whether or not ours has replaced it."""
    name = hf_compat.attention_name(config)
    return next((original for original, ours in FUSED.items() if ours == name), name)


def fallback_reason(module: Any, probed: bool = False) -> str | None:
    """Why `fuse` leaves an attention as it is, or None. Discovery has `probed` its function already."""
    if (original := original_of(module.config)) not in FUSED:
        return f"the model asks for {original!r}"
    if module.config.output_attentions:
        return "output_attentions is set, and fused attention never builds the matrix of weights"
    if original == "eager" and getattr(module.config, "reorder_and_upcast_attn", False):
        return "reorder_and_upcast_attn is set"
    if not user_code.is_from(hf_compat.attention_function(original, module), "transformers."):
        return "its attention function is not one of transformers'"
    softmax = probed or _is_softmax(hf_compat.attention_function(original, module), module)
    return None if softmax else "in a probe, its own attention function was no plain softmax"


def _is_softmax(function: Callable[..., Result], module: nn.Module) -> bool:
    def run() -> bool:
        stub, heads = probe.stub_copy(module), getattr(module, "num_key_value_groups", 1)
        q, (k, v) = probe.values(1, heads, 5, 8), (2 * probe.values(2, 1, 1, 5, 9)[..., 1:])
        theirs = function(stub, q, k, v, None, scaling=0.7, position_ids=torch.arange(5)[None])[0].transpose(1, 2)
        ours = (ops.prefix_attention(q, k, v, None, None, scale=0.7, causal=causal) for causal in (False, True))
        return any(probe.agree(out, theirs) for out in ours)

    return bool(probe.attempt(run))


def adapt_replaces(name: str, module: nn.Module, needed: bool) -> bool:
    """A function of the user's stays, unless a method needs ours and a probe finds the two alike."""
    flash = masking_utils.ALL_MASK_ATTENTION_FUNCTIONS.get(name) is masking_utils.flash_attention_mask
    if flash or "flash" in name or name in masks.TAKE_A_MASK:
        return True
    return needed and name in ALL_ATTENTION_FUNCTIONS and _is_softmax(ALL_ATTENTION_FUNCTIONS[name], module)


def _is_foreign(module: nn.Module, context: ForwardContext) -> bool:
    """Whether discovery found its function to be no plain softmax, or did not meet it."""
    if (heads := HEADS.get(module)) is not None:
        return not heads.plain
    return context.state is not None and context.state.home is not None


class _Call:
    """One call of an attention module. Its k and v have been through the cache, which our prefixes never enter."""

    def __init__(
        self, name: str, module: nn.Module, mask: Tensor | None, options: Arguments, context: ForwardContext,
        plans: bool,
    ) -> None:  # fmt: skip
        """With `plans`, it leaves in `plan` how a later layer can do the same, if nothing else has to be looked at."""
        self.context, self.module, self.mask, self.options, key = context, module, mask, options, ATTENTION.get(module)
        self.kind = key[0] if key else None
        self.prefix = context.prefixes.get(key) if key else None
        self.plans = plans
        self.plan: Plan | None = None
        self.adapted = context.state is not None and bool(context.state.registry.records)
        self.original = name
        if name not in FUSED and context.state is not None and context.state.attention != "eager":
            self.original = context.state.attention
        if self.adapted and self.original == "sdpa":
            options["softcap"] = None  # SDPA has none
        flag = getattr(module, "is_causal", True) if options.get("is_causal") is None else options["is_causal"]
        if flag and self.original == "sdpa" and masks.is_needless(mask):
            self.mask = mask = None
        self.padding, self.causal, self.plain = masks.simplified(self.original, bool(flag), mask, context.verified)
        self.window = None if context.packed is None else masks.unbuilt_window(mask)
        if self.window is not None:
            self.causal, self.plain = self.original in masks.TAKE_A_MASK or bool(flag), True
        observed = context.observer is not None and not choice.is_traced()  # ONNX cannot hold the op's empty prefix
        observed = observed and not context.keeps_attention
        self.foreign = _is_foreign(module, context)
        self.needed = bool((self.prefix and not self.prefix.masked) or observed or self.original not in FUSED)
        self.needed = self.needed and not self.foreign
        self.function = hf_compat.attention_function(self.original, module)
        self.is_stock = user_code.is_from(self.function, "transformers.")
        self.unknown = [name for name, value in options.items() if value is not None and name not in UNDERSTOOD]

    def prefers_kernel(self, q: Tensor, v: Tensor, varlen: bool = False) -> bool:
        """`varlen`: the op can take packed rows as they are, which the model's own function cannot."""
        if self.needed or self.foreign or self.unknown or not self.is_stock or q.shape[3] != v.shape[3]:
            return self.needed
        capped = self.original == "sdpa" and self.options.get("softcap") is not None
        small = not (self.options.get("dropout") or (varlen and q.device.type in packing.GPUS)) and choice.too_small(q)
        if not self.adapted and (capped or small):
            return False
        backend = choice.requested_backend(self.context.backend)
        call = backend, q.device, product_dtype(q), kernel_limit(q.shape[3])
        anywhere = varlen or backend != "auto" or (self.adapted and self.original != "sdpa")
        return choice.prefers_op(*call) and (anywhere or choice.backend_for(*call) == "cpu")

    def kernel_takes_mask(self, q: Tensor, k: Tensor) -> bool:
        """Where a mask is added to the scores, a query that sees nothing gets the mean of all values, not our zeros.

        Left padding makes such queries, and the loss reads one if the first real token has a label.
        """
        if (mask := self.mask) is None:
            return not (self.causal and k.shape[2] < q.shape[2])
        selects = mask.dtype == torch.bool and self.original != "eager"
        if not (selects or mask.is_floating_point()) or (selects and self.options.get("position_bias") is None):
            return selects
        unreadable = torch_compat.is_transformed() or trust.is_capturing(mask.device)
        return self.adapted if unreadable else masks.leaves_no_row_empty(mask)

    def own(self, q: Tensor, k: Tensor, v: Tensor, **options: object) -> Result:
        return self.function(self.module, q, k, v, self.mask, **self.options | options)

    def on_kernel(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, longest: int = 0, **more: Any) -> Result:
        """Returns the output, and λ if that is asked for."""
        options, prefix, bias, observed = self.options, self.prefix, self.options.get("position_bias"), (k, v, mask)
        if not self.is_stock and self.original in FUSED:
            raise ValueError("the model's attention function was replaced, and a prefix needs ours; put it back")
        for name in (name for name in self.unknown if name in inspect.signature(self.function).parameters):
            raise ValueError(f"the model's attention takes {name}, which an attention with a prefix does not")
        if prefix is not None and prefix.seen is not None:  # before the keys, a mask can hide the shorter ones' ends
            bias = None if bias is None else F.pad(bias, (prefix.seen.shape[1], 0))
            mask, (k, v), prefix = masks.behind(prefix.seen, mask, k), behind(prefix, k, v), None
        prefix_k, prefix_v = (None, None) if prefix is None else (t.to(q.device, q.dtype) for t in prefix[:2])
        gated, with_gate = prefix is None or prefix.gated, more.pop("return_gate", False)
        more |= {"mask": mask, "causal": self.causal, "scale": options.get("scaling"), "position_bias": bias}
        more |= {"dropout": options.get("dropout", 0.0), "softcap": options.get("softcap")}
        tensors, backend = (q, k, v, prefix_k, prefix_v), self.context.backend
        replaced = ops.prefix_attention is not prefix_attention  # as by a comparison with plain PyTorch
        if (self.plans or longest) and gated and not (with_gate or replaced):
            self.plan = plan = planned.plan(*tensors, backend=backend, longest=longest, **more)
            if plan is not None:
                return plan.run(*tensors), None
        out = ops.prefix_attention(*tensors, gated=gated, return_gate=with_gate, backend=backend, **more)
        out, gate = out if isinstance(out, tuple) else (out, None)
        if self.context.observer is not None:
            self.context.observer(self.module, *observed, gate, q, options)
        return out.transpose(1, 2), gate

    def _offsets(self, rows: PackedAttention, shared: SharedPacking | None, device: torch.device) -> Arguments:
        """A prefix for each row becomes one for each sequence, the filler's too."""
        tree, prefix = shared and shared.sequences(device), self.prefix
        of_queries, of_keys = tree[:2] if tree else rows.offsets(device)
        if prefix and prefix.keys.dim() == 4 and 1 < len(prefix.keys) < len(of_queries) - 1:
            keys, values = (
                t.index_select(0, tree.owners.to(t.device)) if tree else torch.cat([t, t[:1].detach()])
                for t in prefix[:2]
            )
            self.prefix, self.plans = prefix._replace(keys=keys, values=values), False
        offsets = {"cu_seqlens": of_queries, "cu_seqlens_k": None if of_keys is of_queries else of_keys}
        return offsets | ({"shared_lengths": tree.shared_lengths} if tree else {})

    def packed(self, rows: PackedAttention, q: Tensor, k: Tensor, v: Tensor, kept: tuple[Tensor, ...]) -> Result:
        """The kernel takes the rows' offsets. Under any other mask, or a bias, attention alone sees the padding.

        `kept` is the padded keys and values that a cache gave back, if there is one.
        """
        varlen = self.plain and self.options.get("position_bias") is None
        varlen = varlen and (rows.queries is rows.keys or not self.causal)
        varlen = varlen and not (kept and kept[0].shape[2] != rows.keys.shape[1])  # the cache held a prefix
        varlen = varlen and not (self.prefix and self.prefix.seen is not None)
        shared = rows.queries if isinstance(rows.queries, SharedPacking) else None
        reads_padding = shared is not None and shared.kept is not shared.real
        if shared is not None:
            varlen = varlen and self.causal and shared.padding_sees_nothing
            varlen = varlen and not (reads_padding and self.original == "eager")
        if (kernel := self.prefers_kernel(q, v, varlen)) and varlen:
            longest = max(rows.queries.longest, rows.keys.longest) if q.device.type in packing.GPUS else 0
            offsets = self._offsets(rows, shared, q.device)
            return self.on_kernel(q, k, v, None, longest, window=self.window or None, **offsets)
        self.plans = False
        if self.window is not None:
            self.mask = rows.keys.mask(q.device, self.window)
            self.padding = self.mask if self.window else rows.keys.mask(q.device)
        unseen = self.prefix is None and not (kept and kept[0].shape[2] != rows.keys.shape[1]) and not self.needed
        if unseen and HEADS.get(self.module) and row_by_row.takes(rows, q, self.mask, self.options):
            function = functools.partial(self.function, self.module)
            return row_by_row.attend(function, rows, q, k, v, self.mask, self.options), None
        q, (k, v) = rows.queries.pad_heads(q), kept or rows.padded_keys(k, v)
        kernel = kernel and (not reads_padding or self.kernel_takes_mask(q, k))
        return rows.queries.pack(self.padded(q, k, v, kernel)[0]), None

    def padded(self, q: Tensor, k: Tensor, v: Tensor, kernel: bool) -> Result:
        asked = self.context.weights or self.options.get("output_attentions")
        if asked and self.adapted and self.original != "eager":
            raise ValueError("output_attentions is set, but only attn_implementation='eager' builds the weights")
        weighs = self.original == "eager" and bool(asked or user_code.is_hooked(self.module))  # a hook may read them
        kernel, mask, length = self.needed or (kernel and not weighs), self.padding, q.shape[2]
        if self.prefix and self.prefix.masked and kernel and masks.shows_all(mask, self.prefix.keys.shape[2]):
            mask = None if mask is None else mask[..., self.prefix.keys.shape[2] :]
        elif self.prefix and self.prefix.masked:
            (k, v), self.prefix = behind(self.prefix, k, v), None
        if not kernel:
            if self.context.observer is not None:
                self.context.observer(self.module, k, v, self.mask, None, q, self.options)
            if self.prefix is not None:
                given = self.prefix, q, k, v, self.mask, self.causal, self.options
                (k, v, self.mask, self.options), self.plans = own_attention.with_prefix(*given), False
                out, weights = self.own(q, k, v)
                return out, None if weights is None else weights[..., self.prefix.keys.shape[-2] :]
            if self.plans:
                self.plan = functools.partial(_own, self.function, self.mask, self.options.get("softcap"))
            return self.own(q, k, v)
        if self.mask is None and self.causal and k.shape[2] > length > 1:  # a static cache's prefill: the rest is empty
            k, v, bias, self.plans = k[:, :, :length], v[:, :, :length], self.options.get("position_bias"), False
            self.options["position_bias"] = None if bias is None else bias[..., :length]
        offsets = self.context.flattened if self.kind == "self" else None
        if offsets is not None and (len(q) > 1 or k.shape[2] != length):
            mask, offsets = sequences.apart(mask, offsets.to(q.device), q, k), None
        offsets = None if offsets is None else offsets.to(q.device)
        out, gate = self.on_kernel(q, k, v, mask, cu_seqlens=offsets, return_gate=weighs or bool(self.context.observer))
        weights = self.own(q, k, v, dropout=0.0)[1] if weighs else None
        if weights is not None and gate is not None and self.prefix and self.prefix.gated:  # the text's share of them
            weights = weights * (1 - gate[..., None]).to(weights)
        return out, weights


def _own(function: Callable[..., Result], mask: object, softcap: object, /, *tensors: Any, **options: Any) -> Result:
    if "softcap" in options:
        options["softcap"] = softcap
    return function(*tensors, mask, **options)


def _key(
    name: str, context: ForwardContext, module: nn.Module, heads: Heads, mask: Tensor | None, options: Arguments
) -> tuple[object, ...] | None:
    """All that a `_Call` goes by and that can differ between the layers of a pass; None for a call with no plan."""
    get, place = options.get, ATTENTION.get(module)
    if context.observer is not None or context.weights or get("output_attentions") or get("position_bias") is not None:
        return None
    prefix = context.prefixes.get(place) if place else None
    if prefix is not None and (prefix.masked or prefix.seen is not None or not prefix.gated):
        return None
    if not UNDERSTOOD.issuperset(options) and any(options[name] is not None for name in options.keys() - UNDERSTOOD):
        return None
    if not (mask is None or isinstance(mask, Tensor)) or torch_compat.is_transformed():
        return None
    if name == "eager" and user_code.is_hooked(module):  # a hook may read the weights
        return None
    rows = place and context.packed and context.packed[place[0]][:2]
    return (
        name, type(module), HEADS.get(module), context.state, place and place[0], rows, heads, torch.is_grad_enabled(),
        None if mask is None else (id(mask), torch_compat.version(mask)), None if prefix is None else prefix.keys.shape,
        getattr(module, "is_causal", True), get("is_causal"), get("dropout"), get("scaling"), get("softcap"),
    )  # fmt: skip


def plan_for(
    name: str, module: nn.Module, heads: Heads, mask: Tensor | None, options: Arguments
) -> tuple[planned.Plan, Prefix | None] | None:
    """Where `attention` would only follow an earlier layer's plan for such a call: that plan, and the prefix."""
    context, place, options = options.get(KEYWORD) or current(), ATTENTION.get(module), dict(options)
    options.pop(KEYWORD, None)
    if not (known := plans()) or place is None or context.stack is None or chosen(module, "head_adapter") is not None:
        return None
    if context.packed is not None and context.packed[place[0]][2:] != (None, None):
        return None
    if name not in ORIGINALS:
        return None
    plan = known.get((_key(ORIGINALS[name], context, module, heads, mask, options), ()), (None,))[0]
    return (plan, context.prefixes.get(place)) if isinstance(plan, planned.Plan) else None


def _by_module(context: ForwardContext, kind: str, q: Tensor, k: Tensor) -> PackedAttention | None:
    """Where its module has made the heads of padded rows, and attention itself can do without the padding."""
    rows = context.unpadding and context.stack is not None and context.unpadding.of_attention(context.stack, kind)
    fits = rows and rows.queries.shape == (len(q), q.shape[2]) and rows.keys.shape == (len(k), k.shape[2])
    return rows if rows and fits else None


def attention(
    name: str, /, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor, **options: Any
) -> Result:
    """With the names by which a model may pass the arguments."""
    return _attention(name, module, query, key, value, attention_mask, options)


def _attention(
    name: str, module: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: Tensor, options: Arguments
) -> Result:
    """The first layer of a pass works out how to run, and the others that are like it follow its plan."""
    context, place = options.pop(KEYWORD, None) or current(), ATTENTION.get(module)
    if context.stack is None and HAS_PREFIX.get(module):
        raise RuntimeError("a layer with a prefix was called on its own; its prefix is made by the whole model")
    kind, prefix = (place[0], context.prefixes.get(place)) if place else (None, None)
    rows = None if context.packed is None or kind is None else context.packed[kind]
    kept: tuple[Tensor, ...] = ()
    if rows is not None:
        k, v = rows.all_keys(k, v)
        kept = () if rows.keep is None else rows.padded_keys(k, v)
    elif kind is not None and (rows := _by_module(context, kind, q, k)) is not None:
        (k, v), q = map(rows.keys.pack_heads, (k, v)), rows.queries.pack_heads(q)
        context = context._replace(packed={kind: rows})
    known, key = plans(), None
    if known is not None:
        heads = q.shape, k.shape, v.shape, q.dtype, k.dtype, v.dtype, product_dtype(q), q.device
        key = _key(name, context, module, heads, mask, options)
        key = key and (key, kept and kept[0].shape)
    plan = None if known is None else known.get(key, (None,))[0]
    if isinstance(plan, planned.Plan):
        out, weights = plan.run(q, k, v, *((None, None) if prefix is None else prefix[:2])), None
    elif plan is not None:
        out, weights = plan(module, q, k, v, **options)
    else:
        call = _Call(name, module, mask, options, context, key is not None)
        if rows is not None:
            out, weights = call.packed(rows, q, k, v, kept)
        else:
            kernel = call.needed or (call.prefers_kernel(q, v) and call.kernel_takes_mask(q, k))
            out, weights = call.padded(q, k, v, kernel)
        if known is not None and call.plans:
            known[key] = call.plan, mask  # while the mask lives, no other has its id
    if (adapter := chosen(module, "head_adapter")) is not None:
        out = adapter(q.transpose(1, 2), out)
    if rows is not None and context.unpadding is not None and context.unpadding.by_module:
        out = rows.queries.pad(out)
    return out.contiguous(), weights


for _name, _original in ORIGINALS.items():
    _build = masking_utils.eager_mask if _original == "eager" else masking_utils.sdpa_mask
    AttentionInterface.register(_name, functools.partial(attention, _original))
    AttentionMaskInterface.register(_name, functools.partial(masks.build_mask, _build))
