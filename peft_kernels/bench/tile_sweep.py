"""Timing candidate tiles of each Triton kernel that a problem launches."""

import functools
import itertools
import multiprocessing
import statistics
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple
from unittest import mock

import torch
from triton.runtime.errors import OutOfResources

from peft_kernels.backends import tiles, triton_runtime
from peft_kernels.backends.tiles import Tile
from peft_kernels.bench import peers, timing
from peft_kernels.bench.ops import training_step
from peft_kernels.check.problems import Attention, Problem
from peft_kernels.ops.low_rank import triton_parts_launch
from peft_kernels.ops.registration import launcher

Setting = tuple[Problem, torch.device, torch.dtype]


class Launch(NamedTuple):
    key: str
    tile: Tile  # that it has now
    run: Callable[[Tile], Any]


def grid(*axes: tuple[int, ...]) -> list[Tile]:
    return [Tile(*values) for values in itertools.product(*axes)]


def candidates(kernel: str, problem: Problem, dtype: torch.dtype) -> list[Tile]:
    if isinstance(problem, Attention):
        if kernel.startswith("attention_merge"):
            return grid((32, 64, 128), (64,), (4, 8), (1, 2))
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
        return grid((16, 32, 64), (64, 128, 256), (4, 8), (2, 3, 4))
    if dtype == torch.float32:
        return grid((64, 128), (64, 128), (4, 8), (3,), (16, 32))
    return grid((64, 128), (64, 128), (4, 8), (3, 4), (64,)) + grid((128,), (256,), (8,), (3, 4), (32, 64))


@functools.lru_cache(maxsize=1)
def _launches(setting: Setting) -> dict[str, Launch]:
    """Each kernel of a training step, ready to be launched again with any tile."""
    (problem, device, dtype), found = setting, {}

    def keep(kernel: str, width: int, like: torch.Tensor, run: Callable[[Tile], Any]) -> Any:
        key = tiles.key(kernel, width, like.itemsize)
        found[kernel] = Launch(key, triton_runtime.tile_for(kernel, width, like), run)
        return triton_runtime.launch(kernel, width, like, run)

    with (
        mock.patch.object(launcher(problem.op, "triton"), "launch", keep),
        mock.patch.object(triton_parts_launch, "launch", keep),
    ):
        training_step(peers.ours(problem, "triton"), problem.inputs(device, dtype))
    return found


def _fits(job: tuple[Setting, str, Tile]) -> bool:
    setting, kernel, tile = job
    try:
        _launches(setting)[kernel].run(tile)  # compiles it into Triton's cache on disk
    except OutOfResources:
        return False
    return True


def sweep(setting: Setting, known: set[str], rounds: int, workers: int) -> Iterator[tuple[str, dict[Tile, float]]]:
    """For each kernel whose key is not `known`, the seconds of each tile that fits. The present one comes first."""
    problem, device, dtype = setting
    launches = {kernel: launch for kernel, launch in _launches(setting).items() if launch.key not in known}
    tried = {
        kernel: dict.fromkeys([launch.tile, *candidates(kernel, problem, dtype)]) for kernel, launch in launches.items()
    }
    jobs = [(setting, kernel, tile) for kernel in tried for tile in tried[kernel]]
    if workers > 1:
        with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
            jobs = list(itertools.compress(jobs, pool.map(_fits, jobs)))
    for kernel, group in itertools.groupby(filter(_fits, jobs), key=lambda job: job[1]):
        steps = {str(tile): (tile, functools.partial(launches[kernel].run, tile)) for _, _, tile in group}
        times = timing.interleave({name: step for name, (_, step) in steps.items()}, device, rounds)
        yield launches[kernel].key, {steps[name][0]: statistics.median(seconds) for name, seconds in times.items()}
