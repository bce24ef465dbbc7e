"""The hooks that run an adapted model's methods.

Each finds what it needs on the module that it is given, so that copies and replicas use their own parameters.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from peft_kernels.backends.choice import requested_backend
from peft_kernels.methods import HyperGrid
from peft_kernels.models import gating
from peft_kernels.models.attention import IMPLEMENTATION
from peft_kernels.models.call_state import (
    KEYWORD,
    PROMPT_KEYWORD,
    WATCH_KEYWORD,
    CallState,
    frame,
    prepare_replay,
    remembered,
)
from peft_kernels.nn.prefix import KeysAndValues

Keywords = dict[str, Any]


@dataclass(frozen=True)
class Adaptation:
    """What a stack needs to begin a pass. It holds this as `adaptation`."""

    name: str
    networks: tuple[tuple[str, str, tuple[int, ...]], ...]  # each prefix's attribute, kind of attention and layers
    grid: HyperGrid | None  # the model's
    gated: bool  # whether it reaches this stack
    needs_attention: bool  # ours, for a method at its heads
    inserted: int  # vectors of a prompt, before each row's first token
    parameters: tuple[str, ...]  # of the stack's `forward`
    attention: str  # the path to one, whose configuration is the stack's
    causal: bool
    masked: bool


def by_name(parameters: tuple[str, ...], args: tuple[Any, ...], kwargs: Keywords) -> Keywords:
    return {**dict(zip(parameters, args, strict=False)), **kwargs}


def _prefixes(stack: Any) -> dict[str, dict[int, KeysAndValues]]:
    prefixes: dict[str, dict[int, KeysAndValues]] = {"self": {}, "cross": {}}
    for attribute, kind, layers in stack.adaptation.networks:
        prefixes[kind].update(zip(layers, getattr(stack, attribute)[stack.adaptation.name](), strict=True))
    return prefixes


def _behind(prefix: KeysAndValues | None, prompt: KeysAndValues) -> KeysAndValues:
    if prefix is None:
        return prompt
    k, v = (torch.cat([a.to(b).expand(*b.shape[:-2], -1, -1), b], dim=-2) for a, b in zip(prefix, prompt, strict=True))
    return k, v


def begin_pass(stack: Any, args: tuple[Any, ...], kwargs: Keywords) -> tuple[Any, Keywords]:
    own: Adaptation = stack.adaptation
    implementation = stack.get_submodule(own.attention).config._attn_implementation
    if implementation != IMPLEMENTATION and own.needs_attention:
        raise RuntimeError(
            f"the attention implementation was changed to {implementation!r}, which would "
            f"drop what was added to the heads; set it back to {IMPLEMENTATION!r}"
        )
    prepare_replay(stack)
    arguments, gates = by_name(own.parameters, args, kwargs), None
    gating.refuse_needless_ids(own.grid, arguments)
    if own.grid is not None and own.gated:
        if own.causal and arguments.get("use_cache") is None:
            checkpoints = stack.training and getattr(stack, "gradient_checkpointing", False)
            arguments["use_cache"] = stack.config.use_cache and not checkpoints
        gates = gating.begin(own.grid, own.causal, own.masked, own.inserted, arguments)
    cache = gating.cache_in(arguments) if own.causal and own.networks else None
    prefixes = remembered(cache, "prefixes", lambda: _prefixes(stack))
    if prompt := kwargs.get(PROMPT_KEYWORD):
        prefixes = {**prefixes, "self": {i: _behind(prefixes["self"].get(i), keys) for i, keys in prompt.items()}}
    state = CallState(requested_backend(), prefixes, gating=gates, watch=kwargs.get(WATCH_KEYWORD))
    rest = {name: value for name, value in kwargs.items() if name not in (PROMPT_KEYWORD, WATCH_KEYWORD)}
    return args, {**rest, KEYWORD: state}


def end_pass(stack: Any, args: tuple[Any, ...], kwargs: Keywords, output: Any) -> None:
    gating.keep(kwargs[KEYWORD].gating, by_name(stack.adaptation.parameters, args, kwargs), output)


def _input(args: tuple[Any, ...], kwargs: Keywords) -> Tensor:
    return args[0] if args else kwargs["hidden_states"]


def enter_layer(layer: Any, args: tuple[Any, ...], kwargs: Keywords) -> None:
    frame.open(layer, kwargs.get(KEYWORD))


def leave_layer(layer: Any, args: tuple[Any, ...], output: Any) -> None:
    frame.open(None, None)


def note_input(first_matrix: Any, args: tuple[Tensor]) -> None:
    frame.ffn_input = args[0]


def note_residual(entrance: Any, args: tuple[Any, ...], kwargs: Keywords) -> None:
    frame.residual = _input(args, kwargs)


def add_to_residual(join: Any, args: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    """LN(h + x) becomes LN(h + x + A(x))."""
    inner, x = args
    [adapter] = join.parallel.values()
    return inner, adapter(x, residual=x)


def change_result(result: Any, args: tuple[Any, ...], kwargs: Keywords, output: Any) -> Any:
    """h becomes h + A(h) + B(x), after the dropout that the layer would have applied next."""
    h = output[0] if isinstance(output, tuple) else output
    if hasattr(result, "result_dropout"):
        h = result.result_dropout(h)
    for adapter in getattr(result, "sequential", {}).values():
        if not hasattr(result, "norm_path"):
            h = adapter(h, residual=h)
        elif frame.layer is None or frame.residual is None:
            raise RuntimeError("a sub-layer with a Pfeiffer adapter was called on its own; it needs its layer's norm")
        else:
            h = adapter(frame.layer.get_submodule(result.norm_path)(frame.residual + h), residual=h)
    for adapter in getattr(result, "parallel", {}).values():
        x = frame.ffn_input if hasattr(result, "weight") else _input(args, kwargs)
        h = adapter(x, residual=h)
    return (h, *output[1:]) if isinstance(output, tuple) else h


def cast_input(head: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """A task head trains in float32 on top of a half-precision base."""
    weight = getattr(head, "weight", None)
    if not isinstance(weight, Tensor):
        return args
    return tuple(a.to(weight.dtype) if isinstance(a, Tensor) and a.is_floating_point() else a for a in args)
