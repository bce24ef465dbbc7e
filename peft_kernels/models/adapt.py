"""Adding an adapter. Every new module is made before the model is touched, so a failure leaves it as it was."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from peft_kernels.methods import Method, primitives
from peft_kernels.models.adapters import lifecycle, task_heads
from peft_kernels.models.adapters.registry import Record, base_parameters, check_name
from peft_kernels.models.domain import vocabulary
from peft_kernels.models.patch import dispatch, hf_compat, patch_set
from peft_kernels.models.patch.state import STATE, ModelState, Options, records
from peft_kernels.models.spec.model_spec import ModelSpec
from peft_kernels.models.tuners import tuner_of
from peft_kernels.models.tuners.base import Addition, placement

_HALVES = (torch.float16, torch.bfloat16)


def _train_only(head: list[nn.Module], model: PreTrainedModel) -> None:
    model.requires_grad_(False)
    for parameter in (parameter for module in head for parameter in module.parameters(recurse=False)):
        if parameter.dtype in _HALVES:
            parameter.grad, parameter.data = None, parameter.data.float()
        parameter.requires_grad_(parameter.is_floating_point())
    vocabulary.train_rows(model)


def _train_backbone(model: PreTrainedModel) -> None:
    """What the model itself keeps frozen, such as a table of sines, stays so, unless all of it is frozen."""
    if not any(parameter.requires_grad for parameter in model.parameters()):
        model.requires_grad_(True)
    if any(parameter.dtype in _HALVES for parameter in model.parameters()):
        nn.Module.float(model)


class Plan:
    """With `blank`, the modules have shapes and no values until `fill`."""

    def __init__(
        self, model: PreTrainedModel, methods: Iterable[Method], name: str, blank: bool = False,
        spec: ModelSpec | None = None,
    ) -> None:  # fmt: skip
        self.spec, self.name, self.methods = spec or ModelSpec.for_adapting(model), name, primitives(methods)
        if not self.methods:
            raise ValueError("adapt needs at least one method, as in adapt(model, MAM())")
        check_name(name)
        if any(map(dispatch.is_offloaded, self.spec.task_head)):
            raise ValueError(
                "the task head is offloaded, so it can neither train nor load; give it a device in device_map"
            )
        self.additions: dict[tuple[str, str], Addition] = {}  # by the host's path and the attribute
        for index, method in enumerate(self.methods):
            tuner, made = tuner_of(method), []
            tuner.check(self.spec, method, self.methods[:index] + self.methods[index + 1 :])
            for site in tuner.sites(self.spec, method):
                module = site.make(**placement(site.near) | ({"device": "meta"} if blank else {}))
                made.append(addition := Addition(site, module, method))
                path = self.spec.paths[site.host]
                if (other := self.additions.setdefault((path, site.attribute), addition)) is not addition:
                    raise ValueError(f"{other.method} and {method} both want {path or 'the input'}")
            if not blank:
                tuner.start(self.spec, method, made)

    def key(self, addition: Addition, tensor: str, name: str | None = None) -> str:
        """Of one of its tensors in the model's state dict, under this adapter's name or another."""
        site = addition.site
        return ".".join(filter(None, (self.spec.paths[site.host], site.attribute, name or self.name, tensor)))

    def shapes(self, name: str) -> dict[str, torch.Size]:
        tensors = ((added, key, t) for added in self.additions.values() for key, t in added.module.state_dict().items())
        return {self.key(added, key, name): tensor.shape for added, key, tensor in tensors}

    def fill(self, tensors: Mapping[str, Tensor], name: str) -> None:
        for addition in self.additions.values():
            module = addition.module.to_empty(device=placement(addition.site.near)["device"])
            module.load_state_dict({own: tensors[self.key(addition, own, name)] for own in module.state_dict()})

    def record(self, changed: Iterable[str] = ()) -> Record:
        """Raises unless the model has room for it."""
        model = self.spec.model
        sites = {key: (a.method, tuple(place.position for place in a.site.places)) for key, a in self.additions.items()}
        unordered = self.spec.unordered
        in_rows = all(getattr(stack.entry, "keeps_tokens", True) for stack in self.spec.stacks)
        rowless = [added.method for added in self.additions.values() if added.site.host in unordered or not in_rows]
        unmixable = next((own for own in self.methods if own in rowless or not tuner_of(own).mixes(own)), None)
        changed = tuple(dict.fromkeys((*getattr(model, "changed_weights", ()), *changed)))
        lifecycle.check_room(model, record := Record(self.name, self.methods, sites, unmixable, changed))
        return record

    def carry_out(self, options: Options, changed: Iterable[str] = ()) -> None:
        model, record = self.spec.model, self.record(changed)
        STATE[model] = state = STATE.get(model) or ModelState()
        if not records(model):
            state.registry.frozen = {key for key, p in base_parameters(model).items() if not p.requires_grad}
            task_heads.remember_base(self.spec)
            _train_backbone(model) if record.trains_backbone else _train_only(self.spec.task_head, model)
        state.options, state.family = options, self.spec.family
        lifecycle.add(model, record, {key: (a.site.host, a.module) for key, a in self.additions.items()})
        if record.trains_backbone and model.config.dtype in _HALVES:
            model.config.dtype = torch.float32
        if getattr(model, "is_quantized", False):
            patch_set.set_lasting(model, **{hf_compat.HAS_ADAPTER: True})
