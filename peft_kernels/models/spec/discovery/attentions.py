"""Finding a layer's attentions in a trace, and how each computes."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from peft_kernels import ops
from peft_kernels.models.batch.sequences import visible
from peft_kernels.models.layers import own_attention
from peft_kernels.models.layers.own_attention import MATMULS, SDPA, UNDERSTOOD, operands
from peft_kernels.models.patch import hf_compat
from peft_kernels.models.patch.context import Prefix
from peft_kernels.models.spec import probe, user_code
from peft_kernels.models.spec.discovery.trace import Call, InterfaceCall, Op, Trace, tensors_in
from peft_kernels.models.spec.found import Heads

_UNKNOWN = "computes something other than one softmax of q·k over whole rows"


class Attention(NamedTuple):
    call: Call
    qkv: tuple[Tensor, ...]
    keys: int  # how many a query meets
    causal: bool
    heads: Heads
    mask: object = None
    whole: bool = False  # whether it gets the layer's own mask, and the stack's keyword arguments


def _hidden_prefix(rows: int, shape: tuple[int, int]) -> Prefix:
    """One that no row sees, and that must therefore change nothing."""
    keys = probe.values(shape[0], 3, shape[1])
    return Prefix(keys, keys, seen=torch.zeros(rows, 3, dtype=torch.bool))


def _is_plain(found: InterfaceCall) -> bool:
    """Under both implementations, since a user may switch, and with scores so large that a cap shows."""
    module, options = found.call.module, dict[str, Any](found.options, dropout=0.0)
    q, k, v = (gain * probe.values(*t[:1, :, :8].shape) for gain, t in zip((9, 4, 1), found.heads, strict=True))
    unknown = [name for name, value in options.items() if value is not None and name not in UNDERSTOOD]
    if unknown or q.shape[3] != v.shape[3] or k.shape[1] != v.shape[1]:
        return False
    if (bias := options.get("position_bias")) is not None:
        bias = options["position_bias"] = bias[:1, :, :8, :8].detach()
    for name in ("sdpa", "eager"):
        if not user_code.is_from(function := hf_compat.attention_function(name, module), "transformers."):
            continue  # it is never replaced
        own = options | {"softcap": None} if name == "sdpa" else options  # SDPA has none
        theirs = function(module, q, k, v, torch.zeros(1, 1, q.shape[2], k.shape[2]), **own)[0]
        more: dict[str, Any] = {"scale": own.get("scaling"), "softcap": own.get("softcap")}
        ours: Any = ops.prefix_attention(q, k, v, None, None, position_bias=bias, **more)
        if (ours.transpose(1, 2) - theirs).abs().max() > 1e-3:
            return False
    return True


def _takes_longer_keys(found: InterfaceCall, original: str, shape: tuple[int, int]) -> bool:
    module, (q, k, v) = found.call.module, found.heads
    function, prefix = hf_compat.attention_function(original, module), _hidden_prefix(len(q), shape)
    *tensors, options = own_attention.with_prefix(prefix, q, k, v, found.mask, _is_causal(found), found.options)
    expected = function(module, q, k, v, found.mask, **found.options)[0]
    return probe.agree(function(module, q, *tensors, **options)[0][0], expected[0])


def _is_causal(found: InterfaceCall) -> bool:
    if isinstance(found.mask, Tensor) and found.mask.dim() == 4:
        return found.mask.shape[2] > 1 and not visible(found.mask)[0, 0, 0, -1]
    flag = found.options.get("is_causal")
    return bool(getattr(found.call.module, "is_causal", True) if flag is None else flag)


def _holds(check: Any, *arguments: object) -> bool:
    try:
        with torch.no_grad(), probe.StubOps():
            return bool(check(*arguments))
    except Exception:  # code that cannot take it
        return False


def _at_interface(found: InterfaceCall, layer: Call, original: str) -> Attention:
    _, k, v = found.heads
    shape, plain = (k.shape[1], max(k.shape[3], v.shape[3])), _holds(_is_plain, found)
    fault = None if plain or _holds(_takes_longer_keys, found, original, shape) else "takes no more keys than it made"
    given = found.mask is None or any(found.mask is t for t in tensors_in((layer.args, layer.kwargs)))
    heads = Heads(shape, True, plain, no_prefix=fault)
    return Attention(found.call, found.heads, k.shape[2], _is_causal(found), heads, found.mask, given and found.marked)


def _takes_prefix(call: Call, heads: Heads, rows: int) -> bool:
    assert heads.shape is not None
    expected = next(tensors_in(call.module.forward(*call.args, **call.kwargs)))
    with own_attention.AttentionMode(heads, _hidden_prefix(rows, heads.shape)) as mode:
        found = next(tensors_in(call.module.forward(*call.args, **call.kwargs)))
    return mode.is_done and probe.agree(found[0], expected[0])


def _followed(call: Call, heads: Heads, rows: int) -> Heads:
    followed = _holds(_takes_prefix, call, heads, rows)
    return heads._replace(followed=followed, no_prefix=None if followed else _UNKNOWN)


def _is_between_tokens(trace: Trace, op: Op) -> bool:
    """Whether it multiplies two activations."""
    if op.name not in (*MATMULS, "einsum"):
        return False
    return all(trace.origin(t).nearest for t in operands(op.name, op.args, op.kwargs))


def _by_softmax(trace: Trace, softmax: Op, rows: int) -> Attention | None:
    call = softmax.call
    while len(call.ops) == 1 and call.parent is not None:  # an `nn.Softmax`
        call = call.parent
    at = next(index for index, op in enumerate(call.ops) if op is softmax)
    before, after = ([op for op in some if _is_between_tokens(trace, op)] for some in (call.ops[:at], call.ops[at:]))
    if not (before and after):
        return None
    (q, k), (_, v) = (operands(op.name, op.args, op.kwargs) for op in (before[0], after[0]))
    weights = softmax.result
    causal = weights.shape[-2] == weights.shape[-1] and not weights.flatten(0, -3)[0, 0, 1:].any()
    shape = q.shape[:-2].numel() // rows, max(q.shape[-1], v.shape[-1])
    heads = Heads(shape, False, False, trace.origin(q).factor)
    names = [op.name for op in call.ops]
    shifts = any(op.name in ("max", "amax") and op.result.numel() < op.args[0].numel() for op in call.ops)
    usual = names.count("softmax") == 1 and "einsum" not in names and not shifts
    heads = _followed(call, heads, rows) if usual and shape[0] else heads._replace(no_prefix=_UNKNOWN)
    return Attention(call, (q, k, v), weights.shape[-1], causal, heads)


def _by_sdpa(trace: Trace, op: Op, rows: int) -> Attention:
    q, k, v, mask, causal = own_attention.sdpa_arguments(*op.args, **op.kwargs)[:5]
    causal = causal or (mask is not None and mask.shape[-2] > 1 and not visible(mask).flatten(0, -3)[0, 0, -1])
    heads = Heads((q.shape[1], max(k.shape[-1], v.shape[-1])), False, False)
    return Attention(op.call, (q, k, v), k.shape[-2], bool(causal), _followed(op.call, heads, rows))


def _elsewhere(trace: Trace, layer: Call, rows: int, taken: list[Call]) -> Iterator[Attention | None]:
    for op in layer.ops:
        if op.name in ("softmax", SDPA) and op.result.dim() > 2 and not any(call.holds(op.call) for call in taken):
            yield _by_sdpa(trace, op, rows) if op.name == SDPA else _by_softmax(trace, op, rows)


def attentions(trace: Trace, layer: Call, rows: int, original: str) -> list[Attention]:
    """One for each module, in the order in which they run."""
    called = [_at_interface(found, layer, original) for found in trace.interface if layer.holds(found.call)]
    found: dict[object, Attention] = {}
    for one in filter(None, itertools.chain(called, _elsewhere(trace, layer, rows, [one.call for one in called]))):
        if (first := found.setdefault(one.call.module, one)) is not one:
            found[one.call.module] = first._replace(whole=False)
    return sorted(found.values(), key=lambda one: one.call.index)
