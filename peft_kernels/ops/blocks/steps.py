"""The steps of a block, each straight on a backend's launcher, with its backward beside it."""

import copy
import functools
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from peft_kernels.ops import products
from peft_kernels.ops.activate import call as activate
from peft_kernels.ops.add_norm import call as add_norm
from peft_kernels.ops.blocks.plan import ABSENT, Adapter, Linear, Linears, Norm, Rotary, Seeds, Weights
from peft_kernels.ops.gathered_low_rank import call as gathered
from peft_kernels.ops.gathered_low_rank import library as gathered_library
from peft_kernels.ops.lora_linear import call as lora
from peft_kernels.ops.low_rank import call as low_rank
from peft_kernels.ops.registration import launcher
from peft_kernels.ops.rope import call as rope

Maybe = Tensor | None


@functools.cache
def _launchers(backend: str) -> SimpleNamespace:
    ops = "activate", "add_norm", "lora_linear", "low_rank", "rope"
    return SimpleNamespace(**{op: launcher(op, backend) for op in ops})


class Steps:
    """One pass over a block. Forward pushes what backward needs on `saved`, and backward pops it."""

    def __init__(self, backend: str, weights: Weights, saved: list[Any], wanted: Sequence[int] = ()) -> None:
        self.tensors: Any = weights.tensors
        self.kernels, self.weights, self.saved, self.wanted = _launchers(backend), weights, saved, wanted
        self.grads: dict[int, Tensor] = {}  # by place, as `wanted` is
        self.buffer: Maybe = None
        self.first = 0

    def part(self, first: int, end: int | None = None) -> "Steps":
        """For one of two blocks whose tensors lie end to end. It saves here, and leaves its gradients here."""
        own = copy.copy(self)
        own.tensors, own.first = self.tensors[first:end], first
        own.wanted = [place - first for place in self.wanted if first <= place < first + len(own.tensors)]
        return own

    def _grad(self, place: int) -> Maybe:
        if place not in self.wanted:
            return None
        self.grads[self.first + place] = grad = torch.empty_like(self.tensors[place])
        return grad

    def learns(self, group: Linears) -> bool:
        return any(linear.down in self.wanted or linear.up in self.wanted for linear in group.members)

    def _weight(self, linear: Linear, x: Tensor) -> Any:
        """A dequantised one is valid until the next, since all of a block's share one buffer."""
        if (weight := self.tensors[linear.weight]) is not None:
            return (
                weight if weight.dtype is x.dtype or (x.is_cpu and products.may_take(x.dtype)) else weight.to(x.dtype)
            )
        size, fill = self.weights.quantised[linear.weight]
        if not size:
            return fill()
        if self.buffer is None:
            self.buffer = x.new_empty(max(size for size, _ in self.weights.quantised.values()))
        return fill(self.buffer[:size].view(linear.out, -1))

    def _lora_call(self, group: Linears, x: Tensor, seed: Maybe) -> lora.Call:
        t, single, projections = self.tensors, group.route == "single", []
        for index in group.updated:
            own = group.members[index]
            weight = self._weight(own, x).to(x.dtype) if single else None
            projections.append(lora.Projection(weight, t[own.bias], t[own.down], t[own.up], None, *own[-2:]))
        return lora.Call(x, projections, seed, group.route)

    def linears(self, group: Linears, x: Tensor, seeds: Seeds) -> list[Tensor]:
        rows, rounds = x.shape[0], self.weights.rounds
        outs = [x.new_empty(rows, linear.out) for linear in group.members]
        if group.updated:
            call = self._lora_call(group, x, next(seeds) if group.drops else None)
            hidden = call.projections[0].down.new_empty(rows, group.hidden_width)
            self.kernels.lora_linear.forward(call, [outs[index] for index in group.updated], hidden)
            self.saved += hidden, call.seed
        for index, linear in enumerate(group.members):
            if linear.down == ABSENT:
                products.project(x, self._weight(linear, x), self.tensors[linear.bias], outs[index], False, rounds)
            elif group.route == "vendor":
                products.project(x, self._weight(linear, x), None, outs[index], True, rounds)
            outs[index] = self.gathered(linear.weight, x, outs[index])
        return outs

    def gathered(self, beside: int, x: Tensor, residual: Tensor) -> Tensor:
        """`residual`; in a mixed batch, plus each row's own update there."""
        for own in self.weights.gathered:
            if own.beside == beside:
                down, up, down_bias, up_bias, ids, table = self.tensors[own.first : own.first + 6]
                call = gathered.Call(x, down, up, down_bias, up_bias, residual, ids, table, None, own.hidden_width)
                return gathered_library.outputs(call, own.backend)[0]
        return residual

    def linears_backward(self, group: Linears, x: Any, d_outs: Sequence[Maybe], d_x: Maybe, adds: bool = False) -> None:
        """Fills `d_x`, or adds to it. `x` is needed where there is a LoRA."""
        if group.updated:
            seed, hidden, grads, reached = self.saved.pop(), self.saved.pop(), [], False
            for index in group.updated:
                own, d_out = group.members[index], d_outs[index]
                filled = (None, None) if d_out is None else (self._grad(own.down), self._grad(own.up))
                grads.append(lora.Grads(d_out, None, *filled))
                reached = reached or d_out is not None
            if reached and (d_x is not None or self.learns(group)):
                self.kernels.lora_linear.backward(
                    self._lora_call(group, x, seed), hidden, grads, d_x, d_x if adds else None
                )
                adds = True
        for linear, d_out in zip(group.members, d_outs, strict=True):
            if d_x is not None and d_out is not None and (linear.down == ABSENT or group.route == "vendor"):
                products.multiply(d_out, self._weight(linear, d_out), d_x, adds)
                adds = True
        if d_x is not None and not adds:
            d_x.zero_()

    def _norm_call(self, norm: Norm, seed: Maybe) -> add_norm.Norm:
        rate = 0.0 if seed is None else norm.dropout
        return add_norm.Norm(self.tensors[norm.weight], seed, rate, norm.eps, norm.rms, norm.shift)

    def norm(self, norm: Norm, x: Tensor) -> Tensor:
        out = torch.empty_like(x)
        self.kernels.add_norm.forward(x, None, self.tensors[norm.bias], self._norm_call(norm, None), None, out)
        return out

    def add_norm(self, norm: Norm, x: Tensor, residual: Tensor, seeds: Seeds) -> tuple[Tensor, Tensor, Maybe]:
        """The result, the sum, and the seed."""
        out, total = torch.empty_like(residual), torch.empty_like(residual)
        call = self._norm_call(norm, next(seeds) if norm.dropout else None)
        self.kernels.add_norm.forward(x, residual, self.tensors[norm.bias], call, total, out)
        return out, total, call.seed

    def norm_backward(
        self, norm: Norm, total: Tensor, d_out: Tensor, dtype: torch.dtype, seed: Maybe = None, addend: Maybe = None
    ) -> tuple[Tensor, Tensor]:
        """The sum's gradient with `addend`, and in `dtype` that of what was dropped. They may be one tensor."""
        d_total = torch.empty_like(total)
        d_x = None if seed is None and dtype is total.dtype else torch.empty_like(total, dtype=dtype)
        grads = add_norm.Grads(d_total, d_x, None)
        self.kernels.add_norm.backward(total, self._norm_call(norm, seed), d_out, grads, addend)
        return d_total, d_total if d_x is None else d_x

    def activate(self, activation: str, x: Tensor, up: Maybe = None) -> Tensor:
        self.kernels.activate.forward(activate.Call(x, up, None, activation, 0.0), out := torch.empty_like(x))
        return out

    def activate_backward(self, activation: str, d_out: Tensor, x: Tensor, up: Maybe = None) -> tuple[Tensor, ...]:
        d_x, d_up = torch.empty_like(x), None if up is None else torch.empty_like(x)
        self.kernels.activate.backward(activate.Call(x, up, None, activation, 0.0), d_out, d_x, d_up)
        return (d_x,) if d_up is None else (d_x, d_up)

    def _rope_call(self, rotary: Rotary, size: int, *tensors: Tensor) -> rope.Call:
        q, k, cos, sin = tensors
        return rope.Call(
            q, k, cos, sin, self.tensors[rotary.q_weight], self.tensors[rotary.k_weight], size, *rotary[2:]
        )

    def rope(self, rotary: Rotary, size: int, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        """In place, unless the norms' backward needs q and k."""
        normed = rotary.q_weight != ABSENT
        outs = (torch.empty_like(q), torch.empty_like(k)) if normed else (q, k)
        self.kernels.rope.forward(self._rope_call(rotary, size, q, k, cos, sin), *outs)
        self.saved += (q, k, cos, sin) if normed else (cos, sin)
        return outs

    def rope_backward(self, rotary: Rotary, size: int, d_q: Tensor, d_k: Tensor) -> tuple[Tensor, Tensor]:
        sin, cos = self.saved.pop(), self.saved.pop()
        k, q = (d_k, d_q) if rotary.q_weight == ABSENT else (self.saved.pop(), self.saved.pop())
        grads = torch.empty_like(d_q), torch.empty_like(d_k)
        self.kernels.rope.backward(self._rope_call(rotary, size, q, k, cos, sin), d_q, d_k, *grads)
        return grads

    def _adapter_call(self, adapter: Adapter, x: Tensor, residual: Maybe, seed: Maybe, adds_x: bool) -> low_rank.Call:
        down, up, down_bias, up_bias = (self.tensors[place] for place in adapter[:4])
        return low_rank.Call(x, down, up, down_bias, up_bias, None if adds_x else residual, seed, adds_x, *adapter[4:])

    def adapter(self, adapter: Adapter, x: Tensor, residual: Tensor, seeds: Seeds) -> Tensor:
        call = self._adapter_call(adapter, x, residual, next(seeds) if adapter.dropout else None, residual is x)
        out, hidden = torch.empty_like(residual), x.new_empty(x.shape[0], call.hidden_width)
        saved = low_rank.Saved(hidden, torch.empty_like(hidden) if call.keeps_preact else hidden.new_empty(0))
        self.kernels.low_rank.forward(call, out, saved)
        self.saved += *saved, call.seed
        return out

    def adapter_backward(self, adapter: Adapter, x: Tensor, d_out: Tensor, adds_x: bool) -> Tensor:
        """The gradient of x, which with `adds_x` was the residual too."""
        seed, preact, hidden = self.saved.pop(), self.saved.pop(), self.saved.pop()
        grads = low_rank.Grads(d_x := torch.empty_like(x), *map(self._grad, adapter[:4]))
        call = self._adapter_call(adapter, x, None, seed, adds_x)
        self.kernels.low_rank.backward(call, d_out, low_rank.Saved(hidden, preact), grads)
        return d_x
