"""A GPU kernel's first use in a process is a small case, compared with the reference.

The case has the call's own widths and options, so it checks the very code that the call will run, and compiles no
other. The cases live above the ops, so the package hands them in as `probe`.
"""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch

CHECKED_DEVICES = ("cuda",)
Variant = tuple[tuple[str, object], ...]  # fields of the op's case in check/problems.py. A length is never one
Key = tuple[str, str, torch.device, torch.dtype, Variant, bool]  # the kernel's name, its backend, ..., and TF32

probe: Callable[[str, str, torch.device, torch.dtype, Variant], str | None]  # says what is wrong, or None
verdicts: dict[Key, str | None] = {}
_probing = threading.local()
_lock = threading.Lock()


def allows_tf32() -> bool:
    return torch.backends.cuda.matmul.fp32_precision == "tf32"


def wants_variant(device: torch.device) -> bool:
    """A compiled graph's widths may be symbols, so its kernels are checked on a standard case."""
    return device.type in CHECKED_DEVICES and not torch.compiler.is_compiling()


def variant(dropout: float = 0.0, **fields: object) -> Variant:
    """All rates of dropout share their code."""
    return *fields.items(), *([("dropout", 0.1)] if dropout else [])


def _run(key: Key) -> str | None:
    _probing.now = True
    try:
        return probe(*key[:-1])  # noqa: F821
    except torch.OutOfMemoryError:  # no fault of the kernel's
        raise
    except Exception as error:  # a compiler's errors have no common class
        return f"{type(error).__name__}: {str(error).strip().splitlines()[-1] if str(error).strip() else ''}"


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def is_put_off(device: torch.device) -> bool:
    """No check can run under graph capture, or in a backward pass."""
    return device.type in CHECKED_DEVICES and (is_capturing(device) or torch._C._current_graph_task_id() != -1)


def _described(key: Key) -> str | None:
    (kernel, backend, device, dtype, *_), found = key, verdicts[key]
    return found and f"the {backend} kernel of {kernel} failed its first check in {dtype} on {device} ({found})"


def fault(kernel: str, backend: str, device: torch.device, dtype: torch.dtype, variant: Variant = ()) -> str | None:
    """What the check found wrong, or None."""
    if device.type not in CHECKED_DEVICES or getattr(_probing, "now", False):
        return None
    key = kernel, backend, device, dtype, variant, allows_tf32()
    if key not in verdicts:
        if is_put_off(device):
            return None
        # A new thread has none of the caller's autocast, grad mode, tracing or hooks on saved tensors.
        with _lock, ThreadPoolExecutor(1) as pool:
            if key not in verdicts:
                verdicts[key] = pool.submit(_run, key).result()
    return _described(key)


def faults() -> list[str]:
    """Of every kernel that has failed its check in this process."""
    return list(dict.fromkeys(filter(None, map(_described, list(verdicts)))))
