"""The benchmarked shapes. A target is the speed-up wanted over the fastest peer; 1 means "no slower"."""

from dataclasses import dataclass, replace

import torch

from peft_kernels.check.problems import Attention, Grid, Lora, LowRank, Problem
from peft_kernels.ops.lora_linear.call import FROZEN_LAYERS


@dataclass(frozen=True)
class Benchmark:
    problem: Problem
    target: float = 1.0
    most: float | None = None  # the time allowed, as a multiple of a plain linear layer's

    @property
    def name(self) -> str:
        return f"{self.problem.op} {self.problem.name}"


def _attention(batch: int, length: int, heads: int, size: int, prefix: int, dropout: float = 0.0) -> Attention:
    name = f"{batch}×{length}, {heads}×{size}, prefix {prefix}" + (f", dropout {dropout}" if dropout else "")
    return Attention(name, batch=batch, heads=heads, queries=length, size=size, prefix=prefix, dropout=dropout)


def _causal(problem: Attention, kv_heads: int) -> Attention:
    return replace(problem, name=f"{problem.name}, causal, {kv_heads} KV", causal=True, kv_heads=kv_heads)


def _padded(problem: Attention) -> Attention:
    return replace(problem, name=f"{problem.name}, padded", mask="right")


def _low_rank(rows: int, width: int, rank: int) -> LowRank:
    return LowRank(f"{rows}×{width}, rank {rank}", rows=rows, width=width, rank=rank, dropout=0.1)


def _lora(rows: int, width: int, outs: tuple[int, ...], rank: int, dropout: float = 0.0) -> Lora:
    name = f"{rows}×{width} → {'+'.join(map(str, outs))}, rank {rank}" + (f", dropout {dropout}" if dropout else "")
    return Lora(name, rows, width, outs, (rank,) * len(outs), (dropout,) * len(outs), frozen=FROZEN_LAYERS)


def _grid(batch: int, length: int, width: int, out: int, grid: tuple[int, int] = (32, 128)) -> Grid:
    return Grid(f"{batch}×{length}, {width} → {out}, grid {grid[0]}×{grid[1]}", batch, length, width, out, grid)


CPU = (
    Benchmark(_attention(4, 512, 12, 64, 30, dropout=0.1), 3.5),
    Benchmark(_attention(4, 512, 12, 64, 30), 1.15),
    Benchmark(_attention(16, 128, 12, 64, 30, dropout=0.1), 3.5),
    Benchmark(_attention(16, 128, 12, 64, 30), 1.3),
    Benchmark(_low_rank(2048, 768, 16), 2.0),
    Benchmark(_low_rank(2048, 768, 512), 1.15),
    Benchmark(_lora(2048, 768, (768,), 16, dropout=0.1), 1.35),
    Benchmark(_lora(2048, 768, (768,), 16), 1.05),
    Benchmark(_grid(8, 128, 3072, 768), most=1.25),
    Benchmark(_grid(32, 32, 3072, 768), most=1.5),
    # The same targets at ragged shapes nearby.
    Benchmark(_attention(4, 499, 12, 64, 27, dropout=0.1), 3.5),
    Benchmark(_attention(4, 499, 12, 64, 27), 1.15),
    Benchmark(_attention(15, 131, 12, 64, 33, dropout=0.1), 3.5),
    Benchmark(_attention(15, 131, 12, 64, 33), 1.3),
    Benchmark(_low_rank(2003, 760, 14), 2.0),
    Benchmark(_low_rank(2003, 760, 500), 1.15),
    Benchmark(_lora(2003, 760, (776,), 14, dropout=0.1), 1.35),
    Benchmark(_lora(2003, 760, (776,), 14), 1.05),
    Benchmark(_grid(8, 131, 3050, 775, (31, 122)), most=1.25),
    Benchmark(_grid(33, 29, 3050, 775, (31, 122)), most=1.5),
    Benchmark(_grid(32, 4, 2048, 512)),
    Benchmark(_lora(2048, 576, (576, 192, 192), 16, dropout=0.05)),
    Benchmark(_lora(2048, 768, (768,), 128)),
    Benchmark(_padded(_attention(32, 40, 12, 64, 16, dropout=0.1))),
    Benchmark(_causal(_attention(2, 512, 9, 64, 30), 3)),
)

GPU = (
    Benchmark(_attention(64, 512, 16, 64, 30), 1.2),
    Benchmark(_attention(64, 512, 16, 64, 200), 1.2),
    Benchmark(_causal(_attention(4, 4096, 32, 128, 30), 8), 1.2),
    Benchmark(_padded(_attention(64, 499, 16, 64, 30, dropout=0.1))),
    Benchmark(_low_rank(32768, 1024, 16)),
    Benchmark(_low_rank(32768, 1024, 512), 1.15),
    Benchmark(_low_rank(32003, 1024, 30)),
    Benchmark(_low_rank(32003, 1024, 102)),
    Benchmark(_lora(8192, 4096, (4096,), 16, dropout=0.1), 1.4),
    Benchmark(_lora(8192, 4096, (4096,), 16)),
    Benchmark(_lora(8003, 4096, (4096, 1024, 1024), 8, dropout=0.1)),
    Benchmark(_grid(32, 512, 4096, 1024), most=1.25),
    Benchmark(_grid(32, 499, 3072, 768), most=1.25),
)

# Seconds in all: for trying out a set-up, not for figures.
SMOKE = (
    Benchmark(_attention(2, 48, 2, 32, 5, dropout=0.1)),
    Benchmark(_causal(_attention(2, 48, 2, 32, 5), 1)),
    Benchmark(_low_rank(64, 96, 8)),
    Benchmark(_lora(64, 96, (32, 32), 8, dropout=0.1)),
    Benchmark(_grid(2, 32, 96, 32, (4, 8))),
)

SUITES = {"cpu": CPU, "gpu": GPU, "smoke": SMOKE}


def default_suite(device: torch.device) -> str:
    return "cpu" if device.type == "cpu" else "gpu"


def default_dtype(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "cpu" else torch.bfloat16
