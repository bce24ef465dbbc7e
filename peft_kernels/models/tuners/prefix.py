"""Prefixes. A stack makes them as its pass begins, and each attention finds its own in the context."""

import itertools
from collections import ChainMap
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from peft_kernels.methods import Delta, Primitive
from peft_kernels.models.adapters.mixed_batch import MixedBatch, remembered
from peft_kernels.models.adapters.registry import adapted_models, running, served
from peft_kernels.models.batch import sequences
from peft_kernels.models.layers.attention import ANY_OTHER, FUSED, original_of
from peft_kernels.models.layers.trial_run import evaluating
from peft_kernels.models.patch import context
from peft_kernels.models.patch.context import ForwardContext, Prefix
from peft_kernels.models.patch.hf_compat import Arguments
from peft_kernels.models.patch.state import ATTENTION, HAS_PREFIX, LAYER, STACK, STATE
from peft_kernels.models.patch.torch_compat import children
from peft_kernels.models.spec.model_spec import ModelSpec, Place
from peft_kernels.models.tuners import prefix_start
from peft_kernels.models.tuners.base import Addition, Site, Tuner, check_plain, places
from peft_kernels.nn import PrefixNetwork

Prefixes = dict[tuple[str, int], Prefix]


def _prefixes(stack: nn.Module, attributes: list[str], name: str) -> Prefixes:
    found: Prefixes = {}
    for attribute in (attribute for attribute in attributes if name in children(stack)[attribute]):
        (delta, layers), kind = served(named := children(stack)[attribute], name), attribute.partition("_")[0]
        made = zip(layers, named[name](), strict=True)
        found |= {(kind, layer): Prefix(k, v, delta.composition == "gated") for layer, (k, v) in made}
    return found


def _begin(attributes: list[str], stack: nn.Module, own: ForwardContext, arguments: Arguments) -> ForwardContext:
    if not isinstance(batch := own.adapter, MixedBatch):
        cache = sequences.cache_in(arguments) if STACK[stack].causal else None
        make = partial(_prefixes, stack, attributes, str(batch))
        return own._replace(prefixes=remembered(cache, f"prefixes {batch}", make))

    def gather() -> Prefixes:
        each = [_prefixes(stack, attributes, name) for name in batch.names]
        return {key: batch.prefix([one.get(key) for one in each], rows) for key in ChainMap(*each)}

    rows = sequences.batch_size(arguments) or len(batch.rows)
    return own._replace(prefixes=batch.kept((id(stack), rows), gather))


def _network(spec: ModelSpec, delta: Delta, shapes: list[tuple[int, int]], **placement: Any) -> PrefixNetwork:
    network = PrefixNetwork(shapes, delta.rank, spec.width(), delta.hidden, **placement)
    if delta.tokens is not None and delta.hidden is not None:
        network.start = network.embedding.new_zeros(delta.rank, network.features)
    return network


def _check_place(spec: ModelSpec, method: Delta, place: Place, all_of_them: list[Place]) -> None:
    path, heads = spec.paths[place.module], place.heads
    if heads.no_prefix:
        raise ValueError(f"{method} cannot go into {path}, which {heads.no_prefix}")
    if method.composition != "gated" or method.tokens is not None:
        check_plain(spec, f"{method}{' from a text' if method.tokens else ''}", place)
    if sum(other.layer is place.layer and other.sublayer.kind == place.sublayer.kind for other in all_of_them) > 1:
        raise ValueError(f"{method} needs one attention of a kind in a layer, and {path} has another beside it")
    name = original_of(getattr(place.module, "config", spec.model.config))
    if not heads.plain and name not in FUSED and name != ANY_OTHER:
        raise ValueError(f"{method} cannot go into {path} under {name!r}; load it with attn_implementation='eager'")


class PrefixTuner(Tuner[Delta]):
    method, form = Delta, "prefix"

    def check(self, spec: ModelSpec, method: Delta, others: Sequence[Primitive]) -> None:
        for other in (other for other in others if isinstance(other, Delta) and other.form == "prefix"):
            for place in (p for p in places(spec, method, "attention") if p in places(spec, other, "attention")):
                raise ValueError(f"{method} and {other} both want {spec.paths[place.module]}")

    def sites(self, spec: ModelSpec, method: Delta) -> Iterator[Site]:
        wanted = places(spec, method, "attention")
        for place in wanted if spec.is_discovered else ():
            _check_place(spec, method, place, wanted)
        for stack, kind in itertools.product(spec.stacks, ("self", "cross")):
            if own := tuple(place for place in wanted if place.sublayer.kind == kind and place in stack.places):
                first = f"_{own[0].position}" if own[0].position else ""  # several may share out a stack's layers
                make = partial(_network, spec, method, [spec.kv_shape(place) for place in own])
                yield Site(stack.module, f"{kind}_prefix{first}", make, own)

    def start(self, spec: ModelSpec, method: Delta, additions: Sequence[Addition]) -> None:
        if method.tokens is not None:
            prefix_start.from_text(spec, method, additions)
        elif method.init == "lora" and method.composition == "gated":
            prefix_start.near_zero(spec, method, additions)

    def patch(self, spec: ModelSpec) -> None:
        for stack in spec.stacks:
            names = (name for name in children(stack.module) if name.startswith(("self_prefix", "cross_prefix")))
            if attributes := [name for name in names if any(running(stack.module, name))]:
                STACK[stack.module].steps.append(partial(_begin, attributes))
                STACK[stack.module].needs_attention = True
            for name in attributes:
                layers = set().union(*{layers for _, layers in running(stack.module, name)})
                for place in stack.attentions:
                    if name.startswith(place.sublayer.kind) and place.position in layers:
                        HAS_PREFIX[place.module] = True
                        LAYER[place.layer].needs_call |= not place.sublayer.keywords

    def mixes(self, method: Delta) -> bool:
        return method.composition == "gated"


def prefix_gates(model: nn.Module, **batch: Any) -> dict[str, Tensor]:
    """λ, the prefix's share of the attention, averaged over a batch's real tokens.

    Returns `[layers, heads]` for each of "encoder self", "decoder self" and "decoder cross" that has a prefix.
    A layer without one has zeros.
    """
    parts = adapted_models(model)
    stacks = (spec := ModelSpec(parts[0])).stacks if parts else []
    owners = {place.module: stack for stack in stacks for place in stack.attentions}
    if not any(map(HAS_PREFIX.get, owners)):
        raise ValueError(f"{type(model).__name__} has no prefix from adapt or load")
    for place in (place for stack in stacks for place in stack.attentions if HAS_PREFIX.get(place.module)):
        check_plain(spec, "prefix_gates", place)
    gates, real = dict[str, Tensor](), torch.ones(())

    def note(attention: nn.Module, k: Tensor, v: Tensor, mask: Tensor | None, gate: Tensor, *_: object) -> None:
        nonlocal real
        stack, (kind, layer) = owners[attention], ATTENTION[attention]
        if kind == "self":  # its keys are the queries of the cross-attention that follows, too
            seen = 1 if mask is None else sequences.real_tokens(mask)[:, -gate.shape[2] :]
            real = torch.ones_like(gate[:, 0]) * seen
            if stack.is_causal and len(stacks) > 1 and batch.get("labels", real[0]).shape == real.shape:
                real = real * (batch["labels"] != -100).to(real.device)
        if HAS_PREFIX.get(attention):
            table = gates.setdefault(f"{stack.role} {kind}", torch.zeros(len(stack.layers), gate.shape[1]))
            table[layer] = (gate.float() * real[:, None]).sum((0, 2)) / real.float().sum()

    with evaluating(model):
        own = ForwardContext(STATE.get(parts[0]), adapter=parts[0].adapter_record.name, observer=note)
        context.run(own, partial(model, **batch))
    return gates
