"""The hooks that run an adapted model's methods.

Each finds what it needs on the module that it is given, so that copies and replicas use their own parameters.
"""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from peft_kernels.backends.choice import requested_backend
from peft_kernels.methods import Delta
from peft_kernels.models.attention import IMPLEMENTATION
from peft_kernels.models.call_state import KEYWORD, CallState, prepare_replay


@dataclass(frozen=True)
class Adaptation:
    """What `adapt` did. The stack holds this as `adaptation`."""

    name: str
    deltas: tuple[Delta, ...]


def begin_pass(stack: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    if stack.config._attn_implementation != IMPLEMENTATION and len(stack.prefixes):
        raise RuntimeError(
            f"the attention implementation was changed to {stack.config._attn_implementation!r}, which would "
            f"drop the prefixes; set it back to {IMPLEMENTATION!r}"
        )
    prepare_replay(stack)
    prefixes = {kind: dict(enumerate(named[stack.adaptation.name]())) for kind, named in stack.prefixes.items()}
    return args, {**kwargs, KEYWORD: CallState(requested_backend(), prefixes)}


def add_parallel(join: Any, args: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    """LN(h + x) becomes LN(h + x + A(x))."""
    inner, x = args
    [adapter] = join.adapters.values()
    return inner, adapter(x, residual=x)


def add_sequential(result: Any, args: tuple[Any, ...], h: Tensor) -> Tensor:
    [adapter] = result.adapters.values()
    return adapter(h, residual=h)


def cast_input(head: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """A task head trains in float32 on top of a half-precision base."""
    weight = getattr(head, "weight", None)
    if not isinstance(weight, Tensor):
        return args
    return tuple(a.to(weight.dtype) if isinstance(a, Tensor) and a.is_floating_point() else a for a in args)
