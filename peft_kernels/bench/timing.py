"""Measuring time and memory."""

import functools
import os
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor

Step = Callable[[], object]


def wall_seconds(step: Step, device: torch.device, repeats: int = 1) -> float:
    """Of one call in a run of them, the host's share included."""
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    start = time.perf_counter()
    for _ in range(repeats):
        step()
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return (time.perf_counter() - start) / repeats


@functools.cache
def _cache_filler(device: torch.device) -> Tensor:
    return torch.zeros(1 << 26, dtype=torch.int32, device=device)


def gpu_seconds(step: Step, device: torch.device) -> float:
    """The GPU's own time from a cold cache. It is held back until the host has queued the whole step,
    as it would be in a deep model."""
    with torch.cuda.device(device):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        torch.cuda._sleep(8_000_000)
        _cache_filler(device).max()
        start.record()
        step()
        end.record()
        end.synchronize()
    return start.elapsed_time(end) / 1e3


def interleave(
    steps: Mapping[str, Step],
    device: torch.device,
    rounds: int,
    measure: Callable[[Step, torch.device], float] | None = None,
) -> dict[str, list[float]]:
    """Time the steps in turn, round after round, so that a machine's drift touches them all alike."""
    measure = measure or (gpu_seconds if device.type == "cuda" else wall_seconds)
    times: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(rounds):
        for name, step in steps.items():
            step()  # the allocator and the caches are then as this step leaves them, not as its rival does
            times[name].append(measure(step, device))
    return times


@contextmanager
def one_thread() -> Iterator[None]:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def quartiles(seconds: list[float]) -> dict[str, float]:
    low, median, high = (1e3 * t for t in statistics.quantiles(seconds * (2 if len(seconds) == 1 else 1), n=4))
    return {"ms": median, "ms_q1": low, "ms_q3": high}


@contextmanager
def saved_for_backward() -> Iterator[dict[int, int]]:
    """Collects the bytes of each storage that autograd keeps, by its address."""
    storages: dict[int, int] = {}

    def note(tensor: Tensor) -> Tensor:
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        yield storages


def peak_bytes(step: Step, device: torch.device) -> int:
    """The most that torch's allocator holds during a step, beyond what it held before."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        step()
        return torch.cuda.max_memory_allocated(device) - before
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler prints as it starts and stops
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        step()
    assert profile.kineto_results is not None
    held = peak = 0
    for event in sorted(profile.kineto_results.events(), key=lambda event: event.start_ns()):
        if event.name() == "[memory]":
            held += event.nbytes()
            peak = max(peak, held)
    return peak
