"""The physical limit: an op's necessary arithmetic and bytes, at the rates that this machine reaches."""

from dataclasses import dataclass

import torch

from peft_kernels.bench.timing import interleave
from peft_kernels.check.problems import Attention, Grid, Inputs, Lora, LowRank, Problem
from peft_kernels.ops import products


@dataclass(frozen=True)
class Ceilings:
    flops: float  # a second, of a large matmul: the vendor's, or ours where that is faster
    bandwidth: float  # bytes read and written a second by a large copy

    def or_higher(self, other: "Ceilings") -> "Ceilings":
        return Ceilings(max(self.flops, other.flops), max(self.bandwidth, other.bandwidth))

    def seconds(self, flops: float, moved: float, device: torch.device) -> float:
        # A CPU's cache holds the benchmarks' tensors, so memory sets no floor there.
        return max(flops / self.flops, 0 if device.type == "cpu" else moved / self.bandwidth)


def measure_ceilings(device: torch.device, dtype: torch.dtype) -> Ceilings:
    on_cpu = device.type == "cpu"
    size = 1536 if on_cpu else 8192
    vendors = torch.float32 if on_cpu and products.cpu_lacks(dtype) else dtype  # it would take minutes in that
    a, b, c = all_three = torch.randn(3, size, size, device=device, dtype=vendors)
    own = all_three.to(dtype if products.may_take(dtype) else vendors).unbind()
    source, target = torch.ones(2, 1 << (24 if on_cpu else 28), device=device)
    steps = {"mm": lambda: torch.mm(a, b, out=c), "ours": lambda: products.multiply(own[0], own[1], own[2])}
    times = interleave(steps | {"copy": lambda: target.copy_(source)}, device, 3)
    return Ceilings(2 * size**3 / min(*times["mm"], *times["ours"]), 2 * source.nbytes / min(times["copy"]))


def necessary_flops(problem: Problem, inputs: Inputs) -> float:
    """Forward and backward: seven products for attention, over visible keys, and six for a bottleneck.
    A frozen layer takes two, and a gated one three."""
    if isinstance(problem, Grid):
        return 3 * 2 * problem.tokens * problem.width * problem.out
    if isinstance(problem, Lora):
        sizes = zip(problem.outs, problem.ranks, strict=True)
        return 2 * problem.rows * sum(2 * problem.width * out + 3 * rank * (problem.width + out) for out, rank in sizes)
    if isinstance(problem, LowRank):
        return 3 * 2 * problem.rows * (inputs["down"].numel() + inputs["up"].numel())
    assert isinstance(problem, Attention)
    batch, heads, _, queries, keys = problem.sizes
    seen = (keys + 1) / 2 if problem.causal else keys * (inputs["mask"].float().mean().item() if problem.mask else 1)
    return 7 * 2 * batch * heads * queries * (seen + problem.prefix) * problem.size


def necessary_bytes(problem: Problem, inputs: Inputs) -> float:
    """Each wide tensor once for each pass that needs it."""
    if isinstance(problem, Attention):  # q and out twice, d_out, d_q; k and v twice, and their gradients
        return 6 * inputs["q"].nbytes + 6 * inputs["k"].nbytes
    if isinstance(problem, Lora):  # x twice, d_x; out, d_out; the weight twice
        outs = 2 * sum(problem.outs) * (problem.rows + problem.width) * inputs["x"].itemsize
        return 3 * inputs["x"].nbytes + outs
    if isinstance(problem, Grid):  # x twice, d_x; out, d_out; the weight twice, and its gradient
        outs = 2 * problem.tokens * problem.out * inputs["x"].itemsize
        return 3 * inputs["x"].nbytes + outs + 3 * inputs["weight"].nbytes
    return 3 * inputs["x"].nbytes + 3 * inputs["residual"].nbytes  # x twice, d_x; residual, out, d_out
