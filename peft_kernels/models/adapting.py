"""`adapt`: adds methods to a model."""

from typing import Any, TypeVar

import torch
from torch import nn

from peft_kernels.methods import Delta, Method
from peft_kernels.models import hooks
from peft_kernels.models.anatomy import Anatomy
from peft_kernels.models.attention import IMPLEMENTATION
from peft_kernels.models.call_state import PrefixSlot
from peft_kernels.models.configs import switch_attention
from peft_kernels.nn import Adapter, PrefixNetwork

Model = TypeVar("Model", bound=nn.Module)


def _deltas_of(methods: tuple[Method, ...]) -> tuple[Delta, ...]:
    if not methods:
        raise ValueError("adapt needs at least one method, as in adapt(model, MAM())")
    places: dict[tuple[str, str], Delta] = {}
    for method in methods:
        if not isinstance(method, Method):
            hint = f"; call it, as in {method.__name__}()" if isinstance(method, type) else ""
            raise TypeError(f"a method must be a Delta or a preset such as MAM(), not {method!r}{hint}")
        for delta in method.deltas:
            if (delta.insertion, delta.site) in places:
                raise ValueError(f"{places[delta.insertion, delta.site]} and {delta} both want the {delta.site} site")
            places[delta.insertion, delta.site] = delta
    return tuple(places.values())


def _placement(layer: nn.Module) -> dict[str, Any]:
    """New parameters go where the layer's are, in float32 at least, since half precision loses small updates."""
    weight = next(layer.parameters())
    return {"device": weight.device, "dtype": torch.float64 if weight.dtype == torch.float64 else torch.float32}


def _named(name: str, module: nn.Module) -> nn.ModuleDict:
    try:
        return nn.ModuleDict({name: module})
    except KeyError as error:
        raise ValueError(f"name is {name!r}, which cannot name a module: {error.args[0]}") from error


class _Plan:
    """Every new module, made before the model is touched, so that a failure leaves it as it was."""

    def __init__(self, anatomy: Anatomy, deltas: tuple[Delta, ...], name: str) -> None:
        self.anatomy, self.name, self.width = anatomy, name, anatomy.model.config.hidden_size
        self.prefixes = nn.ModuleDict()  # by kind of attention
        self.slots: list[tuple[Any, PrefixSlot]] = []
        self.adapters: list[tuple[nn.Module, Delta, nn.ModuleDict]] = []
        for delta in deltas:
            (self._add_prefixes if delta.form == "prefix" else self._add_adapters)(delta)

    def _add_prefixes(self, delta: Delta) -> None:
        kinds: dict[str, list[nn.Module]] = {}
        for layer, sublayer in self.anatomy.sublayers:
            if sublayer.site == "attention":
                kinds.setdefault(sublayer.kind, []).append(layer.get_submodule(sublayer.path))
        for kind, attentions in kinds.items():
            shapes = [self.anatomy.kv_shape(attention) for attention in attentions]
            network = PrefixNetwork(shapes, delta.rank, self.width, delta.hidden, **_placement(attentions[0]))
            self.prefixes[kind] = _named(self.name, network)
            self.slots += [(a, PrefixSlot(kind, i, delta.composition == "gated")) for i, a in enumerate(attentions)]

    def _add_adapters(self, delta: Delta) -> None:
        for layer, sublayer in self.anatomy.sublayers:
            if sublayer.site == delta.site:
                adapter = Adapter(
                    self.width, delta.rank, scale=delta.scale, activation=delta.activation, dropout=delta.dropout,
                    init=delta.init, **_placement(layer),
                )  # fmt: skip
                host = layer.get_submodule(str(sublayer.join if delta.insertion == "parallel" else sublayer.result))
                self.adapters.append((host, delta, _named(self.name, adapter)))

    def carry_out(self) -> None:
        stack = self.anatomy.stack
        stack.prefixes = self.prefixes.train(stack.training)
        stack.register_forward_pre_hook(hooks.begin_pass, with_kwargs=True)
        for attention, slot in self.slots:
            attention.prefix_slot = slot
        for host, delta, adapters in self.adapters:
            host.adapters = adapters.train(host.training)
            if delta.insertion == "parallel":
                host.register_forward_pre_hook(hooks.add_parallel)
            else:
                host.register_forward_hook(hooks.add_sequential)


def _train_only(head: list[nn.Module], model: nn.Module) -> None:
    model.requires_grad_(False)
    for module in head:
        for parameter in module.parameters(recurse=False):
            if parameter.dtype in (torch.float16, torch.bfloat16):
                parameter.grad, parameter.data = None, parameter.data.float()
            parameter.requires_grad_(True)
        module.register_forward_pre_hook(hooks.cast_input)


def adapt(model: Model, *methods: Method, name: str = "default") -> Model:
    """Add methods to a transformers model, in place and already fused, and return it.

    The base model and an LM head are frozen; the methods and a task head train, in float32 even on a
    half-precision base. The model keeps its class and its `forward`. A call that fails changes nothing.

    Args:
        model: a BERT, RoBERTa or XLM-R model, with any head or none.
        methods: `Delta` values or presets, such as `MAM()`.
        name: appears in the new parameters' names.
    """
    anatomy = Anatomy(model)
    stack: Any = anatomy.stack
    deltas = _deltas_of(methods)
    if not isinstance(name, str):
        raise TypeError(f"name must be a string, not {type(name).__name__}")
    if hasattr(stack, "adaptation"):
        raise ValueError(f"the model already has the adapter {stack.adaptation.name!r}; give all methods in one call")
    plan = _Plan(anatomy, deltas, name)

    switch_attention(model, lambda config: IMPLEMENTATION)
    _train_only(anatomy.task_head(), model)
    plan.carry_out()
    stack.adaptation = hooks.Adaptation(name, deltas)
    return model
