"""The contenders: our op, and the fastest ways that we know to write it in plain PyTorch."""

import copy
import itertools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from peft_kernels.check.problems import Attention, Grid, Inputs, Lora, LowRank, Problem
from peft_kernels.ops import Projection
from peft_kernels.ops.low_rank.reference import ACTIVATE

Forward = Callable[[Inputs], list[Tensor]]

OURS = "ours"
NO_PREFIX, FROZEN, LINEAR, SINGLE = "no prefix", "frozen layer", "plain linear", "ours, single route"
NOT_PEERS = (OURS, NO_PREFIX, FROZEN, LINEAR)  # how the names start of our contenders, and of those that do less

FLEX = "FlexAttention"
GPU_ATTENTION = {
    "cuDNN": SDPBackend.CUDNN_ATTENTION,
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
}


def plain_attention(
    q: Tensor, k: Tensor, v: Tensor, prefix_k: Tensor, prefix_v: Tensor,
    *, mask: Tensor | None = None, causal: bool = False, scale: float | None = None, dropout: float = 0.0,
) -> Tensor:  # fmt: skip
    """Concatenation and SDPA, for self-attention with a bool mask or a causal one."""
    length = prefix_k.shape[-2]
    if length:
        k = torch.cat([prefix_k.expand(k.shape[0], -1, -1, -1), k], dim=2)
        v = torch.cat([prefix_v.expand(v.shape[0], -1, -1, -1), v], dim=2)
        mask = None if mask is None else F.pad(mask, (length, 0), value=True)
    if causal and length:  # dummy queries put the diagonal in place, so SDPA keeps its causal kernel
        q = F.pad(q, (0, 0, length, 0))
    out = F.scaled_dot_product_attention(
        q, k, v, mask, dropout, is_causal=causal, scale=scale, enable_gqa=q.shape[1] != k.shape[1]
    )
    return out[:, :, length:] if causal and length else out


def plain_low_rank(
    x: Tensor, down: Tensor, up: Tensor,
    *, residual: Tensor, scale: float, activation: str | None, down_bias: Tensor, up_bias: Tensor, dropout: float,
) -> Tensor:  # fmt: skip
    hidden = F.dropout(ACTIVATE[activation or "none"](F.linear(x, down, down_bias)), dropout)
    return torch.add(residual, F.linear(hidden, up, up_bias), alpha=scale)


def plain_lora(x: Tensor, p: Projection) -> Tensor:
    update = F.linear(F.linear(F.dropout(x, p.dropout) if p.dropout else x, p.down), p.up)
    return torch.add(_frozen_layer(x, p), update, alpha=p.scale)


def _frozen_layer(x: Tensor, p: Projection) -> Tensor:
    assert p.weight is not None
    return F.linear(x, p.weight, p.bias)


def plain_hypergrid(x: Tensor, weight: Tensor, bias: Tensor, gate: Tensor) -> Tensor:
    """A whole weight for each sequence."""
    blocks = weight.view(gate.shape[1], -1, gate.shape[2], weight.shape[1] // gate.shape[2])
    return torch.baddbmm(bias, x, (blocks * gate[:, :, None, :, None]).view(-1, *weight.shape).mT)


def plain(problem: Problem) -> Forward:
    def run(inputs: dict[str, Any]) -> list[Tensor]:
        if isinstance(problem, Lora):
            return [plain_lora(inputs["x"], p) for p in problem.projections(inputs)]
        if isinstance(problem, Grid):
            return [plain_hypergrid(**inputs)]
        if isinstance(problem, Attention):
            return [plain_attention(**inputs, causal=problem.causal, dropout=problem.dropout)]
        assert isinstance(problem, LowRank) and problem.scale is not None
        return [plain_low_rank(**inputs, scale=problem.scale, activation=problem.activation, dropout=problem.dropout)]

    return run


def flex(problem: Attention, device: torch.device, compiled: bool = True) -> Forward:
    """Concatenation and FlexAttention, with its block mask made beforehand. It has no dropout."""
    (*_, queries, keys), length = problem.sizes, problem.prefix
    blocks = (
        create_block_mask(lambda b, h, q, k: k <= q + length, None, None, queries, keys + length, device)
        if problem.causal
        else None
    )

    def run(inputs: Inputs) -> list[Tensor]:
        k, v = (torch.cat([inputs[f"prefix_{n}"].expand(len(inputs[n]), -1, -1, -1), inputs[n]], dim=2) for n in "kv")
        return [flex_attention(inputs["q"], k, v, block_mask=blocks, enable_gqa=True)]

    return torch.compile(run, fullgraph=True, dynamic=False) if compiled else run


def _without_prefix(forward: Forward) -> Forward:
    return lambda inputs: forward(inputs | {"prefix_k": inputs["prefix_k"][:, :0]})


def _on_sdpa(backend: SDPBackend, forward: Forward) -> Forward:
    def run(inputs: Inputs) -> list[Tensor]:
        with sdpa_kernel(backend):
            return forward(inputs)

    return run


def twin(model: Any) -> Any:
    """A second model on the same parameters, so that the two take turns without twice the memory."""
    return copy.deepcopy(model, {id(tensor): tensor for tensor in itertools.chain(model.parameters(), model.buffers())})


def ours(problem: Problem, backend: str | None) -> Forward:
    return lambda inputs: list(problem.run(inputs, backend).values())


def contenders(problem: Problem, device: torch.device, backend: str | None, compiled: bool) -> dict[str, Forward]:
    if compiled:
        torch.compiler.reset()  # or the recompilation limit would soon hand later cases to eager
    found: dict[str, Forward] = {OURS: ours(problem, backend)}
    if isinstance(problem, Lora):
        found[FROZEN] = lambda inputs: [_frozen_layer(inputs["x"], p) for p in problem.projections(inputs)]
        if device.type == "cuda":
            found[SINGLE] = ours(replace(problem, route="single"), "triton")
    if isinstance(problem, Grid):
        found[LINEAR] = lambda inputs: [F.linear(inputs["x"], inputs["weight"], inputs["bias"])]
    if isinstance(problem, Attention) and device.type == "cuda":
        for name, sdpa in GPU_ATTENTION.items():
            found[f"eager, {name}"] = _on_sdpa(sdpa, plain(problem))
            found[f"{NO_PREFIX}, {name}"] = _on_sdpa(sdpa, _without_prefix(plain(problem)))
        for route in ("vendor", "single") if not (problem.mask or problem.dropout) else ():
            found[f"{OURS}, {route} route"] = ours(replace(problem, route=route), "triton")
        if compiled and not problem.dropout:
            found[FLEX] = flex(problem, device)
    else:
        found["eager"] = plain(problem)
    if compiled:
        found["compiled"] = torch.compile(plain(problem), fullgraph=True, dynamic=False)
    return found
