"""Changing a model's configuration, and no other model's."""

import contextlib
import copy
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn
from transformers import PreTrainedConfig


def _holders(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if isinstance(vars(module).get("config"), PreTrainedConfig)]


def own_configs(model: nn.Module) -> None:
    """Other models may share the configurations, so this model gets copies of them all."""
    copies: dict[int, Any] = {}
    for module, own in [(module, copy.deepcopy(module.config, copies)) for module in _holders(model)]:
        module.config = own


def switch_attention(model: nn.Module, choose: Callable[[Any], str | None]) -> None:
    """`choose(config)` gives a configuration's new implementation, or None to leave it."""
    holders = _holders(model)
    if not any(choose(module.config) for module in holders):
        return
    own_configs(model)
    for module in holders:
        if name := choose(module.config):
            module.config._attn_implementation = {"": name}  # a plain name would reach its sub-configurations too


@contextlib.contextmanager
def switched_attention(model: nn.Module, name: str) -> Iterator[None]:
    before: dict[Any, Any] = {module: module.config for module in _holders(model)}
    switch_attention(model, lambda config: name)
    try:
        yield
    finally:
        for module, config in before.items():
            module.config = config
