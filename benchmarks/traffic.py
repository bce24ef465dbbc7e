"""Counts the launches of a training step at the GPU shapes, and the bytes that they move. Nothing runs or is timed.

    python benchmarks/traffic.py

A launch counts each tensor that it touches once, and twice if it both reads and writes it: what it reads again is
taken to come from the cache. So a count is the least that those launches can move.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.runtime.jit import KernelInterface

from peft_kernels.backends import choice, triton_runtime
from peft_kernels.bench import cases, limits, peers
from peft_kernels.check import problems
from peft_kernels.ops import registration

META, DTYPE = torch.device("meta"), torch.bfloat16
REWRITTEN = {"attention_merge": 3, "attention_merge_grad": 5}  # the argument that a kernel reads and writes
FREE = ("empty", "detach", "_unsafe_view", "randint", "lift_fresh", "promote_types")


def size_of(values: Any) -> int:
    tensors = {
        (t.untyped_storage()._cdata, t.storage_offset()): t for t in tree_leaves(values) if isinstance(t, torch.Tensor)
    }
    return sum(min(t.nbytes, t.untyped_storage().nbytes()) for t in tensors.values())


class Counter(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.launches: list[tuple[str, int]] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **kwargs or {}), func.__name__
        if not func.is_view and not any(word in name for word in FREE):
            read = args[1:] if name.startswith(("copy_", "zero_", "fill_", "new_", "zeros_like")) else args
            self.launches.append((name, size_of(read) + size_of(result)))
        return result

    def kernel(self, kernel: Any, *args: Any, **kwargs: Any) -> None:
        name = kernel.__name__
        rewritten = args[REWRITTEN[name]] if name in REWRITTEN else args[-2] if kwargs.get("ADDS") else None
        touched = (args[0], *args[3:]) if name == "attention_prefix_grad" else args  # it is given k and v for nothing
        self.launches.append((name, size_of(touched) + size_of(rewritten)))


def flash(q: Any, k: Any, v: Any, mask: Any, dropout: float, is_causal: bool, **options: Any) -> Any:
    """On the meta device SDPA would be taken apart, where a GPU has one kernel."""
    return torch.ops.aten._scaled_dot_product_flash_attention(q, k, v, dropout, is_causal)[0]


@contextlib.contextmanager
def as_on_an_h100(counter: Counter) -> Iterator[None]:
    def on_meta(self: Any, *shape: int, std: float = 1.0, dtype: Any = None) -> Any:
        return torch.empty(shape, device=META, dtype=dtype or DTYPE)

    with (
        mock.patch.object(
            KernelInterface, "__getitem__", lambda kernel, grid: lambda *a, **k: counter.kernel(kernel, *a, **k)
        ),
        mock.patch.object(choice, "backend_for", lambda *args: "triton"),
        mock.patch.object(triton_runtime, "architecture", lambda device: "sm_90"),
        mock.patch.object(triton_runtime, "PROCESSORS_WITHOUT_A_GPU", 132),
        mock.patch.object(registration, "_needs_dispatcher", lambda args: False),
        mock.patch.object(problems._Random, "normal", on_meta),
        mock.patch.object(torch, "Generator", mock.Mock()),
        mock.patch.object(peers.F, "scaled_dot_product_attention", flash),
        mock.patch.object(peers.F, "dropout", lambda x, rate: torch.native_dropout(x, rate, True)[0] if rate else x),
    ):
        yield


def count(problem: Any, fused: bool) -> tuple[list[tuple[str, int]], float]:
    """The launches, and the least bytes that any code could move."""
    with as_on_an_h100(counter := Counter()):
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
            moved = [sum(size for _, size in launches) for launches in (ours, plain)]
            sizes = (f"{size / 2**20:,.0f}" for size in (*moved, least))
            name = f"`{problem.op}` {problem.name}" + (f"; {route} route" if route else "")
            yield [name, f"{len(ours)} / {len(plain)}", *sizes, f"{moved[0] / least:.2f}×"]


HEADER = "Op and shape | Launches, ours / unfused | Ours, MiB | Unfused | Minimum | Ours over the minimum"

if __name__ == "__main__":
    print(HEADER, *(" | ".join(row) for row in rows()), sep="\n")
