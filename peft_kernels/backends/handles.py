"""Launching a compiled Triton kernel by its handle, without the JIT's binding of arguments to parameters."""

import contextlib
from collections.abc import Hashable
from typing import Any

from triton import knobs
from triton._C.libtriton import native_specialize_impl
from triton.runtime import JITFunction, driver
from triton.runtime.errors import OutOfResources

from peft_kernels.backends import tracing, trust


class _Handles:
    """What one kernel has been compiled to on one device."""

    def __init__(self, kernel: Any, device: object) -> None:
        self.backend = kernel.device_caches[device][3]
        self.runtime = sum(not parameter.is_constexpr for parameter in kernel.params)
        self.constants_last = not any(parameter.is_constexpr for parameter in kernel.params[: self.runtime])
        self.compiled: dict[object, tuple[Any, tuple[Any, ...]]] = {}  # with the constants that go by keyword
        self.shortages: dict[object, tuple[int, int, str]] = {}  # of those that do not fit the GPU

    def first_launch(
        self, key: object, kernel: Any, grid: tuple[int, ...], args: tuple[Any, ...], constants: dict[str, Any]
    ) -> None:
        if key in self.shortages:
            raise OutOfResources(*self.shortages[key])
        try:
            compiled = kernel[grid](*args, **constants)
        except OutOfResources as error:
            self.shortages[key] = error.required, error.limit, error.name
            raise
        if compiled is not None:  # a `jit_cache_hook` may skip compiling
            self.compiled[key] = compiled, tuple(constants.get(p.name, p.default) for p in kernel.params[len(args) :])


_INTERPRETED = knobs.runtime.interpret  # kernels keep the mode in which they were imported
_handles: dict[tuple[object, object], _Handles] = {}


def _is_watched() -> bool:
    """By a profiler. Each hook is a chain or a function."""
    enter, leave = knobs.runtime.launch_enter_hook, knobs.runtime.launch_exit_hook
    return bool(getattr(enter, "calls", enter) or getattr(leave, "calls", leave))


def settings() -> Hashable | None:
    """All but their arguments that decides which compiled kernels launchers choose. None while a profiler listens."""
    device = None if _INTERPRETED else driver.active.get_current_device()
    own = device, knobs.runtime.debug, knobs.compilation.instrumentation_mode, trust.allows_tf32()
    return None if _is_watched() else own


def launch(kernel: Any, grid: tuple[int, ...], /, *args: Any, **constants: Any) -> None:
    """`kernel[grid](*args, **constants)`. The run-time arguments come first, and by position."""
    recorder = tracing.thread.recorder
    if not isinstance(kernel, JITFunction):  # the interpreter's
        with recorder.launching(launch, kernel, grid, *args, **constants) if recorder else contextlib.nullcontext():
            kernel[grid](*args, **constants)
        return
    active, runtime = driver.active, knobs.runtime
    device = active.get_current_device()
    if (handles := _handles.get((kernel.fn, device))) is None:
        handles = _handles[kernel.fn, device] = _Handles(kernel, device)
    count = handles.runtime
    if len(args) < count or not handles.constants_last:
        raise TypeError(f"{kernel.__name__} must take its {count} run-time arguments by position, before its constants")
    # Inside a tuple Triton specialises every value, so the key tells apart all that the JIT's does, and some more.
    key = (
        native_specialize_impl(handles.backend, args[:count], False, True, True), args[count:],
        tuple(constants), tuple(constants.values()), runtime.debug, knobs.compilation.instrumentation_mode,
    )  # fmt: skip
    if (found := handles.compiled.get(key)) is None:
        tracing.give_up()
        handles.first_launch(key, kernel, grid, args, constants)
        return
    (compiled, rest), sizes = found, (*grid, 1, 1)[:3]
    loaded = compiled.function, compiled.packed_metadata
    stream, hooks = active.get_current_stream(device), (None, None, None)
    if recorder is not None:
        late = tracing.Late(active.get_current_stream, device)
        with recorder.launching(compiled.run, *sizes, late, *loaded, *hooks, *args, *rest):
            compiled.run(*sizes, stream, *loaded, *hooks, *args, *rest)
        return
    if _is_watched():
        hooks = (
            compiled.launch_metadata(grid, stream, *args, *rest),
            runtime.launch_enter_hook,
            runtime.launch_exit_hook,
        )
    compiled.run(*sizes, stream, *loaded, *hooks, *args, *rest)
