"""One benchmark's run: every contender forward and backward, side by side."""

import dataclasses
import warnings
from collections.abc import Iterable
from typing import Any

import torch

from peft_kernels.bench import limits, peers, timing
from peft_kernels.bench.cases import Benchmark
from peft_kernels.check.problems import Inputs


def training_step(forward: peers.Forward, inputs: Inputs) -> timing.Step:
    """Forward, and backward to every input that takes a gradient. It has been run once on return."""
    leaves = [tensor for tensor in inputs.values() if tensor.requires_grad]
    # Attention's gradient arrives with heads innermost, as q has them, whichever layout a contender returns.
    incoming = [torch.randn_like(like).detach() for like in ([inputs["q"]] if "q" in inputs else forward(inputs))]

    def step() -> object:
        return torch.autograd.grad(forward(inputs), leaves, incoming, allow_unused=True)

    step()
    return step


def run(
    benchmark: Benchmark, device: torch.device, dtype: torch.dtype,
    backend: str | None = None, rounds: int = 15, compiled: bool = True,
) -> dict[str, Any]:  # fmt: skip
    problem = benchmark.problem
    inputs = problem.inputs(device, dtype)
    forwards = peers.contenders(problem, device, backend, compiled)
    steps, unavailable = {}, {}
    for name, forward in forwards.items():
        try:
            with warnings.catch_warnings(action="ignore" if name != peers.OURS else None):
                steps[name] = training_step(forward, inputs)
        except RuntimeError as error:
            if not name.endswith((*peers.GPU_ATTENTION, peers.FLEX, "vendor route")):  # the vendor may decline a call
                raise
            unavailable[name] = str(error)

    results: dict[str, dict[str, float]] = {}
    for name, seconds in timing.interleave(steps, device, rounds).items():
        with timing.saved_for_backward() as saved:
            forwards[name](inputs)
        results[name] = timing.quartiles(seconds) | {"saved_bytes": sum(saved.values())}
        results[name]["peak_bytes"] = timing.peak_bytes(steps[name], device)
        if device.type == "cuda":
            results[name]["wall_ms"] = 1e3 * min(timing.wall_seconds(steps[name], device, 20) for _ in range(3))

    rivals = [name for name in results if not name.startswith(peers.NOT_PEERS)]
    fastest = min(rivals, key=lambda name: results[name]["ms"])
    return {
        "name": benchmark.name,
        "contenders": results,
        "unavailable": unavailable,
        "fastest_peer": fastest,
        "speedup": results[fastest]["ms"] / results[peers.OURS]["ms"],
        "target": benchmark.target,
        "over_linear": results[peers.OURS]["ms"] / results[peers.LINEAR]["ms"] if peers.LINEAR in results else None,
        "most_over_linear": benchmark.most,
        "flops": limits.necessary_flops(problem, inputs),
        "bytes": limits.necessary_bytes(problem, inputs),
    }


def run_all(
    benchmarks: Iterable[Benchmark], device: torch.device, dtype: torch.dtype, **options: Any
) -> dict[str, Any]:
    """The limits use the highest ceilings seen during the run, since a shared machine has slow spells."""
    results, ceilings = [], limits.Ceilings(0, 0)
    for benchmark in benchmarks:
        results.append(run(benchmark, device, dtype, **options))
        ceilings = ceilings.or_higher(limits.measure_ceilings(device, dtype))
    for result in results:
        result["limit_ms"] = 1e3 * ceilings.seconds(result["flops"], result["bytes"], device)
    return {"ceilings": dataclasses.asdict(ceilings), "results": results}
