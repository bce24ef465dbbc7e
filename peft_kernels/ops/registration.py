"""What the ops' `torch.library` registrations share."""

import functools
import importlib
from collections.abc import Sequence
from types import ModuleType
from typing import Any, NoReturn

from torch import Tensor

_LAUNCHERS = {"cpu": "cpu", "triton": "triton_launch"}


@functools.cache
def launcher(op: str, backend: str) -> ModuleType:
    """An op's `forward` and `backward` on a backend. Imported late, since Triton may be missing."""
    return importlib.import_module(f"peft_kernels.ops.{op}.{_LAUNCHERS[backend]}")


def spread(wanted: Sequence[bool], grads: Sequence[Tensor]) -> list[Tensor | None]:
    """Put the gradients that were computed back in their arguments' places."""
    rest = list(grads)
    return [rest.pop(0) if want else None for want in wanted]


def refuse_second_derivative(ctx: Any, *grads: Any) -> NoReturn:
    raise RuntimeError('the fused kernels have no second derivative; run the forward under use_backend("reference")')
