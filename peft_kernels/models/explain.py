"""`explain`: what runs where in an adapted or a fused model."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from torch import nn

from peft_kernels.backends import trust
from peft_kernels.models import forward, reports
from peft_kernels.models.adapters.registry import adapted_models, base_modules, containers
from peft_kernels.models.batch import plan, survey
from peft_kernels.models.fused_layer import layer as fused_layer
from peft_kernels.models.patch.state import STATE
from peft_kernels.models.peft_compat import check_module, peft_layers, peft_models
from peft_kernels.models.reports import Layer
from peft_kernels.models.spec.model_spec import ModelSpec, find_specs
from peft_kernels.nn import PrefixNetwork

_UNSEEN = "none was seen; a compiled call, or one around the model's own forward, keeps its padding"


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
    summary: tuple[str, ...] = ()  # whether LoRA, attention and other methods are fused and padding is removed

    def __repr__(self) -> str:
        if not self.layers:
            return f"{self.model} is not adapted or fused: {self.total:,} parameters, {self.trainable:,} trainable"
        rows = [("layer", "method", "backend"), *_grouped(self.layers)]
        path, method = (max(len(row[i]) for row in rows) for i in range(2))
        return "\n".join(
            [
                self.model + ("" if self.name is None else f", adapter {self.name!r}"),
                *self.summary,
                *(f"  {row[0]:<{path}}  {row[1]:<{method}}  {row[2]}" for row in rows),
                f"parameters: {self.total:,}, of which {self.trainable:,} train",
                f"  adapter: {self.adapter:,} ({self.adapter / max(self.base, 1):.2%} of the base)",
                f"  task head: {self.head:,}",
                *(("last call:", *(f"  {line}" for line in self.last_call)) if self.last_call else ()),
                *trust.faults(),
            ]
        )


def _grouped(layers: Sequence[Layer]) -> Iterator[tuple[str, str, str]]:
    """Rows that differ only in the layer's number share a line, as in "layers.0-3,7.mlp"."""
    groups: dict[tuple[str, ...], list[int]] = {}
    for row in layers:
        before, number, after = (*re.split(r"(?<![^.])(\d+)(?![^.])", row.path, maxsplit=1), "", "")[:3]
        backend = row.backend + (f": {row.reason}" if row.reason else "")
        groups.setdefault((before, after, row.method, backend), []).extend([int(number)] if number else [])
    for (before, after, method, backend), numbers in groups.items():
        firsts, lasts = ([n for n in numbers if n + step not in numbers] for step in (-1, 1))
        runs = zip(firsts, lasts, strict=True)
        yield before + ",".join(f"{a}-{b}" if a < b else str(a) for a, b in runs) + after, method, backend


def _verdicts(layers: Sequence[Layer]) -> Iterator[str]:
    kinds: dict[str, list[Layer]] = {"LoRA": [], "attention": []}
    for row in layers:
        kind = re.sub(r"^(ungated )?prefix l=.*", "attention", re.sub(r"^lora\..*", "LoRA", row.method))
        kinds.setdefault(re.sub(r" \w+=.*", "", kind), []).append(row)
    for kind, rows in kinds.items():
        fused = [row.backend for row in rows if row.backend in ("cpu", "triton", "cuda")]
        reasons = "; ".join(dict.fromkeys(str(row.reason) for row in rows if row.backend not in fused))
        done = f"fused in {len(fused)} of {len(rows)} layers, on {' and '.join(dict.fromkeys(fused))}"
        if fused:
            yield f"{kind}: {done}" + (f"; not in the others: {reasons}" if reasons else "")
        else:
            yield f"{kind}: " + ("not fused: " if rows and reasons != reports.NOT_FUSED else "") + (reasons or "none")


def _padding_fallback(model: nn.Module) -> str | None:
    if survey.STACKS.get(model) is None:
        return "the model is not fused"
    found = survey.survey(model)
    fallback = found.fallback or plan.config_fallback(model) or forward.verified_head(model, found.key).fallback
    return _padding_fallback(base) if fallback and (base := forward.planning_base(model)) is not None else fallback


def _count(module: nn.Module, recurse: bool = True) -> int:
    return sum(parameter.numel() for parameter in module.parameters(recurse))


def explain(model: nn.Module) -> Explanation:
    """What is fused and whether padding is removed; each layer's method, backend and fallback reason; and counts."""
    check_module(model)
    layers, tuners = reports.layers(model), [layer for layer in peft_layers(model) if hasattr(layer, "merged")]
    names = list(dict.fromkeys(name for owner in peft_models(model) or tuners for name in owner.active_adapters))
    parts = [getattr(layer, name, None) for layer in tuners for name in layer.adapter_layer_names]
    parts += [module for module, path in base_modules(model).items() if path.split(".")[-1] == "prompt_encoder"]
    adapter = sum(_count(part) for part in parts if isinstance(part, nn.Module))
    head = sum(p.numel() for path, p in model.named_parameters() if "modules_to_save" in path.split("."))
    base = _count(model) - adapter - head
    for spec in map(ModelSpec, adapted_models(model)):
        names.append(name := spec.model.adapter_record.name)
        own_head, added = sum(_count(m, recurse=False) for m in spec.task_head), [n for *_, n in containers(spec.model)]
        own = [named[name] for named in added if name in named]
        adapter += sum(m.length * m.features if isinstance(m, PrefixNetwork) else _count(m) for m in own)
        head, base = head + own_head, base - own_head - sum(map(_count, added))
    known = {spec.model: _padding_fallback(spec.model) for spec in find_specs(model) if spec.stacks}
    padding = ["removed" if reason is None else f"kept, since {reason}" for reason in known.values()]
    calls = (
        part.last_call or (_UNSEEN if reason is None else f"nothing is packed, since {reason}",)
        for part, reason in known.items()
        if survey.STACKS.get(part)
    )
    of_padding = f"padding: {'; '.join(dict.fromkeys(padding)) or 'kept, since no layers were found'}"
    on_cpu = (STATE.get(part) for part in known if any(parameter.is_cpu for parameter in part.parameters()))
    matmuls = dict.fromkeys(str(state.matmuls) for state in on_cpu if state and state.matmuls)
    summary = *_verdicts(layers), *fused_layer.summary(model), *matmuls, of_padding
    trainable = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
    counts = _count(model), trainable, head, adapter, base
    return Explanation(type(model).__name__, ", ".join(names) or None, tuple(layers), *counts, sum(calls, ()), summary)
