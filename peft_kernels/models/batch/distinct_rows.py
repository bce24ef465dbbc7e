"""Running an encoder once for the rows that have the same source: hooks around its stack."""

from typing import Any

from torch import Tensor, nn

from peft_kernels.models.patch import context, hf_compat
from peft_kernels.models.patch.context import DistinctRows, current
from peft_kernels.models.patch.hf_compat import Arguments


def _selected(own: DistinctRows, value: Any) -> Any:
    by_row = isinstance(value, Tensor) and value.dim() and len(value) == len(own.inverse)
    return value.index_select(0, own.rows.to(value.device, non_blocking=True)) if by_row else value


def select(encoder: nn.Module, args: tuple[Any, ...], kwargs: Arguments) -> tuple[tuple[Any, ...], Arguments] | None:
    if (own := (ctx := current()).sources) is None:
        return None
    context.update(ctx._replace(task_ids=_selected(own, ctx.task_ids), columns=_selected(own, ctx.columns)))
    return tuple(_selected(own, v) for v in args), {name: _selected(own, value) for name, value in kwargs.items()}


def _repeated(own: DistinctRows, value: Any) -> Any:
    """A router's logits have the rows' tokens along one axis."""
    if isinstance(value, dict):
        for name in list(value):
            value[name] = _repeated(own, value[name])
    elif isinstance(value, tuple):
        return tuple(_repeated(own, item) for item in value)
    elif isinstance(value, Tensor) and value.dim() > 1:
        inverse = own.inverse.to(value.device, non_blocking=True)
        return value.unflatten(0, (len(own.rows), -1)).index_select(0, inverse).flatten(0, 1)
    return value


def repeat(encoder: nn.Module, args: object, output: object) -> object:
    if (own := current().sources) is None:
        return None
    for collected in hf_compat.collected().values():  # by a model around the stack
        collected[:] = _repeated(own, tuple(collected))
    return _repeated(own, output)
