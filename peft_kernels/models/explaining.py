"""`explain`: what runs where in an adapted model."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import nn

from peft_kernels.backends import choice
from peft_kernels.methods import Delta
from peft_kernels.models.attention import IMPLEMENTATION
from peft_kernels.models.families import Anatomy
from peft_kernels.nn import Adapter, PrefixNetwork
from peft_kernels.ops.arguments import autocast_dtype
from peft_kernels.ops.low_rank.api import kernel_limit as rank_limit
from peft_kernels.ops.prefix_attention.api import kernel_limit as head_size_limit


@dataclass(frozen=True)
class Layer:
    path: str
    method: str
    backend: str  # "none" where the backend that is requested would raise
    reason: str | None  # why no kernel runs


@dataclass(frozen=True, repr=False)
class Explanation:
    """Print it, or read its fields."""

    model: str
    name: str | None  # None where the model is not adapted
    layers: tuple[Layer, ...]
    total: int  # parameters, as are the rest
    trainable: int
    head: int
    adapter: int  # a prefix counts as its vectors, without the network that makes them
    base: int

    def __repr__(self) -> str:
        if self.name is None:
            return f"{self.model} is not adapted: {self.total:,} parameters, {self.trainable:,} trainable"
        rows = [("layer", "method", "backend")]
        rows += [(r.path, r.method, r.backend + (f": {r.reason}" if r.reason else "")) for r in self.layers]
        path, method = (max(len(row[i]) for row in rows) for i in range(2))
        return "\n".join(
            [
                f"{self.model}, adapter {self.name!r}",
                *(f"  {row[0]:<{path}}  {row[1]:<{method}}  {row[2]}" for row in rows),
                f"parameters: {self.total:,}, of which {self.trainable:,} train",
                f"  adapter, with prefixes as vectors: {self.adapter:,} ({self.adapter / self.base:.2%} of the base)",
                f"  task head: {self.head:,}",
            ]
        )


def _backend(layer: nn.Module, limit: str | None) -> tuple[str, str | None]:
    weight = next(p for p in layer.parameters() if p.is_floating_point())
    dtype = autocast_dtype(weight.device) if weight.dtype in choice.KERNEL_DTYPES else None
    try:
        chosen = choice.choose(choice.requested_backend(), weight.device, dtype or weight.dtype, limit)
    except choice.BackendError as error:
        return "none", str(error)
    return chosen.backend, chosen.reason or ("asked for by name" if chosen.backend == "reference" else None)


def _layers(anatomy: Anatomy, deltas: tuple[Delta, ...]) -> Iterator[Layer]:
    paths = {module: path for path, module in anatomy.model.named_modules()}
    prefix = next((str(delta) for delta in deltas if delta.form == "prefix"), "attention")
    for layer, sublayer in anatomy.sublayers():
        if sublayer.attention is not None:
            attention: Any = layer.get_submodule(sublayer.attention)
            implementation = attention.config._attn_implementation
            if implementation == IMPLEMENTATION:
                yield Layer(paths[attention], prefix, *_backend(layer, head_size_limit(anatomy.kv_shape(attention)[1])))
            else:
                yield Layer(paths[attention], prefix, "none", f"the attention implementation is {implementation!r}")
        for delta in deltas:
            if delta.site == sublayer.site:
                path = paths[layer.get_submodule(sublayer.join)]
                yield Layer(
                    path, str(delta), *_backend(layer, rank_limit(delta.rank, anatomy.model.config.hidden_size))
                )


def _count(module: nn.Module, recurse: bool = True) -> int:
    return sum(parameter.numel() for parameter in module.parameters(recurse))


def explain(model: nn.Module) -> Explanation:
    """Each layer's method, the backend that a call made now would take and why, and parameter counts."""
    anatomy = Anatomy(model)
    adaptation = getattr(anatomy.stack, "adaptation", None)
    added = [module for module in anatomy.stack.modules() if isinstance(module, (Adapter, PrefixNetwork))]
    head = sum(_count(module, recurse=False) for module in anatomy.task_head())
    return Explanation(
        model=type(model).__name__,
        name=adaptation.name if adaptation else None,
        layers=tuple(_layers(anatomy, adaptation.deltas)) if adaptation else (),
        total=_count(model),
        trainable=sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad),
        head=head,
        adapter=sum(m.length * m.features if isinstance(m, PrefixNetwork) else _count(m) for m in added),
        base=_count(model) - head - sum(map(_count, added)),
    )
