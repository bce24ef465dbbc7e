"""A GPU kernel's first use in a process is a small case, compared with the reference.

The cases live above the ops, so the package hands them in as `probe`.
"""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch

CHECKED_DEVICES = ("cuda",)
Key = tuple[str, str, torch.device, torch.dtype]  # the kernel's name, and its backend

probe: Callable[[str, str, torch.device, torch.dtype], str | None]  # says what is wrong, or None
verdicts: dict[Key, str | None] = {}
_probing = threading.local()
_lock = threading.Lock()


def _run(key: Key) -> str | None:
    _probing.now = True
    try:
        return probe(*key)  # noqa: F821
    except torch.OutOfMemoryError:  # no fault of the kernel's
        raise
    except Exception as error:  # a compiler's errors have no common class
        return f"{type(error).__name__}: {str(error).strip().splitlines()[-1] if str(error).strip() else ''}"


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def fault(kernel: str, backend: str, device: torch.device, dtype: torch.dtype) -> str | None:
    """What the check found wrong, or None. Under graph capture, and in a backward pass, it is put off."""
    key = kernel, backend, device, dtype
    if key not in verdicts:
        if device.type not in CHECKED_DEVICES or getattr(_probing, "now", False):
            return None
        if is_capturing(device) or torch._C._current_graph_task_id() != -1:
            return None
        # A new thread has none of the caller's autocast, grad mode, tracing or hooks on saved tensors.
        with _lock, ThreadPoolExecutor(1) as pool:
            if key not in verdicts:
                verdicts[key] = pool.submit(_run, key).result()
    found = verdicts[key]
    return found and f"the {backend} kernel of {kernel} failed its first check in {dtype} on {device} ({found})"


def faults() -> list[str]:
    """Of every kernel that has failed its check in this process."""
    return [found for key in list(verdicts) if (found := fault(*key))]
