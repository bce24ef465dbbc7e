"""Reading peft's layers and state. peft is an extra, and slow to import, so it is only looked for."""

import sys
from typing import Any

from torch import nn

from peft_kernels.models.adapters.registry import base_modules


def check_module(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch module, such as a PeftModel, not {type(model).__name__}")


def peft_models(model: nn.Module) -> list[Any]:
    peft = sys.modules.get("peft")
    return [module for module in base_modules(model) if peft is not None and isinstance(module, peft.PeftModel)]


def peft_layers(model: nn.Module) -> list[Any]:
    return [module for module in base_modules(model) if hasattr(type(module), "adapter_layer_names")]
