"""`merge`: folding into the base model what can be folded."""

import collections
import warnings
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from peft_kernels.checkpoint import saving
from peft_kernels.methods import BitFit, Delta, Primitive
from peft_kernels.models.adapt import Plan
from peft_kernels.models.adapters import lifecycle
from peft_kernels.models.adapters.registry import Record, containers, served
from peft_kernels.models.layers.linear import weight_of
from peft_kernels.models.patch.state import STATE, locked, records
from peft_kernels.models.spec.model_spec import ModelSpec
from peft_kernels.ops import dora

Model = TypeVar("Model", bound=nn.Module)
Hosts = dict[str, Any]  # by path


def _hosts(model: nn.Module, record: Record, method: Primitive) -> Hosts:
    return {
        path.rpartition(".")[0]: host
        for host, path, named in containers(model)
        if record.name in named and served(named, record.name)[0] == method
    }


class _Merge:
    """Sorts the methods into what is folded and what stays, and changes nothing."""

    def __init__(self, model: Any) -> None:
        self.model, self.name, self.tensors = model, model.adapter_record.name, model.state_dict()
        self.uses = collections.Counter(parameter for _, parameter in model.named_parameters(remove_duplicate=False))
        self.loras: Hosts = {}
        self.biases: Hosts = {}
        self.staying: list[tuple[Primitive, str]] = []  # with the reason
        for method in model.adapter_record.methods:
            hosts = _hosts(model, model.adapter_record, method)
            if isinstance(method, Delta) and method.form == "lora":
                self._sort_lora(method, hosts)
            elif isinstance(method, Delta) and method.form == "prefix":
                self._make_vectors(method)
            elif isinstance(method, BitFit) and all(host.bias is not None for host in hosts.values()):
                self.biases |= hosts
            else:
                absent = isinstance(method, BitFit)
                self.staying.append((method, "the model has no biases" if absent else "it is no change of a weight"))

    def _sort_lora(self, delta: Delta, hosts: Hosts) -> None:
        for path, host in hosts.items():
            if type(host.weight) is not nn.Parameter or host.weight.itemsize < 2 or host.weight.is_meta:
                raise ValueError(
                    f"the weight of {path} is quantised or offloaded, and rounding LoRA into it would lose the update; "
                    "save the adapter, and merge it into the model in full precision"
                )
        reasons = {
            "HyperGrid would gate it": [path for path, host in hosts.items() if hasattr(host, "hypergrid")],
            "the weight is tied to another": [path for path, host in hosts.items() if self.uses[host.weight] > 1],
        }
        for reason, paths in reasons.items():
            if paths:
                rest = replace(delta, site="all", targets=paths, stacks=None, layers=None, attentions=None)
                self.staying.append((rest, f"{reason}, at {paths[0]}"))
        self.loras |= {path: host for path, host in hosts.items() if all(path not in p for p in reasons.values())}

    def _make_vectors(self, delta: Delta) -> None:
        for _, path, named in containers(self.model):
            if self.name in named and served(named, self.name)[0] == delta:
                network: Any = named[self.name]
                self.tensors[f"{path}.{self.name}.embedding"] = network.vectors()
        self.staying.append((replace(delta, hidden=None, tokens=None), "attention reads it; it is now plain vectors"))

    def fold(self) -> list[str]:
        """Returns the keys of the tensors that changed."""

        def add(target: Tensor, change: Tensor) -> None:
            target.copy_(target + change)  # summed in the wider dtype, and rounded once

        for host in self.loras.values():
            update, weight = host.lora[self.name], weight_of(host)
            change = update.scale * (update.up @ update.down)
            if update.magnitude is None:
                add(weight, change)
            else:
                gain = dora.gain(weight, update.down, update.up, update.magnitude, float(update.scale))
                weight.copy_(gain[:, None] * (weight + change))
        for host in self.biases.values():
            add(host.bias, host.bitfit[self.name].bias)
        return [f"{path}.weight" for path in self.loras] + [f"{path}.bias" for path in self.biases]


def merge(model: Model) -> Model:
    """Fold LoRA, DoRA and BitFit into the weights, and a prefix's network into its vectors, in place; return it.

    Where nothing else is left, it is a plain transformers model again. Otherwise a warning names what stays, and why.
    """
    adapted = saving.the_adapted(model, "merge", "merge_and_unload")
    with locked(adapted):
        _merge(adapted)
    return model


def _merge(adapted: Any) -> None:
    if any(hasattr(parameter, "full_tensor") for parameter in adapted.parameters()):
        raise ValueError("the model is sharded; save the adapter, load it onto a whole model, and merge that")
    if len(records(adapted)) > 1:
        raise ValueError(
            "the model has several adapters, and merging one would change them all; remove the others first"
        )
    record, options = adapted.adapter_record, STATE[adapted].options
    trains = {key: parameter.requires_grad for key, parameter in adapted.named_parameters()}
    with torch.no_grad(), torch.autocast(adapted.device.type, enabled=False):
        sorted_out = _Merge(adapted)
        changed = dict.fromkeys((*record.changed, *sorted_out.fold()))
    lifecycle.clear(adapted)
    if not sorted_out.staying:
        spec, adapted.changed_weights = ModelSpec(adapted), tuple(changed)  # a later adapter saves them
        for module in spec.task_head:
            module.to(next(p.dtype for p in spec.stacks[0].module.parameters() if p.is_floating_point()))
        return

    plan = Plan(adapted, [method for method, _ in sorted_out.staying], record.name, blank=True)
    plan.fill(sorted_out.tensors, record.name)
    plan.carry_out(options, changed)
    for key, parameter in adapted.named_parameters():
        parameter.requires_grad_(trains[key])
    saving.attach(adapted)
    reasons = "; ".join(dict.fromkeys(f"{method} ({reason})" for method, reason in sorted_out.staying))
    warnings.warn(f"merge cannot fold, and leaves in the model: {reasons}", stacklevel=3)
