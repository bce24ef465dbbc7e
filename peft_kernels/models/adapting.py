"""Making an adapter's modules, and adding them to a model."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from peft_kernels.methods import Delta, Method, Prompt, primitives
from peft_kernels.models import own_heads, roster, vocabulary
from peft_kernels.models.anatomy import Anatomy
from peft_kernels.models.changes import HELD
from peft_kernels.models.dispatching import is_offloaded
from peft_kernels.models.placing import Addition, Placer, placement
from peft_kernels.models.record import Record, check_name
from peft_kernels.models.trimming import Options
from peft_kernels.models.watching import keys_of_text

_HALVES = (torch.float16, torch.bfloat16)


def _check_apart(additions: list[Addition], paths: dict[nn.Module, str]) -> None:
    taken: dict[tuple[nn.Module, str], Addition] = {}
    for addition in additions:
        method, spots = addition.method, [(addition.host, addition.attribute)]
        if isinstance(method, Delta) and method.form == "prefix":
            spots = [(place.at(place.sublayer.path), "prefix") for place in addition.places]
        elif addition.attribute == "hypergrid":  # a pass has one way to find its gates
            spots = [(next(iter(paths)), "hypergrid")]
        for spot in spots:
            other = taken.setdefault(spot, addition)
            if other is not addition and (spot[1] != "hypergrid" or other.method is not method):
                where = "the FFN's second matrix" if spot[1] == "hypergrid" else paths[spot[0]] or "the model's input"
                raise ValueError(f"{other.method} and {method} both want {where}")


def _train_only(head: list[nn.Module], model: nn.Module) -> None:
    model.requires_grad_(False)
    for module in head:
        for parameter in module.parameters(recurse=False):
            if parameter.dtype in _HALVES:
                parameter.grad, parameter.data = None, parameter.data.float()
            parameter.requires_grad_(parameter.is_floating_point())
    vocabulary.train_rows(model)


def _train_backbone(model: Any) -> None:
    """What the model itself keeps frozen, such as a table of sines, stays so, unless all of it is frozen."""
    if not any(parameter.requires_grad for parameter in model.parameters()):
        model.requires_grad_(True)
    if any(parameter.dtype in _HALVES for parameter in model.parameters()):
        nn.Module.float(model)


class Plan:
    """Every new module is made before the model is touched, so that a failure leaves it as it was.

    With `blank`, the modules have shapes and no values until `fill`.
    """

    def __init__(self, model: nn.Module, methods: Iterable[Method], name: str, blank: bool = False) -> None:
        self.anatomy, self.name, self.methods = Anatomy(model), name, primitives(methods)
        if not self.methods:
            raise ValueError("adapt needs at least one method, as in adapt(model, MAM())")
        check_name(name)
        prefixes = [method for method in self.methods if isinstance(method, Delta) and method.form == "prefix"]
        prompted = self.anatomy.stacks[0].is_causal and any(isinstance(method, Prompt) for method in self.methods)
        if prompted and any(delta.composition != "gated" for delta in prefixes):
            raise ValueError("in a decoder a prompt shares the keys' softmax as a prefix, so no prefix can be ungated")
        if any(map(is_offloaded, self.anatomy.task_head())):
            raise ValueError(
                "the task head is offloaded, so it can neither train nor load; give it a device in device_map"
            )
        placer = Placer(self.anatomy, blank)
        self.paths = placer.paths
        self.additions = [addition for method in self.methods for addition in placer.additions(method)]
        _check_apart(self.additions, self.paths)
        for delta in () if blank else prefixes:
            if delta.tokens is not None:
                self._start_from_text(delta, keys_of_text(self.anatomy, delta.tokens, delta.rank))

    def _start_from_text(self, delta: Delta, found: dict[nn.Module, Any]) -> None:
        for addition in (addition for addition in self.additions if addition.method is delta):
            attentions = [place.at(place.sublayer.path) for place in addition.places]
            if any(attention not in found for attention in attentions):
                raise ValueError("a text gives cross-attention no keys without an encoder; use attentions='self'")
            addition.module.start_from([found[attention] for attention in attentions])

    def key(self, addition: Addition, tensor: str, name: str | None = None) -> str:
        """Of one of its tensors in the model's state dict, under this adapter's name or another."""
        return ".".join(filter(None, (self.paths[addition.host], addition.attribute, name or self.name, tensor)))

    def shapes(self, name: str) -> dict[str, torch.Size]:
        return {self.key(a, own, name): t.shape for a in self.additions for own, t in a.module.state_dict().items()}

    def fill(self, tensors: Mapping[str, Tensor], name: str) -> None:
        for addition in self.additions:
            near = addition.places[0].layer if addition.places else addition.host
            module = addition.module.to_empty(device=placement(near)["device"])
            module.load_state_dict({own: tensors[self.key(addition, own, name)] for own in module.state_dict()})

    def record(self, changed: Iterable[str] = ()) -> Record:
        """Raises unless the model has room for it."""
        model = self.anatomy.model
        frozen = tuple(key for key, parameter in model.named_parameters() if not parameter.requires_grad)
        before = vars(model).get("adapter_record")
        attention, frozen = (before.attention, before.frozen) if before else (model.config._attn_implementation, frozen)
        changed = tuple(dict.fromkeys((*getattr(model, "changed_weights", ()), *changed)))
        record = Record(self.name, self.methods, attention, frozen, tuple(self.additions), changed)
        roster.check_room(model, record)
        return record

    def carry_out(self, options: Options, changed: Iterable[str] = ()) -> None:
        model, record = self.anatomy.model, self.record(changed)
        if not roster.records(model):
            own_heads.remember_base(self.anatomy)
            _train_backbone(model) if record.trains_backbone else _train_only(self.anatomy.task_head(), model)
        roster.add(model, record, options)
        if record.trains_backbone and model.config.dtype in _HALVES:
            model.config.dtype = torch.float32
        if getattr(model, "is_quantized", False):  # or the Trainer takes it for a model with nothing to train
            HELD.change(model, _hf_peft_config_loaded=True)
