"""What `adapt` adds to one stack. Every new module is made first, so that a failure leaves the model as it was."""

import inspect
import operator
from typing import Any

import torch
from torch import nn

from peft_kernels.methods import Delta, HyperGrid
from peft_kernels.models import hooks, linears
from peft_kernels.models.anatomy import Anatomy, FoundStack, find_module
from peft_kernels.models.call_state import PrefixSlot
from peft_kernels.models.families import SubLayer
from peft_kernels.models.gating import GateSlot
from peft_kernels.nn import Adapter, HyperGate, PrefixNetwork


def _placement(layer: nn.Module) -> dict[str, Any]:
    """New parameters go where the layer's are, in float32 at least, since half precision loses small updates."""
    weight = next(layer.parameters())
    return {"device": weight.device, "dtype": torch.float64 if weight.dtype == torch.float64 else torch.float32}


def _move_dropouts(layer: nn.Module, sublayers: list[SubLayer]) -> None:
    """A dropout that the layer applies to h moves into the hook on h, so that adapters come after it."""
    found = [(s, operator.attrgetter(s.dropout)(layer)) for s in sublayers if s.dropout is not None]
    for sublayer, dropout in found:
        owner, _, name = str(sublayer.dropout).rpartition(".")
        is_module = isinstance(dropout, nn.Module)
        setattr(layer.get_submodule(owner), name, nn.Identity() if is_module else 0.0)
        moved = dropout if is_module else nn.Dropout(dropout).train(layer.training)
        layer.get_submodule(sublayer.result_path).result_dropout = moved


class Plan:
    def __init__(
        self, anatomy: Anatomy, stack: FoundStack, deltas: tuple[Delta, ...], grid: HyperGrid | None, name: str
    ) -> None:
        self.anatomy, self.stack, self.name, self.width = anatomy, stack, name, anatomy.model.config.hidden_size
        parameters = tuple(inspect.signature(stack.module.forward).parameters)
        attention = f"{stack.entry.layers}.0.{stack.sublayers[0][1].path}"
        self.adaptation = hooks.Adaptation(
            name, deltas, grid, parameters, attention, stack.is_causal, stack.entry.masked
        )
        self.prefixes = nn.ModuleDict()  # by kind of attention
        self.attributes: list[tuple[nn.Module, str, Any]] = []  # to set
        self.adapted_layers: set[nn.Module] = set()
        self.framed_layers: set[nn.Module] = set()  # with a part that needs what its own call does not bring
        for delta in deltas:
            (self._add_prefixes if delta.form == "prefix" else self._add_adapters)(delta)
        if grid is not None:
            self._add_gates(grid)

    def _named(self, module: nn.Module) -> nn.ModuleDict:
        try:
            return nn.ModuleDict({self.name: module}).train(self.stack.module.training)
        except KeyError as error:
            raise ValueError(f"name is {self.name!r}, which cannot name a module: {error.args[0]}") from error

    def _add_prefixes(self, delta: Delta) -> None:
        for kind in ("self", "cross"):
            if attentions := [attention for attention, _ in self.stack.modules(kind)]:
                shapes = [self.anatomy.kv_shape(attention) for attention in attentions]
                network = PrefixNetwork(shapes, delta.rank, self.width, delta.hidden, **_placement(attentions[0]))
                self.prefixes[kind] = self._named(network)
                gated = delta.composition == "gated"
                self.attributes += [(a, "prefix_slot", PrefixSlot(kind, i, gated)) for i, a in enumerate(attentions)]
        self.framed_layers |= {layer for layer, sublayer in self.stack.sublayers if not sublayer.keywords}

    def _add_adapters(self, delta: Delta) -> None:
        for layer, sublayer in self.stack.sublayers:
            if sublayer.site == delta.site:
                adapter = Adapter(
                    self.width, delta.rank, scale=delta.scale, activation=delta.activation, dropout=delta.dropout,
                    init=delta.init, **_placement(layer),
                )  # fmt: skip
                host = layer.get_submodule(sublayer.host_path(delta.insertion))
                self.attributes.append((host, delta.insertion, self._named(adapter)))
                self.adapted_layers.add(layer)
                if delta.insertion == "parallel" and not sublayer.path:
                    self.framed_layers.add(layer)

    def _add_gates(self, grid: HyperGrid) -> None:
        if getattr(self.anatomy.model.config, "chunk_size_feed_forward", 0):
            raise ValueError("chunk_size_feed_forward is set, and a chunk does not hold its first token; set it to 0")
        if grid.tasks is None and self.stack is self.anatomy.stacks[0] and self.stack.is_causal:
            raise ValueError(
                "the first position of a decoder-only model sees one token, often the same for every task; "
                "use HyperGrid(tasks=N), and pass task_ids to forward and generate"
            )
        for index, (layer, sublayer) in enumerate((layer, s) for layer, s in self.stack.sublayers if s.kind == "ffn"):
            linear = layer.get_submodule(str(sublayer.output))
            linears.check_plain(linear, str(sublayer.output), grid)
            width, inner = linears.weight_of(linear).shape
            network = HyperGate(
                width, inner, grid.variant, grid.rows, grid.cols, tasks=grid.tasks, literal=grid.literal,
                **_placement(layer),
            )  # fmt: skip
            inputs = tuple(path for path in sublayer.inputs if find_module(layer, path) is not None)
            slot = GateSlot(index, inputs, str(sublayer.activation))
            self.attributes += [(linear, "hypergrid", self._named(network)), (linear, "gate_slot", slot)]
            self.framed_layers.add(layer)

    def _hook_layer(self, layer: Any, sublayers: list[SubLayer]) -> None:
        if layer in self.adapted_layers:
            _move_dropouts(layer, sublayers)
        if layer in self.framed_layers:
            layer.opens_frame = True
            layer.register_forward_pre_hook(hooks.enter_layer, with_kwargs=True)
            layer.register_forward_hook(hooks.leave_layer, always_call=True)
        for sublayer in sublayers:
            result = layer.get_submodule(sublayer.result_path)
            if any(hasattr(result, name) for name in ("parallel", "sequential", "result_dropout")):
                result.register_forward_hook(hooks.change_result, with_kwargs=True, prepend=True)
            if sublayer.join is not None and hasattr(join := layer.get_submodule(sublayer.join), "parallel"):
                join.register_forward_pre_hook(hooks.add_to_residual)
            if sublayer.kind == "ffn" and layer in self.framed_layers:
                first = next(filter(None, (find_module(layer, path) for path in sublayer.inputs)))
                first.register_forward_pre_hook(hooks.note_input)

    def carry_out(self) -> None:
        stack: Any = self.stack.module
        stack.adaptation, stack.prefixes = self.adaptation, self.prefixes.train(stack.training)
        stack.register_forward_pre_hook(hooks.begin_pass, with_kwargs=True)
        if self.adaptation.grid is not None and self.adaptation.causal:
            stack.register_forward_hook(hooks.end_pass, with_kwargs=True)
        for module, name, value in self.attributes:
            setattr(module, name, value)
            if name == "hypergrid":
                linears.take_over(module)
        for layer, sublayers in self.stack.layers.items():
            self._hook_layer(layer, sublayers)
