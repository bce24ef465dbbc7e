"""Changing a model's configuration, and no other model's."""

import copy
from collections.abc import Callable

from torch import nn
from transformers import PreTrainedConfig

from peft_kernels.models.adapters.registry import base_modules
from peft_kernels.models.patch.hf_compat import attention_name, set_attention_name


def holders(model: nn.Module) -> dict[nn.Module, PreTrainedConfig]:
    return {m: vars(m)["config"] for m in base_modules(model) if isinstance(vars(m).get("config"), PreTrainedConfig)}


def own_configs(model: nn.Module) -> None:
    """Other models may share the configurations, so this model gets copies of them all."""
    found = holders(model)
    for module, config in zip(found, copy.deepcopy(list(found.values())), strict=True):
        module.config = config


def switch_attention(model: nn.Module, choose: Callable[[PreTrainedConfig], str | None]) -> None:
    """`choose(config)` gives a configuration's new implementation, or None to leave it."""
    if any(choose(config) not in (None, attention_name(config)) for config in holders(model).values()):
        own_configs(model)
        for config in holders(model).values():
            if name := choose(config):
                set_attention_name(config, name)
