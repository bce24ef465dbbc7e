"""The blocks in plain PyTorch: the formula, and nothing else."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from peft_kernels.ops.activate import call as activate_call
from peft_kernels.ops.activate.reference import activate
from peft_kernels.ops.add_norm import call as norm_call
from peft_kernels.ops.add_norm.reference import add_norm
from peft_kernels.ops.blocks.plan import Adapter, AfterAttention, BeforeAttention, Linears, Norm, Seeds
from peft_kernels.ops.lora_linear import call as lora_call
from peft_kernels.ops.lora_linear.reference import lora_linears
from peft_kernels.ops.low_rank import call as low_rank_call
from peft_kernels.ops.low_rank.reference import low_rank
from peft_kernels.ops.rope import call as rope_call
from peft_kernels.ops.rope.reference import rope


def _linears(group: Linears, t: Any, x: Tensor, dtype: torch.dtype, seeds: Seeds) -> list[Tensor]:
    x = x if x.dtype == torch.float64 else x.to(dtype)
    biases = [None if t[own.bias] is None else t[own.bias].to(x.dtype) for own in group.members]
    outs = [F.linear(x, t[own.weight].to(x.dtype), bias) for own, bias in zip(group.members, biases, strict=True)]
    updates = [(outs[index], group.members[index]) for index in group.updated]
    projections = [lora_call.Projection(None, None, t[p.down], t[p.up], y, p.scale, p.dropout) for y, p in updates]
    updated = iter(lora_linears(lora_call.Call(x, projections, next(seeds) if group.drops else None, group.route)))
    return [next(updated) if index in group.updated else out for index, out in enumerate(outs)]


def _norm(norm: Norm, t: Any, x: Tensor, seeds: Seeds, residual: Tensor | None = None) -> Tensor:
    weight = t[norm.weight].to(torch.promote_types(x.dtype, torch.float32)) + norm.shift
    call = norm_call.Norm(weight, next(seeds) if norm.dropout else None, norm.dropout, norm.eps, norm.rms)
    return add_norm(x, residual, t[norm.bias], call)


def _adapter(adapter: Adapter, t: Any, x: Tensor, dtype: torch.dtype, seeds: Seeds) -> Tensor:
    x = x if x.dtype == torch.float64 else x.to(dtype)
    down, up, down_bias, up_bias = (t[place].to(x.dtype) for place in adapter[:4])
    seed = next(seeds) if adapter.dropout else None
    return low_rank(low_rank_call.Call(x, down, up, down_bias, up_bias, None, seed, False, *adapter[4:]))


def before_attention(plan: BeforeAttention, t: Any, x: Tensor, batch: int, rotation: Any, seeds: Seeds) -> list[Tensor]:
    q, k, v = _linears(plan.qkv, t, x if plan.norm is None else _norm(plan.norm, t, x, seeds), plan.dtype, seeds)
    if (rotary := plan.rotary) is not None:
        cos, sin = rotation
        q, k = rope(rope_call.Call(q, k, cos, sin, t[rotary.q_weight], t[rotary.k_weight], plan.head_size, *rotary[2:]))
    return [rows.view(batch, len(x) // batch, -1, plan.head_size).transpose(1, 2) for rows in (q, k, v)]


def after_attention(plan: AfterAttention, t: Any, attended: Tensor, residual: Tensor, seeds: Seeds) -> Tensor:
    [y] = _linears(plan.output, t, attended.reshape(len(residual), -1), plan.dtype, seeds)
    y = y if plan.output_norm is None else _norm(plan.output_norm, t, y, seeds)
    x = _norm(plan.norm, t, y, seeds, residual)
    residual = residual + y if plan.pre_norm else x
    first, up = (*_linears(plan.first, t, x, plan.dtype, seeds), None)[:2]
    if plan.adapter is not None and not plan.pre_norm:
        residual = residual + _adapter(plan.adapter, t, x, plan.dtype, seeds)
    assert first is not None
    activated = activate(activate_call.Call(first, up, None, plan.activation, 0.0))
    [y] = _linears(plan.last, t, activated, plan.dtype, seeds)
    if plan.adapter is not None and plan.pre_norm:
        y = y + _adapter(plan.adapter, t, x, plan.dtype, seeds)
    if plan.last_norm is not None and not plan.pre_norm:
        return _norm(plan.last_norm, t, y, seeds, residual)
    return residual + (y if plan.last_norm is None else _norm(plan.last_norm, t, y, seeds))
