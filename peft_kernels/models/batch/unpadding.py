"""Running a stack's layers on packed rows: packing before a layer, and giving the shape back after it."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache

from peft_kernels.models.batch.packing import PackedAttention, Packing, Unpadding
from peft_kernels.models.batch.sequences import cache_in
from peft_kernels.models.batch.shared_packing import refuse_own_gradient
from peft_kernels.models.patch import hf_compat
from peft_kernels.models.patch.context import current
from peft_kernels.models.patch.dispatch import execution_device
from peft_kernels.models.patch.hf_compat import Arguments
from peft_kernels.models.patch.state import LAYER, STACK, STATE, ModelState

Packed = dict[str, PackedAttention]  # by kind of attention


def map_states(output: Any, change: Callable[[Tensor], Tensor]) -> Any:
    if isinstance(output, dict):
        for name in list(output):
            output[name] = map_states(output[name], change)
        return output
    if isinstance(output, tuple):
        return tuple(map_states(item, change) for item in output)
    return change(output) if isinstance(output, Tensor) and output.dim() == 3 else output


def _first_tokens(layer: nn.Module, states: Tensor, keys: Packing, own: Unpadding) -> tuple[Tensor, PackedAttention]:
    """The layer is called with those rows alone, so the keys and values of all rows are made here."""
    sublayer, snapshot = LAYER[layer].attention, current().snapshots.get(layer)
    assert sublayer is not None
    if execution_device not in (memo := snapshot.memo if snapshot else {}):
        memo[execution_device] = execution_device(layer)
    states = states.to(memo[execution_device] or states.device)
    x = layer.get_submodule(str(sublayer.norm))(states) if sublayer.pre_norm else states
    k, v = (layer.get_submodule(path)(x) for path in sublayer.inputs[1:])
    first = states.index_select(1, keys.offsets(states.device)[:-1])
    return first, PackedAttention(own.firsts or Packing.of_columns(*keys.shape, 1), keys, keys_and_values=(k, v))


def pack_layer(layer: nn.Module, args: list[Any], kwargs: Arguments, own: Unpadding, stack: int) -> Packed | None:
    """Changes the arguments in place."""
    packing, prunes = own.of_layers(stack), own.first_tokens and layer in own.last
    if packing is None and not prunes:
        return None
    packing = packing or Packing.of_columns(*args[0].shape[:2])
    if packing.is_padded(args[0]):
        on_the_way = torch.is_grad_enabled() or not args[0].requires_grad  # not so inside reentrant checkpointing
        first = own.hidden_states and on_the_way and not LAYER[layer].index
        given = _restored(packing, args[0], True) if first else args[0]
        args[0] = packing.pack(given)
        vars(args[0])["padded"] = given if own.hidden_states else None  # transformers records the first layer's input
    packed = {"self": PackedAttention(packing, packing)}
    if prunes:
        args[0], packed["self"] = _first_tokens(layer, args[0], packing, own)
    if stack:
        place: Any = LAYER[layer].encoder_states
        holder: Any = args if len(args) > place else kwargs
        encoded = holder[place := place if holder is args else "encoder_hidden_states"]
        packed["cross"] = PackedAttention(packing, own.encoded or Packing.of_columns(*encoded.shape[:2]))
        holder[place] = packed["cross"].keys.pack(encoded)
    return packed


def _restored(packing: Packing, states: Tensor, packed_again: bool = False) -> Tensor:
    """With its shape, and zeros at the padding. It is done once, so that hidden states lie on the way to the loss."""
    if (done := vars(states).get("padded")) is not None:
        return states if done is True else done
    states = packing.zeroed(states) if packing.is_padded(states) else packing.pad(states)
    vars(states)["padded"] = True
    state = current().state
    states = states if state is None else packing.guard(states, state)
    if packed_again and packing.shares:
        refuse_own_gradient(states)
    return states


def pad_layer(layer: nn.Module, args: object, output: Any) -> Any:
    """A forward hook."""
    own, packed = current().unpadding, current().packed
    if own is None or packed is None or not (own.hidden_states or layer in own.last):
        return None
    states = _restored(
        packed["self"].queries, output[0] if isinstance(output, tuple) else output, layer not in own.last
    )
    return (states, *output[1:]) if isinstance(output, tuple) else states


def pad_stack(stack: nn.Module, args: object, output: object) -> object:
    """A forward hook."""
    own = current().unpadding
    if own is None or (packing := own.packings[STACK[stack].index]) is None:
        return None
    restored = functools.cache(functools.partial(_restored, packing))
    if collected := hf_compat.collected().get("hidden_states"):  # by a model around the stack
        collected[:] = [None if states is None else restored(states) for states in collected]
    if STATE[stack].home is None:
        return map_states(output, restored)
    if collected := hf_compat.collected().get("router_logits"):
        collected[:] = [_restored_like(packing, restored, logits) for logits in collected]
    return _restore_outputs(packing, restored, output)


def _restored_like(packing: Packing, restored: Callable[[Tensor], Tensor], value: Any) -> Any:
    """Hidden states, and a router's logits, from which the model makes that one's loss by the mask."""
    if isinstance(value, tuple):
        return tuple(_restored_like(packing, restored, item) for item in value)
    if isinstance(value, Tensor) and value.dim() == 2 and len(value) == packing.rows:
        return packing.pad(value[None]).flatten(0, 1)
    fits = isinstance(value, Tensor) and value.dim() == 3 and value.shape[:2] in (packing.shape, (1, packing.rows))
    return restored(value) if fits else value


def _restore_outputs(packing: Packing, restored: Callable[[Tensor], Tensor], output: Any) -> Any:
    """Of a discovered stack, which may return much else, such as a recurrent state."""

    def restore(value: Any) -> Any:
        pooled = isinstance(value, Tensor) and value.dim() == 2
        return value if pooled else _restored_like(packing, restored, value)

    if not isinstance(output, dict):
        return tuple(map(restore, output)) if isinstance(output, tuple) else restore(output)
    for name in [name for name in output if name in ("last_hidden_state", "hidden_states", "router_logits")]:
        output[name] = restore(output[name])
    return output


def guard_logits(packing: Packing, state: ModelState, output: Any) -> None:
    found = [t for name, t in output.items() if name.endswith("logits")] if isinstance(output, dict) else output[:2]
    for logits in found:
        if isinstance(logits, Tensor) and logits.dim() == 3 and packing.is_padded(logits):
            packing.guard(logits, state)


def _keep(cache: Cache, kind: str, layer: int, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """The cache holds padded rows, as it would without us."""
    if kind == "cross":
        cache.is_updated[layer] = True
    return getattr(cache, f"{kind}_attention_cache", cache).update(k, v, layer)


def _packed_once(packing: Packing, table: Tensor) -> Tensor:
    """For what every layer gets. One that takes a gradient is packed each time: a replay needs a graph of its own."""
    if table.requires_grad:
        return packing.pack(table)
    if (done := vars(table).get("packed")) is None or done[0] is not packing:
        done = vars(table)["packed"] = packing, packing.pack(table)
    return done[1]


def pack_attention(attention: Any, kind: str, rows: PackedAttention, x: Tensor, kwargs: Arguments) -> PackedAttention:
    """Changes the arguments in place."""
    if (cache := cache_in(kwargs)) is not None:
        rows = rows._replace(keep=functools.partial(_keep, cache, kind, attention.layer_idx))
        kwargs |= {name: None for name in hf_compat.CACHE_NAMES if name in kwargs}
    if (rotation := kwargs.get("position_embeddings")) is not None:
        kwargs["position_embeddings"] = tuple([_packed_once(rows.queries, table) for table in rotation])
    if hasattr(attention, "compute_bias") and kwargs.get("position_bias") is None:  # T5 would size it by packed rows
        past = 0 if cache is None or kind == "cross" else cache.get_seq_length(attention.layer_idx)
        lengths = rows.queries.shape[1], past + rows.keys.shape[1]
        if attention.has_relative_attention_bias:
            kwargs["position_bias"] = attention.compute_bias(*lengths, device=x.device, past_seen_tokens=past)
        else:
            kwargs["position_bias"] = x.new_zeros(1, attention.n_heads, *lengths)
    return rows
