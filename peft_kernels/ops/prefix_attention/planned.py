"""Attention that is checked and routed once, and then runs in every layer: one autograd node around the launcher."""

from collections.abc import Callable, Hashable
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from peft_kernels.backends import choice, rng
from peft_kernels.backends.tracing import Tensors
from peft_kernels.ops import traced
from peft_kernels.ops.prefix_attention import api, library, shared_keys, varlen, vendor
from peft_kernels.ops.prefix_attention.call import Call, Upstream
from peft_kernels.ops.registration import direct, is_plain, launcher, spread


class Plan(NamedTuple):
    """For eager calls whose tensors have the shapes and dtypes of the first one's, and the same mask and offsets."""

    backend: str  # as `library` takes it
    kernels: ModuleType | None  # None where varlen flash attention does all the work
    dtype: torch.dtype
    no_prefix: Tensor
    terms: tuple[Any, ...]  # a `Call`'s fields between the prefix and the seed
    options: tuple[Any, ...]  # and those after the seed
    longest: int  # no packed sequence is longer; 0 where that is not known

    @property
    def drops(self) -> bool:
        return bool(self.options[-1])

    def seeds(self, device: torch.device) -> tuple[Tensor, ...]:
        return (rng.draw_seed(device),) if self.drops else ()

    def with_tensors(self, no_prefix: Any, *terms: Any) -> "Plan":
        return Plan(self.backend, self.kernels, self.dtype, no_prefix, terms, self.options, self.longest)

    def placed(self, prefix_k: Tensor | None, prefix_v: Tensor | None, like: Tensor) -> tuple[Any, Any]:
        if prefix_k is None or prefix_v is None:
            return None, None
        return prefix_k.to(like.device, self.dtype), prefix_v.to(like.device, self.dtype)

    def call(self, q: Tensor, k: Tensor, v: Tensor, prefix_k: Any, prefix_v: Any, seed: Tensor | None) -> Call:
        if prefix_k is None:
            prefix_k = prefix_v = self.no_prefix
        elif prefix_k.dim() == 3:
            prefix_k, prefix_v = prefix_k.unsqueeze(0), prefix_v.unsqueeze(0)
        return Call._make((q, k, v, prefix_k, prefix_v, *self.terms, seed, *self.options))

    def run(self, q: Tensor, k: Tensor, v: Tensor, prefix_k: Tensor | None, prefix_v: Tensor | None) -> Tensor:
        """Returns [B, Sq, H, D]."""
        if not (dtype := self.dtype) == q.dtype == k.dtype == v.dtype:
            q, k, v = q.to(dtype), k.to(dtype), v.to(dtype)
        if self.kernels is None:
            return varlen.attend(self.call(q, k, v, None, None, None), self.longest)[0]
        (prefix_k, prefix_v), [seed] = self.placed(prefix_k, prefix_v, q), self.seeds(q.device) or [None]
        if not is_plain((q, k, v, prefix_k, prefix_v)):
            call = self.call(q, k, v, prefix_k, prefix_v, seed)
            return library.forward(*call, True, False, self.backend)[0].transpose(1, 2)
        if torch.is_grad_enabled():
            return _apply(q, k, v, prefix_k, prefix_v, seed, self)
        return _traced(self, forward, None, q, k, v, prefix_k, prefix_v, seed)[0]


def _traced(plan: Plan, body: Callable[..., Tensors], wanted: Hashable, *tensors: Any) -> Any:
    """`body(plan, call, wanted, *rest)`. The first six tensors are those of `Plan.call`."""

    def flat(*own: Any) -> Tensors:
        return body(plan, plan.call(*own[:6]), wanted, *own[6 : len(tensors)])

    key = body, wanted, plan.backend, plan.options, plan.longest, tensors[0].shape, tensors[1].shape
    return traced.run(plan.backend.removesuffix(library.VENDOR), key, flat, (*tensors, plan.no_prefix, *plan.terms))


def forward(plan: Any, call: Call, _: None = None) -> tuple[Tensor, Tensor]:
    q = call.q
    batch, heads, queries, size = q.shape
    out = q.new_empty(batch, queries, heads, size)
    if plan.backend.endswith(library.VENDOR):
        out, lse = vendor.forward(plan.kernels, call, out.transpose(1, 2), plan.longest)
        return out.transpose(1, 2), lse
    lse = q.new_empty(batch, heads, queries, dtype=torch.float32)
    plan.kernels.forward(call, out.transpose(1, 2), lse, None)
    return out, lse


def backward(plan: Plan, call: Call, wanted: tuple[bool, ...], d_out: Tensor, out: Tensor, lse: Tensor) -> Tensors:
    upstream = Upstream(d_out.transpose(1, 2), out.transpose(1, 2), lse, None, None)
    return library.gradients(call, upstream, True, wanted, plan.backend, plan.longest)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, prefix_k: Any, prefix_v: Any, seed: Any, plan: Plan
    ) -> Tensor:
        out, lse = _traced(plan, forward, None, q, k, v, prefix_k, prefix_v, seed)
        ctx.plan = plan
        ctx.save_for_backward(out, lse, plan.terms[0], q, k, v, prefix_k, prefix_v, seed)  # the mask, for its version
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        (out, lse, _, *tensors), plan = ctx.saved_tensors, ctx.plan
        wanted = ctx.needs_input_grad[:6]  # the seed stands where the bias would
        if torch.is_grad_enabled() or not is_plain((d_out, out)):
            upstream = Upstream(d_out.transpose(1, 2), out.transpose(1, 2), lse, None, None)
            grads = spread(wanted, library.backward(*upstream, *plan.call(*tensors), True, list(wanted), plan.backend))
        else:
            grads = list(_traced(plan, backward, wanted, *tensors, d_out, out, lse))
        if tensors[3] is not None and tensors[3].dim() == 3:
            grads[3:5] = [None if grad is None else grad.squeeze(0) for grad in grads[3:5]]
        return *grads, None


_apply = direct(_Attention)


def _merges(call: Call) -> bool:
    """Whether there is more to see than a sequence's own keys, so that softmaxes are merged."""
    return call.prefix_k.shape[2] > 0 or call.shared_lengths is not None


def _takes_varlen(call: Call) -> bool:
    """Whether PyTorch's kernel runs these packed sequences. It is checked without dropout, which is its own."""
    if vendor.obstacle(call, True, False) if _merges(call) else varlen.obstacle(call):
        return False
    if call.shared_lengths is not None and not shared_keys.suits_flash_attention(call):
        return False
    if not torch.backends.cuda.flash_sdp_enabled():
        return False
    q = call.q
    if choice.backend_for("auto", q.device, q.dtype, api.kernel_limit(q.shape[3])) != "triton":
        return False
    return api.trusts_vendor(call._replace(dropout=0.0), "triton", named=False)


def plan(*tensors: Any, backend: str | None, longest: int = 0, **options: Any) -> Plan | None:
    """For `prefix_attention`'s arguments, without a bias or the gate. None where that function has to run the call.

    `longest` bounds the lengths of packed sequences, and lets `auto` give them to varlen flash attention.
    """
    call, requested = api.checked_call(*tensors, **options), choice.requested_backend(backend)
    if call.bias is not None or not call.q.numel():
        return None
    kernels: ModuleType | None
    if longest and requested == "auto" and _takes_varlen(call):
        name = "triton" + library.VENDOR
        kernels = launcher("prefix_attention", "triton") if _merges(call) else None
    else:
        name = api.backend_and_route(call, requested, None, vendor.obstacle(call, True, False))
        if name == "reference" or (name.startswith("cuda") and torch.is_grad_enabled()):  # a later layer may train
            return None
        kernels = launcher("prefix_attention", name.removesuffix(library.VENDOR))
    no_prefix = call.q.new_empty(1, call.k.shape[1], 0, call.q.shape[3])
    return Plan(name, kernels, call.q.dtype, no_prefix, call[5:10], call[11:], longest)
