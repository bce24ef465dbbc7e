"""`merge`: folding into the base model what can be folded."""

import collections
import warnings
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from peft_kernels.checkpoint import saving
from peft_kernels.methods import BitFit, Delta, Primitive
from peft_kernels.models import adapting, linears, roster
from peft_kernels.models.anatomy import Anatomy
from peft_kernels.models.record import Named

Model = TypeVar("Model", bound=nn.Module)
Hosts = dict[str, Any]  # by path


def _hosts(model: nn.Module, method: Primitive) -> Hosts:
    def holds(host: nn.Module) -> bool:
        return any(isinstance(child, Named) and method in child._methods.values() for child in host.children())

    return {path: host for path, host in model.named_modules() if holds(host)}


class _Merge:
    """Sorts the methods into what is folded and what stays, and changes nothing."""

    def __init__(self, model: Any) -> None:
        self.name, self.tensors = model.adapter_record.name, model.state_dict()
        self.uses = collections.Counter(parameter for _, parameter in model.named_parameters(remove_duplicate=False))
        self.loras: Hosts = {}
        self.biases: Hosts = {}
        self.staying: list[tuple[Primitive, str]] = []  # with the reason
        for method in model.adapter_record.methods:
            hosts = _hosts(model, method)
            if isinstance(method, Delta) and method.form == "lora":
                self._sort_lora(method, hosts)
            elif isinstance(method, Delta) and method.form == "prefix":
                self._make_vectors(method, hosts)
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
        obstacles = {
            "HyperGrid would gate it": [path for path, host in hosts.items() if hasattr(host, "hypergrid")],
            "the weight is tied to another": [path for path, host in hosts.items() if self.uses[host.weight] > 1],
        }
        for reason, paths in obstacles.items():
            if paths:
                rest = replace(delta, site="all", targets=paths, stacks=None, layers=None, attentions=None)
                self.staying.append((rest, f"{reason}, at {paths[0]}"))
        self.loras |= {path: host for path, host in hosts.items() if all(path not in p for p in obstacles.values())}

    def _make_vectors(self, delta: Delta, hosts: Hosts) -> None:
        for path, stack in hosts.items():
            for attribute, named in stack.named_children():
                if isinstance(named, Named) and delta in named._methods.values():
                    network: Any = named[self.name]
                    self.tensors[f"{path}.{attribute}.{self.name}.embedding".lstrip(".")] = network.vectors()
        self.staying.append((replace(delta, hidden=None, tokens=None), "attention reads it; it is now plain vectors"))

    def fold(self) -> list[str]:
        """Returns the keys of the tensors that changed."""

        def add(target: Tensor, change: Tensor) -> None:
            target.copy_(target + change)  # summed in the wider dtype, and rounded once

        for host in self.loras.values():
            update = host.lora[self.name]
            add(linears.weight_of(host), update.scale * (update.up @ update.down))
        for host in self.biases.values():
            add(host.bias, host.bitfit[self.name].bias)
        return [f"{path}.weight" for path in self.loras] + [f"{path}.bias" for path in self.biases]


def merge(model: Model) -> Model:
    """Fold LoRA and BitFit into the weights, and a prefix's network into its vectors, in place; return the model.

    Where nothing else is left, it is a plain transformers model again. Otherwise a warning names what stays, and why.
    """
    adapted = saving.the_adapted(model, "merge", "merge_and_unload")
    if any(hasattr(parameter, "full_tensor") for parameter in adapted.parameters()):
        raise ValueError("the model is sharded; save the adapter, load it onto a whole model, and merge that")
    if len(roster.records(adapted)) > 1:
        raise ValueError(
            "the model has several adapters, and merging one would change them all; remove the others first"
        )
    record, options = adapted.adapter_record, adapted.trimming.options
    trains = {key: parameter.requires_grad for key, parameter in adapted.named_parameters()}
    with torch.no_grad(), torch.autocast(adapted.device.type, enabled=False):
        sorted_out = _Merge(adapted)
        changed = dict.fromkeys((*record.changed, *sorted_out.fold()))
    roster.clear(adapted)
    if not sorted_out.staying:
        anatomy, adapted.changed_weights = Anatomy(adapted), tuple(changed)  # a later adapter saves them
        for module in anatomy.task_head():
            module.to(next(p.dtype for p in anatomy.stacks[0].module.parameters() if p.is_floating_point()))
        return model

    plan = adapting.Plan(adapted, [method for method, _ in sorted_out.staying], record.name, blank=True)
    plan.fill(sorted_out.tensors, record.name)
    plan.carry_out(options, changed)
    for key, parameter in adapted.named_parameters():
        parameter.requires_grad_(trains[key])
    saving.attach(adapted)
    reasons = "; ".join(dict.fromkeys(f"{method} ({reason})" for method, reason in sorted_out.staying))
    warnings.warn(f"merge cannot fold, and leaves in the model: {reasons}", stacklevel=2)
    return model
