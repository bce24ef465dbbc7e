"""Launching a Triton kernel, and compiling the kernels of a forward and a backward pass in parallel beforehand."""

import contextlib
import functools
import logging
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
import triton
from triton.runtime.errors import OutOfResources

from peft_kernels.backends import handles, tracing

PATIENCE = 0.5  # seconds; loading kernels from Triton's cache on disk takes less, and passes in silence


class _Compiling(threading.local):
    kernels: list[Any] | None = None  # while this thread compiles in place of launching


_compiling = _Compiling()


def start(kernel: Any, *grid: int) -> Callable[..., Any]:
    """`kernel[grid]`, by a cached handle after the first launch."""
    if (kernels := _compiling.kernels) is None:
        return functools.partial(handles.launch, kernel, grid)
    return lambda *args, **options: kernels.append(kernel.warmup(*args, grid=grid, **options))


@functools.cache
def _announce() -> None:
    logging.getLogger("peft_kernels").warning(
        "peft_kernels is compiling Triton kernels for this model and GPU, so the first step is slow. "
        "Later runs load them from %s.",
        triton.knobs.cache.dir,
    )


def _load(kernel: Any, device: torch.device) -> None:
    """Triton 3.6 then builds the kernel's launcher with the C compiler, which is as slow as the kernel."""
    kernel = kernel.result(ignore_errors=True) if isinstance(kernel, triton.FutureKernel) else kernel
    with torch.cuda.device(device if device.type == "cuda" else -1), contextlib.suppress(OutOfResources):
        if kernel is not None:
            kernel[1, 1, 1]


def in_parallel(run: Callable[[], object], device: torch.device) -> None:
    """Compile what `run` launches, and launch none of it. A kernel that fails does so again at its first launch."""
    if triton.knobs.runtime.interpret:
        return
    kernels: list[Any] = []
    notice = threading.Timer(PATIENCE, _announce)
    with ThreadPoolExecutor() as pool, contextlib.ExitStack() as stack:
        stack.callback(notice.cancel)
        stack.callback(setattr, _compiling, "kernels", None)
        stack.callback(setattr, tracing.thread, "paused", False)
        _compiling.kernels, tracing.thread.paused = kernels, True
        # Backward has to stay on this thread, where launches are diverted.
        with triton.AsyncCompileMode(pool, ignore_errors=True), torch.autograd.set_multithreading_enabled(False):
            run()
            notice.start()
        list(pool.map(functools.partial(_load, device=device), set(kernels)))
