"""Registering an op with `torch.library`, and finding its kernels."""

import functools
import importlib
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, NoReturn

import torch
from torch import Tensor

_LAUNCHERS = {"cpu": "cpu", "triton": "triton_launch", "cuda": "cuda"}
_OPTIONS = {type(None), bool, int, float, str}  # most arguments, which `isinstance` is slow to tell from a tensor


@functools.cache
def launcher(op: str, backend: str) -> ModuleType:
    """An op's `forward` and `backward` on a backend. Imported late, since Triton may be missing."""
    return importlib.import_module(f"peft_kernels.ops.{op}.{_LAUNCHERS[backend]}")


def spread(wanted: Sequence[bool], grads: Sequence[Tensor]) -> list[Tensor | None]:
    """Put the gradients that were computed back in their arguments' places."""
    rest = list(grads)
    return [rest.pop(0) if want else None for want in wanted]


def _refuse_second_derivative(ctx: Any, *grads: Any) -> NoReturn:
    raise RuntimeError('the fused kernels have no second derivative; run the forward under use_backend("reference")')


def _needs_dispatcher(args: tuple[Any, ...]) -> bool:
    """Whether a tracer, a mode or a special kind of tensor has to see the call."""
    if torch.compiler.is_compiling() or torch._C._get_tracing_state() or torch.overrides.has_torch_function(args):
        return True
    special = torch._C._dispatch_isTensorSubclassLike  # true of every tensor under a dispatch mode
    for a in args:
        if type(a) not in _OPTIONS and isinstance(a, Tensor) and (special(a) or a.is_neg() or a._is_zerotensor()):
            return True
    return False


def is_plain(tensors: tuple[Tensor | None, ...]) -> bool:
    """Whether nothing but eager reverse-mode autograd sees a call on these, so it can go straight to a launcher."""
    transformed = torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0
    return not (transformed or _needs_dispatcher(tensors))


def _refuse_func_derivatives() -> None:
    """`torch.func.jvp` would pass through a custom op without a word, and give zeros."""
    if torch.compiler.is_compiling() or not torch._C._are_functorch_transforms_active():
        return
    if any(level.key().name in ("Jvp", "Grad") for level in torch._C._functorch.get_interpreter_stack()):
        raise RuntimeError('the fused kernels cannot be differentiated by torch.func; use_backend("reference") can')


def direct(function: Any) -> Callable[..., Any]:
    """`function.apply`, without its search of the arguments for wrappers of torch.func."""
    return super(torch.autograd.Function, function).apply


def register(
    name: str,
    run: Callable[..., Any],
    fake: Callable[..., Any],
    save: Callable[..., None] | None = None,
    differentiate: Callable[..., Any] = _refuse_second_derivative,
    schema: str | None = None,
) -> Callable[..., Any]:
    """Define `torch.ops.peft_kernels.<name>`, and return the way to call it.

    Plain eager calls go around the dispatcher, whose Python glue would double the host's time for an op.
    """
    op = torch.library.custom_op(f"peft_kernels::{name}", run, mutates_args=(), schema=schema)
    op.register_fake(fake)
    op.register_autograd(differentiate, setup_context=save)

    def forward(ctx: Any, *args: Any) -> Any:
        output = run(*args)
        if save is not None:
            save(ctx, args, output)
        return tuple(output)

    methods = {"forward": staticmethod(forward), "backward": staticmethod(differentiate)}
    function: Any = type(name, (torch.autograd.Function,), methods)

    apply = direct(function)  # wrappers of torch.func get the dispatcher

    def call(*args: Any) -> Any:
        _refuse_func_derivatives()
        if _needs_dispatcher(args):
            return op(*args)
        if not torch.is_grad_enabled() and torch.autograd.forward_ad._current_level < 0:
            return run(*args)
        return function.apply(*args) if torch._C._are_functorch_transforms_active() else apply(*args)

    return call
