"""Gradient checkpointing: a layer is replayed with the context of its own pass."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from peft_kernels.backends.choice import requested_backend, use_backend
from peft_kernels.models.layers.masks import pattern_of
from peft_kernels.models.patch import patch_set
from peft_kernels.models.patch.context import KEYWORD, LayerCall, current, run
from peft_kernels.models.patch.hf_compat import CHECKPOINT, checkpointed_layer
from peft_kernels.models.patch.state import LAYER, STACK
from peft_kernels.ops import recipes

_LISTS = nn.ModuleList, nn.Sequential
_WANTS_GRADIENT = torch.empty(0, device="cpu", requires_grad=True)


class Replay:
    """Replaces a layer's checkpointing function.

    Reentrant checkpointing differentiates positional tensors only, so the layer's prefixes are passed as such, and it
    skips a layer none of whose inputs wants a gradient, so one more input does.
    """

    def __init__(self, checkpoint: Callable[..., object]) -> None:
        self.checkpoint = checkpoint

    def __call__(self, function: Any, *args: object) -> object:
        context = current()._replace(call=None, checkpointed=None if torch.compiler.is_compiling() else {})
        layer, backend = checkpointed_layer(function), requested_backend()
        if context.observer is not None or (context.packed and context.packed["self"].keys_and_values):
            return function(*args)  # what is observed may be differentiated, and first tokens save next to nothing
        plan = None if layer is None else LAYER.get(layer)
        own = {key: prefix for key, prefix in context.prefixes.items() if plan and key[1] == plan.index}
        masks, count = {place: mask for place, mask in enumerate(args) if pattern_of(mask)}, len(args)

        def replay(*values: Tensor) -> object:
            rest = iter(values[count:])
            prefixes = {key: prefix._replace(keys=next(rest), values=next(rest)) for key, prefix in own.items()}
            gating = context.gating and context.gating._replace(made=None)  # no cache is filled
            replayed = context._replace(prefixes=prefixes if plan else context.prefixes, gating=gating)
            keywords = {KEYWORD: replayed} if KEYWORD in getattr(function, "keywords", ()) else {}
            given = (masks.get(place, value) for place, value in enumerate(values[:count]))
            if torch.compiler.is_compiling() and not (plan and plan.needs_call):  # a graph holds all that it read
                return function(*given, **keywords)
            replayed = replayed._replace(call=None if layer is None else LayerCall(layer))
            with use_backend(backend):
                result = run(replayed, functools.partial(function, *given, **keywords))
            # The next layer's checkpoint keeps this, and with a recipe it would keep that one's tensors too.
            return recipes.detach(result) if isinstance(result, Tensor) else result

        trains = layer is not None and any(parameter.requires_grad for parameter in layer.parameters())
        return self.checkpoint(replay, *args, *(t for p in own.values() for t in p[:2]), *[_WANTS_GRADIENT] * trains)


def _checkpointing(stack: nn.Module) -> list[nn.Module]:
    """In older code the stack holds the function, and not its layers."""
    found = [stack]
    for module in found:
        own = module.children()
        found += own if isinstance(module, _LISTS) else (m for m in own if module is stack and isinstance(m, _LISTS))
    return found


def prepare_replay(stack: nn.Module, args: object = ()) -> None:
    """Done at every pass, because enabling checkpointing puts a new function on each layer."""
    for layer in _checkpointing(stack):
        checkpoint = vars(layer).get(CHECKPOINT)
        if checkpoint is not None and not isinstance(checkpoint, Replay):
            setattr(layer, CHECKPOINT, Replay(checkpoint))


def patch_callers(modules: Iterable[nn.Module]) -> None:
    """Of those that call checkpointed layers and are no stack, such as a vision tower."""
    for module in modules:
        if isinstance(module, _LISTS) or STACK.get(module):
            continue
        if any(isinstance(layer, GradientCheckpointingLayer) for layer in _checkpointing(module)[1:]):
            patch_set.pre_hook(module, prepare_replay)
            patch_set.patches(module).cleanups.append(remove_replay)


def remove_replay(stack: nn.Module) -> None:
    for layer in _checkpointing(stack):
        if isinstance(replay := vars(layer).get(CHECKPOINT), Replay):
            setattr(layer, CHECKPOINT, replay.checkpoint)
