"""Times candidate tiles of each Triton kernel on this GPU, for filling in peft_kernels/backends/tiles.py.

python benchmarks/sweep_tiles.py [--filter TEXT]... [--json FILE]
"""

import argparse
import functools
import itertools
import json
import multiprocessing
import os
import statistics
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from triton.compiler import CompiledKernel
from triton.runtime.errors import OutOfResources

from peft_kernels.backends import triton_runtime
from peft_kernels.backends.tiles import Tile
from peft_kernels.bench import cases, peers, timing
from peft_kernels.bench.ops import training_step
from peft_kernels.check.problems import Attention, Lora, LowRank, Problem
from peft_kernels.ops.registration import launcher

DEVICE = torch.device("cuda")

PROBLEMS: dict[str, tuple[Problem, torch.dtype]] = {b.name: (b.problem, torch.bfloat16) for b in cases.GPU} | {
    "head size 256": (Attention("", batch=4, heads=8, queries=2048, size=256, prefix=30, causal=True), torch.bfloat16),
    "single route": (Lora("", rows=8192, width=4096, outs=(4096,), dropouts=(0.1,), route="single"), torch.bfloat16),
    "rank 64": (LowRank("", rows=32768, width=1024, rank=64, dropout=0.1), torch.bfloat16),
    "float32 attention": (Attention("", batch=16, heads=12, queries=512, size=64, prefix=30), torch.float32),
    "float32 rank 16": (LowRank("", rows=16384, width=768, rank=16, dropout=0.1), torch.float32),
    "float32 rank 512": (LowRank("", rows=16384, width=768, rank=512, dropout=0.1), torch.float32),
}


def grid(*axes: tuple[int, ...]) -> list[Tile]:
    return [Tile(*values) for values in itertools.product(*axes)]


def candidates(kernel: str, problem: Problem, dtype: torch.dtype) -> list[Tile]:
    if isinstance(problem, Attention):
        if dtype == torch.float32:
            return grid((32, 64), (32, 64), (4, 8), (2,))
        owned = [(64, 4), (128, 4), (128, 8)] if problem.size <= 64 else [(64, 4), (128, 8)]
        if kernel == "attention_prefix_grad":
            return grid((32, 64, 128), (64,), (4,), (2, 3))
        steps = [(n, stages) for n in (32, 64, 128) for stages in (2, 3, 4) if n * stages <= 384]
        tiles = [Tile(own, step, warps, stages) for own, warps in owned for step, stages in steps]
        return [t._replace(rows=t.cols, cols=t.rows) for t in tiles] if kernel == "attention_key_grad" else tiles
    if kernel == "hypergrid_weight_grad":
        return grid((64, 128), (64, 128), (4, 8), (2, 3, 4), (32, 64))
    if kernel.startswith("hypergrid"):
        return grid((128, 256), (64, 128), (4, 8), (3, 4), (32, 64))
    if kernel == "low_rank_sum_parts":
        return grid((64,), (32, 64, 128), (4, 8), (1,))
    if kernel == "low_rank_forward":
        return grid((32, 64, 128), (64, 128), (4, 8), (3, 4), (64, 128) if dtype != torch.float32 else (32,))
    if kernel == "lora_down":
        return grid((16, 32, 64), (0,), (4, 8), (3, 5), (64, 128, 256))
    if kernel in ("lora_up", "lora_input_grad"):
        return grid((32, 64, 128), (128, 256), (4, 8), (1,), (32,))
    if kernel in ("low_rank_up_grad", "low_rank_down_grad", "lora_down_grad"):
        return grid((32, 64), (64, 128, 256), (4, 8), (2, 3, 4))
    if dtype == torch.float32:
        return grid((64, 128), (64, 128), (4, 8), (3,), (16, 32))
    return grid((64, 128), (64, 128), (4, 8), (3, 4), (64,)) + grid((128,), (256,), (8,), (3, 4), (32, 64))


@functools.lru_cache(maxsize=1)
def launches(name: str) -> dict[str, Callable[[Tile], Any]]:
    """Each kernel of a training step, ready to be launched again with any tile."""
    problem, dtype = PROBLEMS[name]
    found = {}

    def keep(kernel: str, width: int, like: torch.Tensor, run: Callable[[Tile], Any]) -> Any:
        found[kernel] = run
        return triton_runtime.launch(kernel, width, like, run)

    with mock.patch.object(launcher(problem.op, "triton"), "launch", keep):
        training_step(peers.ours(problem, "triton"), problem.inputs(DEVICE, dtype))
    return found


def kernel_names(name: str) -> list[str]:
    return list(launches(name))


def fits(job: tuple[str, str, Tile]) -> bool:
    name, kernel, tile = job
    try:
        launches(name)[kernel](tile)  # compiles it into Triton's cache on disk
    except OutOfResources:
        return False
    return True


def measure(name: str, kernel: str, tile: Tile) -> dict[str, Any]:
    step = functools.partial(launches(name)[kernel], tile)
    with mock.patch.object(CompiledKernel, "launch_metadata", autospec=True, return_value=None) as spy:
        step()
    code = spy.call_args.args[0]
    seconds = statistics.median(timing.gpu_seconds(step, DEVICE) for _ in range(5))
    return {"tile": tile, "us": round(seconds * 1e6, 1), "registers": code.n_regs, "spills": code.n_spills}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--filter", action="append", help="only the problems whose name ends with TEXT")
    parser.add_argument("--kernel", default="", help="only the kernels whose name contains this")
    parser.add_argument("--json", type=Path)
    args = parser.parse_args()
    names = [name for name in PROBLEMS if not args.filter or name.endswith(tuple(args.filter))]
    with ProcessPoolExecutor(os.cpu_count(), multiprocessing.get_context("spawn")) as pool:
        jobs = [
            (name, kernel, tile)
            for name, kernels in zip(names, pool.map(kernel_names, names), strict=True)
            for kernel in kernels
            if args.kernel in kernel
            for tile in candidates(kernel, *PROBLEMS[name])
        ]
        jobs = list(itertools.compress(jobs, pool.map(fits, jobs)))

    results = {}
    for (name, kernel), group in itertools.groupby(jobs, key=lambda job: job[:2]):
        rows = results[f"{name}: {kernel}"] = sorted((measure(*job) for job in group), key=lambda row: row["us"])
        best = (f"{tuple(row['tile'])} {row['us']}{'*' if row['spills'] else ''}" for row in rows[:3])
        print(f"{name}: {kernel}", *best, sep="  ", flush=True)
        if args.json:
            args.json.write_text(json.dumps(results))
    print("Microseconds; * spills registers.")


if __name__ == "__main__":
    main()
