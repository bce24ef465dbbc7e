"""The hooks that run a stack's layers on packed rows. What a pass packs travels in its keyword arguments."""

import functools
import inspect
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.utils.output_capturing import _active_collector

from peft_kernels.models.anatomy import FoundStack
from peft_kernels.models.call_state import FIRST_TOKENS_KEYWORD, KEYWORD, frame
from peft_kernels.models.changes import TRIMMED
from peft_kernels.models.dispatching import execution_device
from peft_kernels.models.families import SubLayer
from peft_kernels.models.gating import CACHE_NAMES, cache_in
from peft_kernels.models.hooks import Keywords
from peft_kernels.models.prompting import map_states
from peft_kernels.models.rows import ROWS_KEYWORD, Attending, Packing
from peft_kernels.models.sequences import Sequences

PASS_KEYWORD = "peft_kernels_pass"  # for the model's call, from which transformers hands it down
_LAYER_KEYWORD = "peft_kernels_layer"  # for a layer's: the `Attending` of each kind of attention


class Pass(NamedTuple):
    packings: tuple[Packing | None, ...]  # for each stack; None where it keeps its padding
    encoded: Packing | None  # of the encoder's result, which has lost its prompt
    last: tuple[nn.Module, ...]  # each stack's last layer
    first_tokens: bool  # whether the last layer computes nothing else
    plain: tuple[bool, ...]  # whether each stack's own mask holds nothing but padding and causality

    def to(self, *args: Any, **kwargs: Any) -> "Pass":
        """A device map would else move the layers that this names to the device of each module that it passes."""
        return self


class LayerSlot(NamedTuple):
    """A layer holds this as `packing_slot`."""

    stack: int
    attention: SubLayer
    encoder_states: int | None  # their place among its arguments


def _with_argument(args: tuple[Any, ...], kwargs: Keywords, place: int, name: str, change: Any) -> tuple[Any, ...]:
    if len(args) > place:
        return (*args[:place], change(args[place]), *args[place + 1 :])
    kwargs[name] = change(kwargs.get(name))
    return args


def _gate_by(packing: Packing, layer: Any, kwargs: Keywords, device: torch.device) -> None:
    """HyperGrid's sequences are the packed ones. A prompt lies before each one's first token."""
    state = kwargs.get(KEYWORD)
    if state is not None and state.gating is not None:
        offsets = packing.offsets(device)
        sequences = Sequences(offsets[:-1].long() + state.gating.inserted, offsets)
        kwargs[KEYWORD] = state = state._replace(gating=state.gating._replace(sequences=sequences))
        if frame.layer is layer:
            frame.state = state


def _first_tokens(layer: Any, states: Tensor, keys: Packing, plain: bool) -> tuple[Tensor, Attending]:
    """The layer is called with those rows alone, so the keys and values of all rows are made here."""
    sublayer, states = layer.packing_slot.attention, states.to(execution_device(layer) or states.device)
    x = layer.get_submodule(sublayer.norm)(states) if sublayer.pre_norm else states
    k, v = (layer.get_submodule(path)(x) for path in sublayer.inputs[1:])
    first = states.index_select(1, keys.offsets(states.device)[:-1])
    return first, Attending(Packing.of_columns(*keys.shape, 1), keys, plain, keys_and_values=(k, v))


def _whole(states: Tensor) -> Packing:
    return Packing.of_columns(len(states), states.shape[1], states.shape[1])


def enter_layer(layer: Any, args: tuple[Any, ...], kwargs: Keywords) -> tuple[Any, Keywords] | None:
    if (own := kwargs.get(PASS_KEYWORD)) is None:
        return None
    slot, states, kwargs = layer.packing_slot, args[0], dict(kwargs)
    packing, plain, prunes = own.packings[slot.stack], own.plain[slot.stack], own.first_tokens and layer in own.last
    if packing is None and not prunes:
        return None
    packing = packing or _whole(states)
    states = packing.pack(states) if packing.is_padded(states) else states
    attending = {"self": Attending(packing, packing, plain)}
    if prunes:
        states, attending["self"] = _first_tokens(layer, states, packing, plain)
        kwargs[FIRST_TOKENS_KEYWORD] = True

    def pack_encoder_states(encoded: Tensor) -> Tensor:
        attending["cross"] = Attending(packing, own.encoded or _whole(encoded), own.plain[0])
        return attending["cross"].keys.pack(encoded)

    if slot.stack:
        args = _with_argument(args, kwargs, slot.encoder_states, "encoder_hidden_states", pack_encoder_states)
    _gate_by(attending["self"].queries, layer, kwargs, states.device)
    return (states, *args[1:]), kwargs | {_LAYER_KEYWORD: attending}


def packing_of(kwargs: Keywords) -> Packing | None:
    """Of the rows that a layer is called with."""
    return kwargs[_LAYER_KEYWORD]["self"].queries if _LAYER_KEYWORD in kwargs else None


def leave_layer(layer: Any, args: Any, kwargs: Keywords, output: Any) -> Any:
    if (packing := packing_of(kwargs)) is None or layer not in kwargs[PASS_KEYWORD].last:
        return None
    return (packing.pad(output[0]), *output[1:]) if isinstance(output, tuple) else packing.pad(output)


def leave_stack(stack: Any, args: Any, kwargs: Keywords, output: Any) -> Any:
    """Hidden states get their shape back, and what a final norm made of the zeros is zero again."""
    own = kwargs.get(PASS_KEYWORD)
    if own is None or (packing := own.packings[stack.packing_slot]) is None:
        return None

    @functools.cache
    def restored(states: Tensor) -> Tensor:
        return packing.pad(packing.pack(states) if packing.is_padded(states) else states)

    if collected := (_active_collector.get() or {}).get("hidden_states"):  # by a model around the stack
        collected[:] = [None if states is None else restored(states) for states in collected]
    return map_states(output, restored)


def _keeper(cache: Any, kind: str, layer: int) -> Any:
    """The cache holds padded rows, as it would without us."""

    def keep(k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        if kind == "cross":
            cache.is_updated[layer] = True
        return getattr(cache, f"{kind}_attention_cache", cache).update(k, v, layer)

    return keep


def _position_bias(attention: Any, attending: Attending, past: int, like: Tensor) -> Tensor:
    """T5's, for the padded length. The module would size it by the packed one."""
    queries, keys = attending.queries.shape[1], past + attending.keys.shape[1]
    if attention.has_relative_attention_bias:
        return attention.compute_bias(queries, keys, device=like.device, past_seen_tokens=past)
    return like.new_zeros(1, attention.n_heads, queries, keys)


def enter_attention(attention: Any, args: tuple[Any, ...], kwargs: Keywords) -> tuple[Any, Keywords] | None:
    if _LAYER_KEYWORD not in kwargs:
        return None
    kind, cache, kwargs = attention.packing_slot, cache_in(kwargs), dict(kwargs)
    attending: Attending = kwargs.pop(_LAYER_KEYWORD)[kind]
    if cache is not None:
        attending = attending._replace(keep=_keeper(cache, kind, attention.layer_idx))
        kwargs |= {name: None for name in CACHE_NAMES if name in kwargs}
    if (rotation := kwargs.get("position_embeddings")) is not None:
        kwargs["position_embeddings"] = tuple(map(attending.queries.pack, rotation))
    if hasattr(attention, "compute_bias") and kwargs.get("position_bias") is None:
        past = 0 if cache is None or kind == "cross" else cache.get_seq_length(attention.layer_idx)
        kwargs["position_bias"] = _position_bias(attention, attending, past, args[0])
    return args, kwargs | {ROWS_KEYWORD: attending}


def wired_layer(entry: nn.Module) -> nn.Module | None:
    """An item of a stack's list may be a wrapper around the layer."""
    return next((module for module in entry.modules() if isinstance(vars(module).get("packing_slot"), LayerSlot)), None)


def _hook(module: nn.Module, slot: Any, before: Any = None, after: Any = None) -> None:
    TRIMMED.change(module, packing_slot=slot)
    if before is not None:
        TRIMMED.change(module, module.register_forward_pre_hook(before, with_kwargs=True))
    if after is not None:
        TRIMMED.change(module, module.register_forward_hook(after, with_kwargs=True, prepend=True))


def wire(stack: FoundStack, index: int) -> None:
    _hook(stack.module, index, after=leave_stack)
    for layer, sublayers in stack.layers.items():
        place = list(inspect.signature(layer.forward).parameters).index("encoder_hidden_states") if index else None
        _hook(layer, LayerSlot(index, sublayers[0], place), enter_layer, leave_layer)
    for attention, sublayer in stack.modules("self", "cross"):
        _hook(attention, sublayer.kind, enter_attention)
