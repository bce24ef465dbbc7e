"""LoRA layers that one module calls with one input, such as q, k and v. The first to be called computes for all.

This lasts for one call of that module, which checkpointing replays as a whole. A compiled graph does without: it
may not change outside state under checkpointing.
"""

import functools
import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn


class _Siblings(threading.local):
    def __init__(self) -> None:
        self.waiting: list[Any] = []
        self.results: dict[nn.Module, tuple[Tensor, int, Tensor]] = {}  # its input, that input's version, its result


_siblings = _Siblings()


def _open(names: Sequence[str], parent: Any, args: Any) -> None:
    if not torch.compiler.is_compiling():
        _siblings.waiting, _siblings.results = [parent._modules[name] for name in names if name in parent._modules], {}


def _close(parent: Any, args: Any, output: Any) -> None:
    _open((), parent, args)


def share_input(parent: nn.Module, names: Sequence[str]) -> tuple[Any, Any]:
    """Returns the hooks' handles."""
    opening = parent.register_forward_pre_hook(functools.partial(_open, names))
    return opening, parent.register_forward_hook(_close, always_call=True)


def _version(x: Tensor) -> int:
    return 0 if x.is_inference() else x._version


def take_waiting(layer: nn.Module) -> list[Any]:
    """The siblings that can run now. One with a pre-hook cannot: that may change its input or gather its weights."""
    if torch.compiler.is_compiling() or layer not in _siblings.waiting:
        return []
    others, _siblings.waiting = _siblings.waiting, []
    return [other for other in others if other is not layer and not other._forward_pre_hooks]


def leave_results(layers: Sequence[nn.Module], x: Tensor, results: Sequence[Tensor]) -> None:
    for layer, result in zip(layers, results, strict=True):
        _siblings.results[layer] = (x, _version(x), result)


def take_result(layer: nn.Module, x: Tensor) -> Tensor | None:
    if torch.compiler.is_compiling() or layer not in _siblings.results:
        return None
    given, version, result = _siblings.results.pop(layer)
    return result if given is x and version == _version(x) else None
