"""Counts the launches of a training step at the GPU shapes, and the bytes that they move. Nothing runs or is timed.

    python benchmarks/traffic.py

peft_kernels/bench/launches.py says how they are counted.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any
from unittest import mock

import torch

from peft_kernels.backends import choice, triton_runtime
from peft_kernels.bench import cases, launches, limits, peers
from peft_kernels.check import problems

META, DTYPE = torch.device("meta"), torch.bfloat16


@contextlib.contextmanager
def as_on_an_h100() -> Iterator[launches.Counter]:
    def on_meta(self: Any, *shape: int, std: float = 1.0, dtype: Any = None) -> Any:
        return torch.empty(shape, device=META, dtype=dtype or DTYPE)

    with (
        launches.counting(through_the_driver=False) as counter,
        mock.patch.object(choice, "backend_for", lambda *args, **options: "triton"),
        mock.patch.object(triton_runtime, "architecture", lambda device: "sm_90"),
        mock.patch.object(problems._Random, "normal", on_meta),
        mock.patch.object(torch, "Generator", mock.Mock()),
    ):
        yield counter


def count(problem: Any, fused: bool) -> tuple[list[tuple[str, int]], float]:
    """The launches, and the least bytes that any code could move."""
    with as_on_an_h100() as counter:
        inputs = problem.inputs(META, DTYPE)
        forward = peers.ours(problem, "triton") if fused else peers.plain(problem)
        incoming = [torch.empty_like(like) for like in ([inputs["q"]] if "q" in inputs else forward(inputs))]
        counter.launches.clear()
        with counter:
            torch.autograd.grad(forward(inputs), [t for t in inputs.values() if t.requires_grad], incoming)
    return counter.launches, limits.necessary_bytes(problem, inputs)


def rows() -> Iterator[list[str]]:
    for benchmark in (benchmark for benchmark in cases.GPU if not any(n in benchmark.name for n in ("499", "003"))):
        routed = isinstance(problem := benchmark.problem, (problems.Attention, problems.Lora))
        for route in ("vendor", "single") if routed else ("",):
            (ours, least), (plain, _) = (
                count(replace(problem, route=route) if route else problem, f) for f in (True, False)
            )
            moved = [sum(size for _, size in own) for own in (ours, plain)]
            sizes = (f"{size / 2**20:,.0f}" for size in (*moved, least))
            path = "Triton" if route == "single" else "SDPA" if isinstance(problem, problems.Attention) else "cuBLAS"
            name = f"`{problem.op}` {problem.name}" + (f"; {path} path" if route else "")
            yield [name, f"{len(ours)} / {len(plain)}", *sizes, f"{moved[0] / least:.2f}×"]


HEADER = "Op and shape | Launches, ours / unfused | Ours, MiB | Unfused | Minimum | Ours over the minimum"

if __name__ == "__main__":
    print(HEADER, *(" | ".join(row) for row in rows()), sep="\n")
