"""peft's prefix tuning, with peft's numbers.

peft hands the model its prefix as a KV cache, from whose length the model works out positions and masks. That
stays. Besides, the prefix is made once and not for each row, and it travels in the pass's context. So it outlives
the cache, which checkpointing drops, and an attention whose cache nobody wants reads it without concatenating.
"""

import copy
from typing import Any

import torch
from torch import nn
from transformers import Cache

from peft_kernels.models.batch.sequences import cache_in
from peft_kernels.models.layers.attention import NAMES
from peft_kernels.models.patch import context, hf_compat
from peft_kernels.models.patch.context import ForwardContext, Prefix
from peft_kernels.models.patch.hf_compat import Arguments
from peft_kernels.models.patch.state import ATTENTION, STATE
from peft_kernels.models.spec.families import BUILT_IN
from peft_kernels.models.spec.model_spec import parameters_of


def has_prefix(model: Any) -> bool:
    """For a `PeftModel`."""
    return any(config.peft_type == "PREFIX_TUNING" for config in model.peft_config.values())


def can_share(stack: Any) -> bool:
    """In a discovered architecture, the cache may hold something other than the attention's keys and values."""
    kind = getattr(getattr(stack, "config", None), "model_type", None)
    return not STATE[stack].registry.records and (STATE[stack].home is None or kind in BUILT_IN)


def _own_keys(cache: Cache) -> Cache:
    return getattr(cache, "self_attention_cache", cache)


def shared_prompt(model: Any, batch_size: int, *args: object, **kwargs: object) -> Cache:
    """Replaces `PeftModel.get_prompt`. The rows of its cache are views of one."""
    if model.active_peft_config.peft_type != "PREFIX_TUNING":
        return type(model).get_prompt(model, batch_size, *args, **kwargs)
    cache = type(model).get_prompt(model, 1, *args, **kwargs)
    own, prefixes = _own_keys(cache), {}
    for index, layer in enumerate(own.layers):
        if layer.get_seq_length():
            prefixes["self", index] = Prefix(layer.keys, layer.values, masked=True)
            layer.keys, layer.values = (tensor.expand(batch_size, -1, -1, -1) for tensor in (layer.keys, layer.values))
    own.shared_prefix = prefixes, own.get_seq_length()
    return cache


def _set_checkpointing(modules: list[Any], value: bool) -> None:
    for module in modules:
        module.gradient_checkpointing = value


def begin(stack: Any, own: ForwardContext, arguments: Arguments) -> ForwardContext:
    if not hasattr(cache := _own_keys(cache_in(arguments)), "shared_prefix"):
        return own
    if cache.shared_prefix is None:
        raise RuntimeError(
            "this cache comes from a pass that did not fill it; to go on from a pass, run it with use_cache=True "
            "and without checkpointing, or under torch.no_grad()"
        )
    checkpoints = getattr(stack, "gradient_checkpointing", False) and stack.training
    if not torch.is_grad_enabled():
        if checkpoints:  # nothing is replayed, yet GPT-2, and in transformers 5.17 every model, would drop the cache
            paused = [module for module in stack.modules() if getattr(module, "gradient_checkpointing", False)]
            context.on_leaving(lambda: _set_checkpointing(paused, True))
            _set_checkpointing(paused, False)
        return own
    (prefixes, length), wanted = cache.shared_prefix, arguments.get("use_cache")
    returns_cache = getattr(stack.config, "use_cache", True) if wanted is None else wanted
    if cache.get_seq_length() != length or (returns_cache and not checkpoints):
        return own
    cache.shared_prefix = None
    return own._replace(prefixes=prefixes, prefix_cache=cache)


def lend(attention: nn.Module, own: ForwardContext, kwargs: Arguments) -> ForwardContext:
    """Gives an attention its prefix, and leaves the pass's cache unchanged for a replay. Changes `kwargs` in place."""
    if own.prefix_cache is None or (prefix := own.prefixes.get(key := ATTENTION[attention])) is None:
        return own
    name = next(name for name in hf_compat.CACHE_NAMES if name in parameters_of(type(attention)))
    # T5 sizes its position bias by the keys that the cache returns, and gives the prefix its share of it.
    if hf_compat.attention_name(attention.config) in NAMES and "position_bias" not in kwargs:
        kwargs[name] = None
        return own
    kwargs[name] = cache = copy.copy(own.prefix_cache)
    cache.layers = list(cache.layers)
    layer = cache.layers[key[1]] = copy.copy(cache.layers[key[1]])
    layer.keys, layer.values = (tensor.expand_as(layer.keys) for tensor in (prefix.keys, prefix.values))
    return own._replace(prefixes={})
