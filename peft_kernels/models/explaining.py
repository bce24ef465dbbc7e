"""`explain`: what runs where in an adapted or a fused model."""

from dataclasses import dataclass
from typing import Any

from torch import nn

from peft_kernels.backends import trust
from peft_kernels.models import layer_reports
from peft_kernels.models.anatomy import Anatomy, find_stacks
from peft_kernels.models.fusing import check_module
from peft_kernels.models.layer_reports import Layer
from peft_kernels.models.record import Named, adapted_models
from peft_kernels.nn import PrefixNetwork


@dataclass(frozen=True, repr=False)
class Explanation:
    """Print it, or read its fields."""

    model: str
    name: str | None  # of the active adapters; None where there is none
    layers: tuple[Layer, ...]
    total: int  # parameters, as are the rest
    trainable: int
    head: int
    adapter: int  # our prefixes count as their vectors, without the network that makes them
    base: int
    last_call: tuple[str, ...] = ()  # what was packed and how the loss was made, or why not

    def __repr__(self) -> str:
        if not self.layers:
            return f"{self.model} is not adapted or fused: {self.total:,} parameters, {self.trainable:,} trainable"
        rows = [("layer", "method", "backend")]
        rows += [(r.path, r.method, r.backend + (f": {r.reason}" if r.reason else "")) for r in self.layers]
        path, method = (max(len(row[i]) for row in rows) for i in range(2))
        return "\n".join(
            [
                self.model + ("" if self.name is None else f", adapter {self.name!r}"),
                *(f"  {row[0]:<{path}}  {row[1]:<{method}}  {row[2]}" for row in rows),
                f"parameters: {self.total:,}, of which {self.trainable:,} train",
                f"  adapter: {self.adapter:,} ({self.adapter / max(self.base, 1):.2%} of the base)",
                f"  task head: {self.head:,}",
                *(("last call:", *(f"  {line}" for line in self.last_call)) if self.last_call else ()),
                *trust.faults(),
            ]
        )


def _count(module: nn.Module, recurse: bool = True) -> int:
    return sum(parameter.numel() for parameter in module.parameters(recurse))


def _peft_counts(model: nn.Module) -> tuple[int, int]:
    """Of the adapters, and of the modules that are trained beside them."""
    adapter = sum(_count(module) for path, module in model.named_modules() if path.split(".")[-1] == "prompt_encoder")
    for layer in layer_reports.tuner_layers(model):
        own = (getattr(layer, name, None) for name in layer.adapter_layer_names)
        adapter += sum(_count(module) for module in own if isinstance(module, nn.Module))
    return adapter, sum(p.numel() for path, p in model.named_parameters() if "modules_to_save" in path.split("."))


def _last_call(model: Any) -> tuple[str, ...]:
    obstacle = model.trimming.obstacle
    unseen = (
        "none was seen; a compiled call, or one around the model's own forward, keeps its padding"
        if obstacle is None
        else f"nothing is packed, since {obstacle}"
    )
    return model.last_call or (unseen,)


def explain(model: nn.Module) -> Explanation:
    """Each layer's method, the backend that a call made now would take and why, and parameter counts."""
    check_module(model)
    paths = {module: path for path, module in model.named_modules()}
    stacks = find_stacks(model)
    layers = layer_reports.of_fusing(model, stacks, paths)
    names = layer_reports.active_names(model)
    adapter, head = _peft_counts(model)
    base = _count(model) - adapter - head
    for anatomy in map(Anatomy, adapted_models(model)):
        layers += layer_reports.of_adapting(anatomy, paths)
        names.append(anatomy.model.adapter_record.name)
        added = [m for named in anatomy.model.modules() if isinstance(named, Named) for m in named.values()]
        own_head = sum(_count(module, recurse=False) for module in anatomy.task_head())
        own = [named[names[-1]] for named in anatomy.model.modules() if names[-1] in vars(named).get("_methods", ())]
        adapter += sum(m.length * m.features if isinstance(m, PrefixNetwork) else _count(m) for m in own)
        head, base = head + own_head, base - own_head - sum(map(_count, added))
    return Explanation(
        model=type(model).__name__,
        name=", ".join(names) or None,
        layers=tuple(layers),
        total=_count(model),
        trainable=sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad),
        head=head,
        adapter=adapter,
        base=base,
        last_call=tuple(line for module in paths if "trimming" in vars(module) for line in _last_call(module)),
    )
