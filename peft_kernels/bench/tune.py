"""Timing the routes and the tiles on a device."""

import importlib
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from peft_kernels.backends.choice import BackendError
from peft_kernels.bench import peers, timing
from peft_kernels.bench.ops import training_step
from peft_kernels.check.problems import Attention, Lora, Problem
from peft_kernels.ops.lora_linear.api import route_key
from peft_kernels.ops.prefix_attention import vendor

MARGIN = 1.02  # by which a rival has to beat the default, so that noise changes nothing


class Race(NamedTuple):
    kind: str  # "routes" or "tiles"
    key: str
    seconds: dict[Any, float]  # by contender, the default first

    @property
    def winner(self) -> Any:
        default, best = next(iter(self.seconds)), min(self.seconds, key=self.seconds.__getitem__)
        return best if self.seconds[best] * MARGIN < self.seconds[default] else default


def _routes(problem: Problem, backend: str, device: torch.device, dtype: torch.dtype) -> tuple[str, list[str]] | None:
    """The key, and the routes with the default first; None where there is one."""
    if isinstance(problem, Attention):
        q = torch.empty(*problem.sizes[:2], problem.queries, problem.size, dtype=dtype, device="meta")
        return vendor.key(q, problem.causal), ["vendor", "single"][:: 1 if device.type in vendor.DEFAULTS else -1]
    if isinstance(problem, Lora) and backend == "triton":
        rows = torch.empty(problem.rows, problem.width, dtype=dtype, device="meta")
        return route_key(rows, max(problem.ranks)), ["vendor", "single"]
    return None


def races(
    problems: Sequence[Problem], backend: str, device: torch.device, dtype: torch.dtype, rounds: int, workers: int
) -> Iterator[Race]:
    """The first problem of a key stands for all. `workers` compile tiles; with none, no tile is timed."""
    known: set[str] = set()
    for problem in problems:
        variants: dict[str, Any] = {"": problem}
        key, names = _routes(problem, backend, device, dtype) or ("", [])
        if isinstance(problem, (Attention, Lora)) and names:
            variants = {name: replace(problem, route=name) for name in names}
        inputs, steps = problem.inputs(device, dtype), {}
        for name, variant in variants.items():
            try:
                steps[name] = training_step(peers.ours(variant, backend), inputs)
            except BackendError:
                if name != "vendor":  # that route does not apply to every call
                    raise
        for name in steps if backend == "triton" and workers else ():
            sweep = importlib.import_module("peft_kernels.bench.tile_sweep").sweep
            for tile_key, seconds in sweep((variants[name], device, dtype), known, rounds, workers):
                known.add(tile_key)
                yield Race("tiles", tile_key, seconds)
        if len(steps) > 1 and key not in known:
            known.add(key)
            times = timing.interleave(steps, device, rounds)
            yield Race("routes", key, {name: statistics.median(seconds) for name, seconds in times.items()})
