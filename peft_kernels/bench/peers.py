"""The contenders: our op, and the fastest ways that we know to write it in plain PyTorch."""

import functools
from collections.abc import Callable
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from peft_kernels.check.problems import Attention, Inputs, LowRank, Problem
from peft_kernels.ops.low_rank.reference import ACTIVATE

Forward = Callable[[Inputs], Tensor]

OURS = "ours"
NO_PREFIX = "no prefix"  # starts the name of a contender that does less work, and so is no peer

_GPU_ATTENTION = {
    "cuDNN": SDPBackend.CUDNN_ATTENTION,
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
}


def _plain_attention(problem: Attention, inputs: Inputs) -> Tensor:
    """Concatenation and SDPA, for self-attention with key padding or a causal mask."""
    q, k, v, mask, length = inputs["q"], inputs["k"], inputs["v"], inputs.get("mask"), problem.prefix
    if length:
        k = torch.cat([inputs["prefix_k"].expand(len(k), -1, -1, -1), k], dim=2)
        v = torch.cat([inputs["prefix_v"].expand(len(v), -1, -1, -1), v], dim=2)
        mask = None if mask is None else F.pad(mask, (length, 0), value=True)
    if problem.causal and length:  # dummy queries put the diagonal in place, so SDPA keeps its causal kernel
        q = F.pad(q, (0, 0, length, 0))
    out = F.scaled_dot_product_attention(
        q, k, v, mask, problem.dropout, is_causal=problem.causal, enable_gqa=q.shape[1] != k.shape[1]
    )
    return out[:, :, length:] if problem.causal else out


def _plain_low_rank(problem: LowRank, inputs: Inputs) -> Tensor:
    hidden = ACTIVATE[problem.activation or "none"](F.linear(inputs["x"], inputs["down"], inputs["down_bias"]))
    update = F.linear(F.dropout(hidden, problem.dropout), inputs["up"], inputs["up_bias"])
    return torch.add(inputs["residual"], update, alpha=problem.scale)


def plain(problem: Problem) -> Forward:
    if isinstance(problem, Attention):
        return functools.partial(_plain_attention, problem)
    return functools.partial(_plain_low_rank, problem)


def _on_sdpa(backend: SDPBackend, forward: Forward) -> Forward:
    def run(inputs: Inputs) -> Tensor:
        with sdpa_kernel(backend):
            return forward(inputs)

    return run


def contenders(problem: Problem, device: torch.device, backend: str | None, compiled: bool) -> dict[str, Forward]:
    found: dict[str, Forward] = {OURS: lambda inputs: problem.run(inputs, backend)["out"]}
    if isinstance(problem, Attention) and device.type == "cuda":
        for name, sdpa in _GPU_ATTENTION.items():
            found[f"eager, {name}"] = _on_sdpa(sdpa, plain(problem))
            found[f"{NO_PREFIX}, {name}"] = _on_sdpa(sdpa, plain(replace(problem, prefix=0)))
    else:
        found["eager"] = plain(problem)
    if compiled:
        torch.compiler.reset()  # or the recompilation limit would soon hand later cases to eager
        found["compiled"] = torch.compile(plain(problem), fullgraph=True, dynamic=False)
    return found
