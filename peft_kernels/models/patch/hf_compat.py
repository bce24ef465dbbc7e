"""The private names of transformers that `models/` relies on. tests/models/test_compat.py tests each."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import ContinuousBatchingManager, PreTrainedConfig
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.utils import output_capturing

Arguments = dict[str, Any]  # of a model's call, by name
CACHE_NAMES = ("cache", "past_key_values", "layer_past")  # before transformers 5.24, not the first
CHECKPOINT = "_gradient_checkpointing_func"  # a layer's
CHECK_ARGUMENTS = "_validate_model_kwargs"  # by which `generate` refuses what `forward` does not name
HAS_ADAPTER = "_hf_peft_config_loaded"  # without it, a Trainer refuses a quantised model
NOT_SAVED = "_keys_to_ignore_on_save"  # which a Trainer does not miss in a checkpoint
OWN_LOSS = "_loss_function"  # set by assigning `model.loss_function`


def attention_name(config: PreTrainedConfig) -> str:
    """Every layer asks, and a config's attributes are slow to read."""
    own = None if torch.compiler.is_compiling() else object.__getattribute__(config, "__dict__")
    return (own and own.get("_attn_implementation_internal")) or config._attn_implementation


def set_attention_name(config: PreTrainedConfig, name: str) -> None:
    config._attn_implementation = {"": name}  # a plain name would reach its sub-configurations too


def attention_function(name: str, module: nn.Module) -> Any:
    """transformers keeps the eager one beside each model's classes."""
    if name != "eager":
        return ALL_ATTENTION_FUNCTIONS["sdpa"]
    files = (sys.modules.get(owner.__module__) for owner in type(module).__mro__)
    return next(filter(None, (getattr(file, "eager_attention_forward", None) for file in files)), None)


def run_experts_one_by_one(config: PreTrainedConfig) -> None:
    config._experts_implementation = {"": "eager"}


def restore_when_stopped(manager: ContinuousBatchingManager, attention: str) -> None:
    manager._original_attn_impl = attention


def collected() -> dict[str, list[Tensor | None]]:
    """The hidden states and attention weights that the running model has been asked for, so far."""
    return {} if torch.compiler.is_compiling() else output_capturing._active_collector.get() or {}


def checkpointed_layer(function: Callable[..., object]) -> nn.Module | None:
    """The layer whose call transformers hands to its checkpointing function."""
    if not isinstance(function, functools.partial):
        return owner if isinstance(owner := getattr(function, "__self__", None), nn.Module) else None
    return function.args[0] if function.args else getattr(function.func, "__self__", None)


def is_pretrained(parameter: nn.Parameter) -> bool:
    return getattr(parameter, "_is_hf_initialized", False)
