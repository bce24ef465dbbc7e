"""`adapt`: adds methods to a model."""

import functools
from collections.abc import Iterable
from typing import Any, TypeVar

import torch
from torch import nn

from peft_kernels.methods import Delta, HyperGrid, Method
from peft_kernels.models import gating, hooks
from peft_kernels.models.anatomy import Anatomy
from peft_kernels.models.attention import IMPLEMENTATION
from peft_kernels.models.configs import switch_attention
from peft_kernels.models.plan import Plan
from peft_kernels.models.stand_in import original_of

Model = TypeVar("Model", bound=nn.Module)


def _sort_out(methods: tuple[Method, ...]) -> tuple[tuple[Delta, ...], HyperGrid | None]:
    if not methods:
        raise ValueError("adapt needs at least one method, as in adapt(model, MAM())")
    places: dict[tuple[str, str], Delta] = {}
    for method in methods:
        if not isinstance(method, Method):
            hint = f"; call it, as in {method.__name__}()" if isinstance(method, type) else ""
            raise TypeError(f"a method must be a Delta or a preset such as MAM(), not {method!r}{hint}")
        for delta in () if isinstance(method, HyperGrid) else method.deltas:
            if (delta.insertion, delta.site) in places:
                raise ValueError(f"{places[delta.insertion, delta.site]} and {delta} both want the {delta.site} site")
            places[delta.insertion, delta.site] = delta
    grids = [method for method in methods if isinstance(method, HyperGrid)]
    if len(grids) > 1:
        raise ValueError(f"{grids[0]} and {grids[1]} both want the FFN's second matrix")
    return tuple(places.values()), next(iter(grids), None)


def _widen(parameters: Iterable[nn.Parameter]) -> None:
    for parameter in parameters:
        if parameter.dtype in (torch.float16, torch.bfloat16):
            parameter.grad, parameter.data = None, parameter.data.float()


def _train_only(head: list[nn.Module], model: nn.Module) -> None:
    model.requires_grad_(False)
    for module in head:
        _widen(module.parameters(recurse=False))
        for parameter in module.parameters(recurse=False):
            parameter.requires_grad_(True)
        module.register_forward_pre_hook(hooks.cast_input)


def _train_backbone(model: Any) -> None:
    """What the model itself keeps frozen, such as a table of sines, stays so, unless all of it is frozen."""
    if not any(parameter.requires_grad for parameter in model.parameters()):
        model.requires_grad_(True)
    if any(parameter.dtype in (torch.float16, torch.bfloat16) for parameter in model.parameters()):
        nn.Module.float(model)
        model.config.dtype = torch.float32


def adapt(model: Model, *methods: Method, name: str = "default") -> Model:
    """Add methods to a transformers model, in place and already fused, and return it.

    The base model and an LM head are frozen, unless HyperGrid trains them. The methods and a task head train.
    Whatever trains is in float32, even on a half-precision base. The model keeps its class and its `forward`.
    A call that fails changes nothing.

    Args:
        model: of a known family, with any head or none.
        methods: `Delta` values or presets, such as `MAM()`, and at most one `HyperGrid`.
        name: appears in the new parameters' names.
    """
    anatomy = Anatomy(model)
    deltas, grid = _sort_out(methods)
    if not isinstance(name, str):
        raise TypeError(f"name must be a string, not {type(name).__name__}")
    for stack in anatomy.stacks:
        if stack.is_adapted:
            earlier: Any = stack.module.adaptation
            raise ValueError(f"the model already has the adapter {earlier.name!r}; give all methods in one call")
    plans = [Plan(anatomy, stack, deltas, grid, name) for stack in anatomy.stacks]

    for attention, _ in (found for stack in anatomy.stacks for found in stack.modules("self", "cross")):
        attention.ignores_softcap = original_of(attention.config) == "sdpa"
    switch_attention(model, lambda config: IMPLEMENTATION)
    if grid is not None and grid.train_backbone:
        _train_backbone(model)
    else:
        _train_only(anatomy.task_head(), model)
    for plan in plans:
        plan.carry_out()
    if grid is not None and hasattr(model, "_validate_model_kwargs"):
        vars(model)["_validate_model_kwargs"] = functools.partial(gating.accept_task_ids, model)
    return model
