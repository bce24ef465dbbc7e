"""Putting the hooks that run the methods on one stack and its layers."""

import inspect
import operator
from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from peft_kernels.methods import Delta, HyperGrid, Prompt
from peft_kernels.models import flattening, hooks, linears, prompting, siblings
from peft_kernels.models.anatomy import Anatomy, FoundStack, find_module
from peft_kernels.models.call_state import PrefixSlot
from peft_kernels.models.changes import ADAPTED
from peft_kernels.models.families import SubLayer
from peft_kernels.models.gating import GateSlot
from peft_kernels.models.placing import Addition
from peft_kernels.models.record import BASE
from peft_kernels.models.stand_in import ORIGINALS


def _parameters(module: nn.Module) -> tuple[str, ...]:
    return tuple(inspect.signature(module.forward).parameters)


def _before(module: nn.Module, hook: Any, **options: bool) -> None:
    ADAPTED.change(module, module.register_forward_pre_hook(hook, **options))


def _after(module: nn.Module, hook: Any, **options: bool) -> None:
    ADAPTED.change(module, module.register_forward_hook(hook, **options))


def _move_dropouts(layer: nn.Module, sublayers: list[SubLayer]) -> None:
    """A dropout that the layer applies to h moves into the hook on h, so that adapters come after it."""
    found = [(s, operator.attrgetter(s.dropout)(layer)) for s in sublayers if s.dropout is not None]
    for sublayer, dropout in found:
        owner, _, name = str(sublayer.dropout).rpartition(".")
        is_module = isinstance(dropout, nn.Module)
        ADAPTED.change(layer.get_submodule(owner), **{name: nn.Identity().train(layer.training) if is_module else 0.0})
        moved = dropout if is_module else nn.Dropout(dropout).train(layer.training)
        ADAPTED.change(layer.get_submodule(sublayer.result_path), result_dropout=moved)


def _wire_sublayer(layer: nn.Module, sublayer: SubLayer, methods: list[Any]) -> bool:
    """Returns whether a part of it needs the frame, for what its own call does not bring."""
    parent, result = layer.get_submodule(sublayer.path), layer.get_submodule(sublayer.result_path)
    if sum(hasattr(getattr(parent, name, None), "lora") for name in sublayer.shared) > 1:
        ADAPTED.change(parent, *siblings.share_input(parent, sublayer.shared))
    if any(hasattr(result, name) for name in ("parallel", "sequential", "result_dropout")):
        _after(result, hooks.change_result, with_kwargs=True, prepend=True)
    if sublayer.join is not None and hasattr(join := layer.get_submodule(sublayer.join), "parallel"):
        _before(join, hooks.add_to_residual)

    inputs = [module for path in sublayer.inputs if (module := find_module(layer, path)) is not None]
    if normed := any(isinstance(method, Delta) and method.after_norm for method in methods):
        ADAPTED.change(result, norm_path=sublayer.norm)
        entrance = inputs[0] if sublayer.kind == "ffn" else parent
        _before(
            layer.get_submodule(str(sublayer.norm)) if sublayer.pre_norm else entrance,
            hooks.note_residual,
            with_kwargs=True,
        )
    gated = any(isinstance(method, HyperGrid) for method in methods)
    if reads_input := gated or (not sublayer.path and hasattr(result, "parallel")):
        _before(inputs[0], hooks.note_input)
    return normed or reads_input or not sublayer.keywords


def _wire_layer(
    layer: nn.Module, sublayers: list[SubLayer], own: list[tuple[Addition, SubLayer]], several: bool
) -> None:
    """With `several` adapters, every part needs the frame, to know the pass's choice."""
    if any(addition.attribute in ("parallel", "sequential") for addition, _ in own):
        _move_dropouts(layer, sublayers)
    framed = [_wire_sublayer(layer, s, [addition.method for addition, at in own if at is s]) for s in sublayers]
    if several or any(framed):
        hooks.open_frame(layer)


def _wire_prompt(anatomy: Anatomy, stack: FoundStack, host: nn.Module) -> None:
    if anatomy.embedder(stack) is None:
        _before(host, prompting.append_to_states)
        _after(stack.module, prompting.drop_appended)
        return
    ADAPTED.change(host, forward_parameters=_parameters(host))
    _before(host, prompting.run_prompt_first if stack.is_causal else prompting.insert_prompt, with_kwargs=True)
    if stack.is_causal:
        for index, (attention, _) in enumerate(stack.modules("self")):
            ADAPTED.change(attention, prefix_slot=PrefixSlot("self", index, gated=True))
    else:
        for module in {host, stack.module}:  # a pooler lies between the two
            _after(module, prompting.drop_inserted, with_kwargs=True)


def wire(
    anatomy: Anatomy, stack: FoundStack, running: Mapping[str, Sequence[Addition]], obstacles: dict[str, str | None]
) -> None:
    """The additions, by their adapter's name, are on their hosts already."""
    additions = [addition for some in running.values() for addition in some]
    named = [
        (name, a)
        for name, some in running.items()
        for a in some
        if a.places and a.places[0].stack.module is stack.module
    ]
    own = [addition for _, addition in named]
    prompt = next((a for a in additions if isinstance(a.method, Prompt) and stack is anatomy.stacks[0]), None)
    if prompt is not None:
        _wire_prompt(anatomy, stack, prompt.host)
    networks = [(name, a) for name, a in named if isinstance(a.method, Delta) and a.method.form == "prefix"]
    for _, addition in sorted(
        networks, key=lambda network: obstacles[network[0]] is not None
    ):  # the active one decides
        gated = isinstance(addition.method, Delta) and addition.method.composition == "gated"
        for place in addition.places:
            slot = PrefixSlot(place.sublayer.kind, place.position, gated)
            ADAPTED.change(place.at(place.sublayer.path), prefix_slot=slot)
    gates = [addition for addition in own if addition.attribute == "hypergrid"]
    for index, (host, *_, [place]) in enumerate(gates):
        ADAPTED.change(host, gate_slot=GateSlot(index, tuple(place.inputs), str(place.sublayer.activation)))
    original = anatomy.model.adapter_record.attention
    original = ORIGINALS.get(original, original)
    for attention, sublayer in stack.modules("self", "cross"):
        ADAPTED.change(attention, ignores_softcap=original == "sdpa", crosses=sublayer.kind == "cross")

    inserted = prompt is not None and not stack.is_causal and anatomy.embedder(stack) is not None
    adaptation = hooks.Adaptation(
        obstacles=obstacles,
        layers=stack.entry.layers,
        networks=tuple(
            (name, a.attribute, a.places[0].sublayer.kind, tuple(p.position for p in a.places)) for name, a in networks
        ),
        grid=next((a.method for a in additions if isinstance(a.method, HyperGrid)), None),
        gated=bool(gates),
        needs_attention=any(
            hasattr(attention, "prefix_slot") or hasattr(attention, "head_adapter")
            for attention, _ in stack.modules("self", "cross")
        ),
        inserted=prompt.module.embedding.shape[0] if prompt is not None and inserted else 0,
        parameters=_parameters(stack.module),
        attention=f"{stack.entry.layers}.0.{stack.sublayers[0][1].path}",
        causal=stack.is_causal,
        masked=stack.entry.masked,
        varlen=original not in flattening.TAKE_A_MASK,
    )
    ADAPTED.change(stack.module, adaptation=adaptation)
    _before(stack.module, hooks.begin_pass, with_kwargs=True)
    if gates and stack.is_causal:
        _after(stack.module, hooks.end_pass, with_kwargs=True)
    by_layer: dict[nn.Module, list[tuple[Addition, SubLayer]]] = {}
    for addition, place in ((a, p) for a in own for p in a.places):
        by_layer.setdefault(place.layer, []).append((addition, place.sublayer))
    for layer, sublayers in stack.layers.items():
        _wire_layer(layer, sublayers, by_layer.get(layer, []), len(set(obstacles) - {BASE}) > 1)


def wire_matrices(additions: Sequence[Addition]) -> None:
    for host in {a.host: None for a in additions if a.attribute in ("lora", "bitfit", "hypergrid")}:
        linears.take_over(host)
