"""peft's prefix tuning, with peft's numbers.

peft hands the model its prefix as a KV cache, from whose length the model works out positions and masks. That
stays. Besides, the prefix is made once and not for each row, and it travels as the pass's state. So it outlives
the cache, which checkpointing drops, and an attention whose cache nobody wants reads it without concatenating.
"""

import copy
import functools
import inspect
from typing import Any

import torch

from peft_kernels.backends.choice import requested_backend
from peft_kernels.models.call_state import KEYWORD, CallState
from peft_kernels.models.gating import CACHE_NAMES
from peft_kernels.models.stand_in import ORIGINALS, PREFIX_KEYWORD


def has_prefix(model: Any) -> bool:
    """For a `PeftModel`."""
    return any(config.peft_type == "PREFIX_TUNING" for config in model.peft_config.values())


def cache_name(attention: Any) -> str | None:
    return next((name for name in CACHE_NAMES if name in inspect.signature(attention.forward).parameters), None)


def _own_keys(cache: Any) -> Any:
    return getattr(cache, "self_attention_cache", cache)


def shared_prompt(model: Any, batch_size: int, *args: Any, **kwargs: Any) -> Any:
    """Stands in for `PeftModel.get_prompt`. The rows of its cache are views of one."""
    if model.active_peft_config.peft_type != "PREFIX_TUNING":
        return type(model).get_prompt(model, batch_size, *args, **kwargs)
    cache = type(model).get_prompt(model, 1, *args, **kwargs)
    own, prefixes = _own_keys(cache), {}
    for index, layer in enumerate(own.layers):
        if layer.get_seq_length():
            prefixes[index] = layer.keys, layer.values
            layer.keys, layer.values = (tensor.expand(batch_size, -1, -1, -1) for tensor in prefixes[index])
    own.shared_prefix = prefixes, own.get_seq_length()
    return cache


def replicate(model: Any) -> Any:
    """Stands in for the method by which `DataParallel` copies a model, so that a replica makes its own prefix."""
    replica = type(model)._replicate_for_data_parallel(model)
    replica.get_prompt = functools.partial(shared_prompt, replica)
    return replica


def begin_pass(stack: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]] | None:
    cache = _own_keys(next((kwargs[name] for name in CACHE_NAMES if kwargs.get(name) is not None), None))
    if not hasattr(cache, "shared_prefix"):
        return None
    if cache.shared_prefix is None:
        raise RuntimeError(
            "this cache comes from a pass that did not fill it; to go on from a pass, run it with use_cache=True "
            "and without checkpointing, or under torch.no_grad()"
        )
    checkpoints = getattr(stack, "gradient_checkpointing", False) and stack.training
    if not torch.is_grad_enabled():
        # Nothing will be replayed, yet GPT-2, and in transformers 5.17 every model, would drop the cache.
        if checkpoints:
            stack.paused[:] = [module for module in stack.modules() if getattr(module, "gradient_checkpointing", False)]
            _set_checkpointing(stack.paused, False)
        return None
    prefixes, length = cache.shared_prefix
    returns_cache = kwargs.get("use_cache")
    if returns_cache is None:
        returns_cache = getattr(stack.config, "use_cache", True)
    if cache.get_seq_length() != length or (returns_cache and not checkpoints):
        return None
    cache.shared_prefix = None
    return args, {**kwargs, KEYWORD: CallState(requested_backend(), {"self": prefixes}, cache)}


def _set_checkpointing(modules: list[Any], value: bool) -> None:
    for module in modules:
        module.gradient_checkpointing = value


def end_pass(stack: Any, args: Any, output: Any) -> None:
    if stack.paused:
        _set_checkpointing(stack.paused, True)
        stack.paused.clear()


def lend_prefix(attention: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]] | None:
    """Gives an attention its prefix, and leaves the pass's cache unchanged for a replay."""
    state, index = kwargs.get(KEYWORD), attention.prefix_slot.layer
    if state is None or index not in state.prefixes.get("self", ()):
        return None
    prefix = state.prefixes["self"][index]
    # T5 sizes its position bias by the keys that the cache returns, and gives the prefix its share of it.
    if attention.config._attn_implementation in ORIGINALS and "position_bias" not in kwargs:
        return args, {**kwargs, attention.cache_name: None, PREFIX_KEYWORD: prefix}
    cache = copy.copy(state.cache)
    cache.layers = list(cache.layers)
    layer = cache.layers[index] = copy.copy(cache.layers[index])
    layer.keys, layer.values = (tensor.expand_as(layer.keys) for tensor in prefix)
    return args, {**kwargs, attention.cache_name: cache}
