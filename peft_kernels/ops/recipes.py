"""Saving for backward what a cheap tensor was made of, in place of the tensor.

A norm and an activation keep their inputs anyway. Their result carries a recipe, so that the LoRA or the adapter that
reads it keeps nothing more, and makes it again in backward.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor


class _Recipe(NamedTuple):
    make: Callable[..., Tensor]
    tensors: tuple[Tensor | None, ...]
    versions: list[int]


def packing_hook() -> object:
    """The hook that packs saved tensors now, as checkpointing's does, or None."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return hooks and hooks[0]


def _versions(*tensors: Tensor | None) -> list[int]:
    """And which hook packs saved tensors: a checkpointed region must save the same with a copy of its input."""
    return [id(packing_hook()), *[tensor._version for tensor in tensors if tensor is not None]]


def attach(
    result: Tensor, make: Callable[..., Tensor], *tensors: Tensor | None, parameters: tuple[Tensor | None, ...] = ()
) -> None:
    """`make(*tensors, *parameters)` gives the same values again. `result` is an op's own output, and no view of it.

    Parameters are copied. The reader may lie in another module, and FSDP frees a module's between its own passes.
    """
    if not torch.compiler.is_compiling() and result.requires_grad and type(result) is Tensor:
        kept = tuple([tensor.detach() if tensor is not None and tensor.requires_grad else tensor for tensor in tensors])
        kept += tuple([None if tensor is None else tensor.detach().clone() for tensor in parameters])
        vars(result)["recipe"] = _Recipe(make, kept, _versions(result, *kept))


def detach(result: Tensor) -> Tensor:
    """Take the recipe off an op's result, so that its reader saves the values that it is given."""
    vars(result if result._base is None else result._base).pop("recipe", None)
    return result


def _is_reshaped(x: Tensor, whole: Tensor) -> bool:
    return x.numel() == whole.numel() and x.dtype == whole.dtype and x.is_contiguous() and whole.is_contiguous()


def _recipe_of(x: Tensor) -> _Recipe | None:
    whole = x if x._base is None else x._base
    recipe = vars(whole).get("recipe")
    if recipe is None or not (x is whole or _is_reshaped(x, whole)):
        return None
    return recipe if recipe.versions == _versions(whole, *recipe.tensors) else None


def save(ctx: Any, x: Tensor | None, *others: Tensor | None) -> None:
    """As `ctx.save_for_backward`."""
    recipe = None if x is None else _recipe_of(x)
    ctx.remakes = None if x is None or recipe is None else (recipe.make, len(recipe.tensors), x.shape)
    ctx.save_for_backward(*((x,) if recipe is None else recipe.tensors), *others)


def saved(ctx: Any) -> list[Any]:
    """As `ctx.saved_tensors`."""
    if ctx.remakes is None:
        return list(ctx.saved_tensors)
    (make, count, shape), tensors = ctx.remakes, ctx.saved_tensors
    # A second derivative has to meet the kernel's refusal, and not a tensor without history.
    return [make(*tensors[:count]).view(shape).requires_grad_(torch.is_grad_enabled()), *tensors[count:]]
