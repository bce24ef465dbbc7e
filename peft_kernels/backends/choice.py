"""Which backend runs a call, and why."""

import contextlib
import functools
import importlib
import os
import threading
import warnings
from collections.abc import Iterator
from typing import NamedTuple

import torch

from peft_kernels.backends import cuda, native, trust

BACKENDS = ("auto", "reference", "cpu", "triton", "cuda")
KERNEL_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
ENVIRONMENT_VARIABLE = "PEFT_KERNELS_BACKEND"
SMALL_INPUT = 1 << 17  # elements
_FASTEST = {"cpu": "cpu", "cuda": "triton"}  # by device type


class BackendError(RuntimeError):
    """A backend that was asked for by name cannot run the call."""


class FallbackWarning(UserWarning):
    """`auto` runs plain PyTorch, or other slower code, because a part is missing or failed its check."""


class Choice(NamedTuple):
    backend: str
    reason: str | None = None  # why no kernel runs, where `auto` took the reference
    installation_fault: bool = False


class _Requested(threading.local):
    def __init__(self) -> None:
        self.name: str | None = None
        self.settled: str | None = None  # what `requested_backend` gives during a model's call, which asks once


thread = _Requested()


def _known(name: str, source: str) -> str:
    if name not in BACKENDS:
        raise ValueError(f"{source} is {name!r}; use one of {', '.join(BACKENDS)}")
    return name


@contextlib.contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Run this thread's ops on one backend: "auto", "reference", "cpu", "triton" or "cuda".

    A backward pass runs on the backend of its forward pass, inside the block or after it.
    """
    previous = thread.name, thread.settled
    thread.name, thread.settled = _known(name, "backend"), None
    try:
        yield
    finally:
        thread.name, thread.settled = previous


def is_traced() -> bool:
    return torch.jit.is_tracing() or torch.compiler.is_exporting()


def requested_backend(name: str | None = None) -> str:
    """The first that is set of `name`, `use_backend` and the environment variable, or "auto".

    A trace is to run elsewhere, so in one "auto" means plain PyTorch.
    """
    if thread.settled is not None and name in (None, thread.settled):
        return thread.settled
    if name is not None:
        name = _known(name, "backend")
    name = name or thread.name or _known(os.environ.get(ENVIRONMENT_VARIABLE) or "auto", ENVIRONMENT_VARIABLE)
    return "reference" if name == "auto" and is_traced() else name


@functools.cache
def _capability_fault(device: torch.device) -> str | None:
    if device.type != "cuda" or torch.version.hip is not None:
        return None
    major, minor = torch.cuda.get_device_capability(device)
    return None if major >= 8 else f"the kernels need compute capability 8.0, and this GPU has {major}.{minor}"


@functools.cache
def _triton_fault(device: torch.device) -> str | None:
    try:
        triton = importlib.import_module("triton")
    except ImportError as error:
        return f"Triton cannot be imported ({error}); install triton>=3.6"
    if device.type == "cpu" and not triton.knobs.runtime.interpret:
        return "Triton takes CPU tensors only when TRITON_INTERPRET=1 is set before it is imported"
    return None


def _obstacle(backend: str, device: torch.device, dtype: torch.dtype, limit: str | None) -> Choice | None:
    """The fallback that something forces on this backend, or None where it can run."""
    if device.type not in {"cpu": ("cpu",), "triton": ("cpu", "cuda"), "cuda": (cuda.DEVICE_TYPE,)}[backend]:
        return Choice("reference", f"the tensors are on {device}")
    if dtype not in KERNEL_DTYPES:
        return Choice("reference", f"the kernels take float32, bfloat16 and float16, not {dtype}")
    if limit is not None:
        return Choice("reference", limit)
    fault = _triton_fault(device) if backend == "triton" else native.fault() if backend == "cpu" else cuda.fault()
    fault = _capability_fault(device) or fault
    return None if fault is None else Choice("reference", fault, installation_fault=True)


def why_not(backend: str, device: torch.device) -> str | None:
    """Why a backend cannot run on a device at all, or None."""
    obstacle = None if backend == "reference" else _obstacle(backend, device, torch.float32, None)
    return None if obstacle is None else obstacle.reason


def choose(
    requested: str, device: torch.device, dtype: torch.dtype, limit: str | None = None,
    no_cuda: str | None = cuda.NO_KERNEL,
) -> Choice:  # fmt: skip
    """Resolve a request.

    `limit` says which size of the call is beyond the kernels, if one is, and `no_cuda` why it is none for decoding.
    """
    if requested == "reference":
        return Choice("reference")
    if requested == "auto":
        if device.type not in _FASTEST:
            return Choice("reference", f"there are no kernels for the {device.type} device")
        if no_cuda is None and _obstacle("cuda", device, dtype, limit) is None:
            return Choice("cuda")
        fastest = _FASTEST[device.type]
        return _obstacle(fastest, device, dtype, limit) or Choice(fastest)
    obstacle = (
        Choice("reference", no_cuda) if requested == "cuda" and no_cuda else _obstacle(requested, device, dtype, limit)
    )
    if obstacle is not None:
        raise BackendError(f"backend {requested!r} cannot run this call: {obstacle.reason}")
    return Choice(requested)


def too_small(x: torch.Tensor) -> bool:
    """Whether `auto` leaves a call without dropout to a model's own code, because it is a small step of inference.

    Checking and launching then takes longer than fusing saves. With dropout the two draw different masks, and
    reentrant checkpointing runs a layer once without gradients and once with them.
    """
    if torch.is_grad_enabled() or torch.compiler.is_compiling():
        return False
    return x.numel() < SMALL_INPUT and requested_backend() == "auto"


@functools.cache
def warn_once(reason: str, instead: str = "plain PyTorch") -> None:
    warnings.warn(f"peft_kernels runs {instead}, which is slower: {reason}", FallbackWarning, stacklevel=4)


@torch.compiler.assume_constant_result
def is_trusted(
    kernel: str, backend: str, device: torch.device, dtype: torch.dtype, named: bool, instead: str,
    variant: trust.Variant = (),
) -> bool:  # fmt: skip
    """A kernel that fails its first check raises if it was `named`, and else warns once."""
    if (fault := trust.fault(kernel, backend, device, dtype, variant)) is None:
        return True
    if named:
        raise BackendError(fault)
    warn_once(fault, instead)
    return False


@torch.compiler.assume_constant_result
def backend_for(
    requested: str, device: torch.device, dtype: torch.dtype, limit: str | None, op: str | None = None,
    no_cuda: str | None = cuda.NO_KERNEL, variant: trust.Variant = (),
) -> str:  # fmt: skip
    """`choose` for a call that is about to run: the first use says what is missing, and checks the kernel of `op`."""
    choice, named = choose(requested, device, dtype, limit, no_cuda), requested != "auto"
    if choice.backend == "cuda" and not is_trusted(str(op), "cuda", device, dtype, named, "the next backend"):
        choice = choose(requested, device, dtype, limit)
    if choice.installation_fault:
        warn_once(str(choice.reason))
    if op is None or choice.backend in ("reference", "cuda"):
        return choice.backend
    trusted = is_trusted(op, choice.backend, device, dtype, named, "plain PyTorch", variant)
    return choice.backend if trusted else "reference"


def falls_back(name: str, requested: str, dtype: torch.dtype) -> bool:
    """Whether `auto` found no kernel for a dtype that has some.

    The call then takes SDPA and PyTorch's own dropout: the reference's take many times the time and the memory.
    """
    return name == "reference" and requested == "auto" and dtype in KERNEL_DTYPES


def prefers_op(requested: str, device: torch.device, dtype: torch.dtype, limit: str | None) -> bool:
    """A model's own code is quicker than a reference that nobody asked for."""
    if requested == "reference":
        return not is_traced()
    return requested != "auto" or backend_for(requested, device, dtype, limit) != "reference"
