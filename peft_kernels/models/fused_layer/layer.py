"""A fused layer's `forward`: find its plan, and run the two blocks around the attention function."""

import operator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import cache_utils
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from peft_kernels.backends import choice, trust
from peft_kernels.models import forward
from peft_kernels.models.adapters.registry import base_modules, choice_in
from peft_kernels.models.fused_layer.parity import CONSUMED
from peft_kernels.models.fused_layer.parts import sublayers_of
from peft_kernels.models.fused_layer.planning import Plan, Setting, plan_layer
from peft_kernels.models.fused_layer.reading import Unfused
from peft_kernels.models.layers.attention import NAMES, Heads, plan_for
from peft_kernels.models.layers.blocks import is_ordinary
from peft_kernels.models.layers.matmuls import is_decoding
from peft_kernels.models.patch import hf_compat, patch_set, torch_compat
from peft_kernels.models.patch.context import current
from peft_kernels.models.patch.hf_compat import Arguments
from peft_kernels.models.patch.patch_set import Fused, Slot, original_class
from peft_kernels.models.patch.snapshot import Signature, snapshot_of
from peft_kernels.models.patch.state import LAYER
from peft_kernels.models.spec import user_code
from peft_kernels.models.spec.families import SubLayer
from peft_kernels.models.spec.found import heads_of
from peft_kernels.models.spec.model_spec import ModelSpec, parameters_of
from peft_kernels.ops import registration
from peft_kernels.ops.arguments import autocast_dtype
from peft_kernels.ops.blocks import node, whole_layer
from peft_kernels.ops.blocks.after_attention import after_attention, attach_recipe
from peft_kernels.ops.blocks.before_attention import before_attention
from peft_kernels.ops.blocks.plan import BeforeAttention, Norm

MOST_PLANS = 32  # of a layer
FEW_ROWS = 256  # as a tuned route counts them
DECODING = 64  # up to these rows, bitsandbytes multiplies on a GPU without dequantising
_NORMED = "peft_kernels_normed"  # on a layer's output, until the next layer takes it
_NOT_PASSED_ON = CONSUMED | set(hf_compat.CACHE_NAMES)


class Description(NamedTuple):
    sublayers: tuple[SubLayer, SubLayer]
    head_size: str | int  # the attribute that holds it, or what discovery found
    names: tuple[str, ...]  # of its arguments
    # One list for a stack: each layer's first norm as it last ran, with its module's parameters.
    first_norms: list[tuple[Norm, dict[str, Any]] | None]
    outcomes: dict[int, str | None]  # of the stack's last pass, by layer: why it was not fused


DESCRIPTION = Slot[Description]("fused_layer")


def planned(layer: nn.Module, device: torch.device, dtype: torch.dtype, rows: int, adapter: Any) -> Plan | str:
    """Or why the layer's modules are called one by one. A plan is made once for a snapshot and a setting."""
    autocast, requested = autocast_dtype(device), choice.requested_backend()
    if dtype not in choice.KERNEL_DTYPES or requested == "cuda":
        return f"no kernel of the backend {requested!r} takes {dtype}"
    if (backend := choice.backend_for(requested, device, autocast or dtype, None)) == "reference":
        return "it runs in plain PyTorch"
    if torch_compat.has_global_hooks() or torch_compat.is_replica(layer):
        return "a global module hook is set, or it is a replica of DataParallel"
    mixed = None if isinstance(adapter, str) else adapter.names
    few_rows = rows <= FEW_ROWS and backend == "triton"
    setting = Setting(backend, device, dtype, autocast, mixed, few_rows, torch.is_inference_mode_enabled())
    snapshot = current().snapshots.get(layer) or snapshot_of(layer, adapter)
    if (known := snapshot.memo.get(setting)) is not None and known[0].holds():
        plan = known[1]
    else:
        signature = Signature((snapshot := snapshot_of(layer, adapter)).modules)
        try:
            plan = plan_layer(layer, snapshot, *DESCRIPTION[layer][:2], adapter, setting)
        except Unfused as reason:
            plan = str(reason)
        if len(snapshot.memo) > MOST_PLANS:  # a server meets ever new mixes of adapters
            snapshot.memo.clear()
        if not trust.is_put_off(device):
            snapshot.memo[setting] = signature, plan
    if isinstance(plan, str):
        return plan
    replays = current().checkpointed is not None  # under reentrant checkpointing, first without gradients and then with
    if torch.is_grad_enabled() or any(plan.seeds) or replays:
        if plan.before.trains_base or plan.after.trains_base or mixed is not None:
            return "a weight of the base model trains, or the rows have different adapters"
    elif plan.before.quantised and not plan.before.unpacks and not layer.training and rows <= DECODING:
        return "bitsandbytes decodes with a kernel of its own"
    return plan


def _rotation(embeddings: Any, x: Tensor, size: int) -> tuple[Tensor, Tensor] | None:
    """cos and sin, where they are ordinary."""
    if type(embeddings) is not tuple or len(embeddings) != 2:
        return None
    (cos, sin), (batch, length, _) = embeddings, x.shape
    if not (type(cos) is type(sin) is Tensor) or cos.requires_grad or sin.requires_grad or cos.dtype != sin.dtype:
        return None
    fits = cos.shape == sin.shape and cos.shape in ((1, length, size), (batch, length, size))
    if not (fits and cos.device == sin.device == x.device and cos.dtype in choice.KERNEL_DTYPES):
        return None
    return embeddings


def _is_ordinary_cache(cache: object) -> bool:
    """Its `update` is called as a decoder-only model's attention calls it."""
    return type(cache).__module__ == cache_utils.__name__ and type(cache) is not cache_utils.EncoderDecoderCache


def _next_norm(layer: nn.Module, x: Tensor) -> tuple[Norm, Tensor] | None:
    """The next layer's, where its weight is at hand, as under FSDP2 it is not."""
    if (found := DESCRIPTION[layer].first_norms[LAYER[layer].index + 1]) is None:
        return None
    weight: Any = found[1].get("weight")
    usable = type(weight) is nn.Parameter and weight.device == x.device and weight.shape == x.shape[-1:]
    return (found[0], weight) if usable and weight.dtype in choice.KERNEL_DTYPES and weight.is_contiguous() else None


def _heads(plan: BeforeAttention, x: Tensor) -> Heads:
    (batch, length, _), size = x.shape, plan.head_size
    return *[(batch, linear.out // size, length, size) for linear in plan.qkv.members], *[plan.dtype] * 4, x.device


def _run(layer: nn.Module, x: Tensor, kwargs: Arguments) -> Tensor | str:
    """Or, with nothing changed, why the blocks do not cover the call."""
    context, own, (batch, length, width) = current(), LAYER[layer], x.shape
    if context.weights or context.observer is not None or kwargs.get("encoder_hidden_states") is not None:
        return "the call asks for the attention's weights, or brings an encoder's states"
    adapter, first_norms = choice_in(own.state.registry), DESCRIPTION[layer].first_norms
    handed, first_norms[own.index] = vars(x).pop(_NORMED, None), None
    plan = (context.checkpointed or {}).get(layer) or planned(layer, x.device, x.dtype, batch * length, adapter)
    if context.checkpointed is not None:
        context.checkpointed[layer] = plan
    if isinstance(plan, str):
        return plan
    backend, before, after = plan.backend, plan.before.parameters(), plan.after.parameters()
    module, first = plan.attention, plan.before.plan
    name = hf_compat.attention_name(module.config)
    kwargs = (forward.begin_attention(module, (x,), kwargs) or (None, kwargs))[1]
    cache = kwargs.get(hf_compat.CACHE_NAMES[0], kwargs.get(hf_compat.CACHE_NAMES[1]))
    rotation = _rotation(kwargs.get("position_embeddings"), x, first.head_size)
    if not (name in NAMES or "flash_attention" in name):
        return f"the attention is {name!r}"
    if not (cache is None or _is_ordinary_cache(cache)):
        return f"the cache is a {type(cache).__name__}"
    if width != plan.width or (rotation is None) != (first.rotary is None):
        return "its input or its rotary embedding has another shape, or that embedding trains"
    weights, later = plan.before.weights(before, adapter, x), plan.after.weights(after, adapter, x)
    if weights is None or later is None:
        return "the rows have different adapters, with dropout, shared prompts, or beyond the kernels"
    if is_decoding(x):
        weights, later = weights._replace(rounds=False), later._replace(rounds=False)

    normed = None
    if first.norm is not None and first.norm.rms:
        first_norms[own.index] = first.norm, plan.before.holders[first.norm.weight]
        now = first.norm, before[first.norm.weight], torch_compat.version(x)
        normed = handed[-1] if handed and all(map(operator.is_, handed[:2], now)) and handed[2] == now[2] else None
    seeds, second = node.seeds(backend, x.device, *plan.seeds), plan.after.plan
    joined, mask = _next_norm(layer, x) if context.verified and second.pre_norm else None, kwargs.get("attention_mask")
    options = {key: value for key, value in kwargs.items() if key not in _NOT_PASSED_ON}
    known = None
    if cache is None and whole_layer.takes(x, (weights, later)):
        known = plan_for(name, module, _heads(first, x), mask, plan.call.options | options)
    if known is not None and known[0].backend == backend:
        prefix = (None, None) if known[1] is None else known[1][:2]
        out, other = whole_layer.whole_layer(
            first, known[0], second, backend, (weights, later), x, rotation, prefix, seeds, normed, joined
        )
    else:
        q, k, v, residual = before_attention(first, backend, weights, x, rotation, seeds[0], normed)
        if cache is not None:
            if rotation is not None and not torch.is_grad_enabled():  # as the layer's own RoPE leaves it under autocast
                k = node.cast(k, torch.promote_types(k.dtype, rotation[0].dtype))
            k, v = cache.update(k, v, module.layer_idx, **{"kwargs": options} if plan.call.cache_takes_keywords else {})
        attended = ALL_ATTENTION_FUNCTIONS[name](module, q, k, v, mask, **plan.call.options, **options)[0]
        out, other = after_attention(
            second, backend, later, node.cast(attended, second.dtype), residual, seeds[1], joined
        )
    if context.verified and not second.pre_norm:
        attach_recipe(second, backend, later, out, other, torch_compat.is_sharded(layer))
    if joined is not None:
        vars(out)[_NORMED] = *joined, torch_compat.version(out), other
    return out


class FusedLayer(Fused):
    keeps_name = True  # FSDP and device maps find a layer by its class's name

    def fused(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return self.original(*args, **kwargs)
        own, out = DESCRIPTION[self], "the call is traced or transformed, or its input is no dense batch of rows"
        if args and is_ordinary(x := args[0]) and x.dim() == 3 and registration.is_plain((x,)):
            out = _run(self, x, dict(zip(own.names[1:], args[1:], strict=False)) | kwargs)  # type: ignore[assignment]
        elif (record := current().checkpointed) is not None:
            record.setdefault(self, out)
        own.outcomes[LAYER[self].index] = out if isinstance(out, str) else None
        return self.original(*args, **kwargs) if isinstance(out, str) else out


def fuse_layers(spec: ModelSpec) -> None:
    for stack in spec.stacks:
        shared: Any = [None] * (len(stack.layers) + 1), {}
        described = [own.sublayers for own in stack.layouts] or [stack.entry.sublayers] * len(stack.layers)
        for layer, own in dict(zip(stack.layers, described, strict=False)).items() if spec.family.adaptable else ():
            sublayers, kind = sublayers_of(own), original_class(layer)
            if sublayers and LAYER.get(layer) is not None and user_code.is_library_code(kind):
                size = shape[1] if (shape := heads_of(sublayers[0]).shape) else spec.family.head_size
                DESCRIPTION[layer] = Description(sublayers, size, parameters_of(kind), *shared)
                patch_set.swap(layer, FusedLayer)


def summary(model: nn.Module) -> list[str]:
    """A line for `explain`, once such layers have run."""
    stacks = {id(own.outcomes): own.outcomes for own in map(DESCRIPTION.get, base_modules(model)) if own}
    outcomes = [outcome for stack in stacks.values() for outcome in stack.values()]
    reasons = "; ".join(dict.fromkeys(filter(None, outcomes)))
    done = f"whole layers: {outcomes.count(None)} of {len(outcomes)} fused in the last call"
    return [done + (f"; not the others: {reasons}" if reasons else "")] if outcomes else []
