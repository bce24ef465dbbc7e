"""A regression head learns standardised values, and is saved so that it gives the labels' own.

In a `TaskSpec`, a value is `logit * scale + offset`. Folding moves both into the head's last layer.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from peft_kernels.models.patch.dispatch import shared_out
from peft_kernels.models.spec.model_spec import ModelSpec
from peft_kernels.training.spec import Spec, TaskSpec

_FARTHEST = 1e3  # scales from zero, past which float32 would lose the differences between the values


def _last_layer(model: Any, spec: Spec) -> nn.Linear:
    layers = [module for module in ModelSpec(model).task_head if isinstance(module, nn.Linear)]
    if not layers or layers[-1].out_features != len(spec.tasks):
        raise ValueError(f"the head of {type(model).__name__} does not end in a linear layer, as regression needs")
    return layers[-1]


@torch.no_grad()
def _change(layer: nn.Linear, factors: Sequence[float], shifts: Sequence[float]) -> None:
    """Each output becomes `output * factor + shift`."""
    factor, shift = torch.tensor(factors), torch.tensor(shifts)
    layer.weight.mul_(shared_out(factor[:, None].expand(layer.weight.shape).contiguous(), layer.weight))
    if layer.bias is not None:
        layer.bias.mul_(shared_out(factor, layer.bias)).add_(shared_out(shift, layer.bias))


def check(model: Any, spec: Spec) -> None:
    _last_layer(model, spec)


def fold(model: Any, spec: Spec) -> None:
    """Changes both. An offset stays where the head has no bias."""
    layer = _last_layer(model, spec)
    shifts = [t.offset * (layer.bias is not None and abs(t.offset) < _FARTHEST * t.scale) for t in spec.tasks]
    _change(layer, [task.scale for task in spec.tasks], shifts)
    for task, shift in zip(spec.tasks, shifts, strict=True):
        task.scale, task.offset = 1.0, task.offset - shift


def unfold(model: Any, spec: Spec, earlier: Sequence[TaskSpec]) -> None:
    """For a head that an earlier run saved, which then gives the values that it gave."""
    layer = _last_layer(model, spec)
    for task, before in zip(spec.tasks, earlier, strict=True) if layer.bias is None else ():
        task.offset = before.offset
    shifts = [(before.offset - task.offset) / task.scale for task, before in zip(spec.tasks, earlier, strict=True)]
    _change(layer, [1 / task.scale for task in spec.tasks], shifts)
