"""The hooks that run an adapted model's methods.

Each finds what it needs on the module that it is given, so that copies and replicas use their own parameters.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from peft_kernels.backends.choice import requested_backend
from peft_kernels.methods import HyperGrid
from peft_kernels.models import flattening, gating
from peft_kernels.models.attention import IMPLEMENTATION
from peft_kernels.models.call_state import (
    KEYWORD,
    PROMPT_KEYWORD,
    WATCH_KEYWORD,
    CallState,
    chosen,
    frame,
    prepare_replay,
    remembered,
)
from peft_kernels.models.changes import ADAPTED
from peft_kernels.models.mixture import ADAPTER_NAMES, Mixture, batch_size
from peft_kernels.nn.prefix import KeysAndValues

Keywords = dict[str, Any]
Prefixes = dict[str, dict[int, KeysAndValues]]  # by kind of attention, then layer


@dataclass(frozen=True)
class Adaptation:
    """What a stack needs to begin a pass. It holds this as `adaptation`."""

    networks: tuple[tuple[str, str, str, tuple[int, ...]], ...]  # each prefix's adapter, attribute, kind and layers
    obstacles: dict[str, str | None]  # every adapter, with why a batch cannot mix it
    layers: str  # the path to their list
    grid: HyperGrid | None  # the model's
    gated: bool  # whether it reaches this stack
    needs_attention: bool  # ours, for a method at its heads
    inserted: int  # vectors of a prompt, before each row's first token
    parameters: tuple[str, ...]  # of the stack's `forward`
    attention: str  # the path to one, whose configuration is the stack's
    causal: bool
    masked: bool
    varlen: bool  # whether the attention that ours replaced finds flattened sequences without a mask


def by_name(parameters: tuple[str, ...], args: tuple[Any, ...], kwargs: Keywords) -> Keywords:
    return {**dict(zip(parameters, args, strict=False)), **kwargs}


def _prefixes(stack: Any, name: str) -> Prefixes:
    prefixes: Prefixes = {"self": {}, "cross": {}}
    for _, attribute, kind, layers in (network for network in stack.adaptation.networks if network[0] == name):
        prefixes[kind].update(zip(layers, getattr(stack, attribute)[name](), strict=True))
    return prefixes


def _mixed_prefixes(stack: Any, mixture: Mixture, batch: int) -> tuple[Prefixes, dict[tuple[str, int], Tensor]]:
    each, masks = [_prefixes(stack, name) for name in mixture.names], {}
    prefixes: Prefixes = {"self": {}, "cross": {}}
    for kind, layer in dict.fromkeys((key, index) for own in each for key in own for index in own[key]):
        prefixes[kind][layer], seen = mixture.prefix([own[kind].get(layer) for own in each], batch)
        if seen is not None:
            masks[kind, layer] = seen
    return prefixes, masks


def _choice(stack: Any, arguments: Keywords) -> str | Mixture:
    own: Adaptation = stack.adaptation
    name, names = stack.active_name, arguments.get(ADAPTER_NAMES)
    if names is None:
        return name
    mixture = names if isinstance(names, Mixture) else Mixture(names, own.obstacles, batch_size(arguments))
    if own.obstacles[name]:
        raise ValueError(f"{own.obstacles[name]}, and it is the active one; call pk.set_adapter first")
    for layer in stack.get_submodule(own.layers):  # a model with one adapter does without frames until now
        open_frame(layer)
    return mixture


def _behind(prefix: KeysAndValues | None, prompt: KeysAndValues) -> KeysAndValues:
    if prefix is None:
        return prompt
    k, v = (torch.cat([a.to(b).expand(*b.shape[:-2], -1, -1), b], dim=-2) for a, b in zip(prefix, prompt, strict=True))
    return k, v


def _flattened(arguments: Keywords) -> Tensor | None:
    if not flattening.may_be_flattened(arguments):
        return None
    found = flattening.offsets(arguments, *gating.tokens_shape(arguments))
    if found is not None and (cache := gating.cache_in(arguments)) is not None and cache.get_seq_length() > 0:
        raise ValueError("the row holds several sequences, which cannot go on from one cache; give each its own row")
    return found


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
    flattened = _flattened(arguments) if own.varlen and implementation == IMPLEMENTATION else None
    if own.grid is not None and own.gated:
        if own.causal and arguments.get("use_cache") is None:
            checkpoints = stack.training and getattr(stack, "gradient_checkpointing", False)
            arguments["use_cache"] = stack.config.use_cache and not checkpoints
        gates = gating.begin(own.grid, own.causal, own.masked, own.inserted, arguments, flattened)
    cache = gating.cache_in(arguments) if own.causal and own.networks else None
    choice, masks = _choice(stack, arguments), None
    if isinstance(choice, Mixture):
        batch = batch_size(arguments) or len(choice.rows)
        prefixes, masks = choice.kept((id(stack), batch), lambda: _mixed_prefixes(stack, choice, batch))
    else:
        prefixes = remembered(cache, f"prefixes {choice}", lambda: _prefixes(stack, choice))
    if prompt := kwargs.get(PROMPT_KEYWORD):
        prefixes = {**prefixes, "self": {i: _behind(prefixes["self"].get(i), keys) for i, keys in prompt.items()}}
    state = CallState(requested_backend(), prefixes, None, gates, kwargs.get(WATCH_KEYWORD), choice, masks, flattened)
    rest = {name: value for name, value in kwargs.items() if name not in (PROMPT_KEYWORD, WATCH_KEYWORD, ADAPTER_NAMES)}
    if flattened is not None and own.causal and arguments.get("attention_mask") is None and len(args) < 2:
        rest["attention_mask"] = flattened.new_ones(
            gating.tokens_shape(arguments)
        )  # or transformers builds a T × T one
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


def open_frame(layer: Any) -> None:
    if "opens_frame" not in vars(layer):
        entering = layer.register_forward_pre_hook(enter_layer, with_kwargs=True)
        ADAPTED.change(layer, entering, layer.register_forward_hook(leave_layer, always_call=True), opens_frame=True)


def _added(host: Any, attribute: str, x: Tensor, h: Tensor, after_norm: bool = False) -> Tensor:
    """h, plus this pass's adapter on x, if it has one there."""
    if isinstance(frame.choice, Mixture):
        return frame.choice.update(getattr(host, attribute), x, h, after_norm)
    adapter = chosen(host, attribute)
    return h if adapter is None else adapter(x, residual=h)


def _sequential(result: Any, h: Tensor) -> Tensor:
    choice, methods = frame.choice or result.sequential._active, result.sequential._methods
    names = choice.names if isinstance(choice, Mixture) else [choice]
    kinds = {methods[name].after_norm for name in names if name in methods}
    if False in kinds:
        h = _added(result, "sequential", h, h)
    if True not in kinds:
        return h
    if frame.layer is None or frame.residual is None:
        raise RuntimeError("a sub-layer with a Pfeiffer adapter was called on its own; it needs its layer's norm")
    return _added(result, "sequential", frame.layer.get_submodule(result.norm_path)(frame.residual + h), h, True)


def add_to_residual(join: Any, args: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    """LN(h + x) becomes LN(h + x + A(x))."""
    inner, x = args
    return inner, _added(join, "parallel", x, x)


def change_result(result: Any, args: tuple[Any, ...], kwargs: Keywords, output: Any) -> Any:
    """h becomes h + A(h) + B(x), after the dropout that the layer would have applied next."""
    h = output[0] if isinstance(output, tuple) else output
    if hasattr(result, "result_dropout"):
        h = result.result_dropout(h)
    if hasattr(result, "sequential"):
        h = _sequential(result, h)
    if hasattr(result, "parallel"):
        h = _added(result, "parallel", frame.ffn_input if hasattr(result, "weight") else _input(args, kwargs), h)  # type: ignore[arg-type]
    return (h, *output[1:]) if isinstance(output, tuple) else h


def cast_input(head: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """A task head trains in float32 on top of a half-precision base."""
    weight = getattr(head, "weight", None)
    if not isinstance(weight, Tensor) or not weight.is_floating_point():  # a quantised layer casts for itself
        return args
    return tuple(a.to(weight.dtype) if isinstance(a, Tensor) and a.is_floating_point() else a for a in args)
