"""A learning rate for each tensor that trains.

A step of Adam moves every weight by about the rate, and so a matrix's output by the rate times the sum of its inputs'
sizes. That sum grows with the width for a down matrix, and with the rank and the scale for an up matrix, whose changes
also add up over the layers. LoRA has no activation to bound what its down matrices grow to, so those slow down too.
For a task head the sum depends on the model, and is measured.
"""

import contextlib
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from peft_kernels.models.domain import vocabulary
from peft_kernels.models.layers.trial_run import trial_run
from peft_kernels.models.patch.dispatch import reshard
from peft_kernels.models.patch.torch_compat import plain_key
from peft_kernels.models.spec.model_spec import ModelSpec, find_specs
from peft_kernels.nn import Adapter, HeadAdapter, HyperGate, LoRAUpdate, PrefixNetwork
from peft_kernels.nn.vectors import BiasChange, PromptVectors
from peft_kernels.ops.arguments import check_number

Rates = dict[str, float]  # by a parameter's name, with * for each index in it

_USUAL_WIDTH = 768  # at which the rates are these
_BASE, _HIGHEST = 1.5 / _USUAL_WIDTH, 4e-3
_UP = 128  # rank × scale × layers, beyond which an up matrix's rate falls
_UP_OF_GENERATOR = 384  # a model without a new task head collapses less easily
_LORA_DOWN = 1024  # rank × scale, summed over LoRA's matrices, beyond which a down matrix's falls by its square root
_PREFIX_HIDDEN = 256  # the width beyond which that of a prefix's network does
_VECTORS, _NEW_ROWS = 10.0, 0.1  # as multiples of the base rate
_FIXED = {PromptVectors: 5e-3, BiasChange: 2e-3, HyperGate: 2e-3}
_BACKBONE, _HIGHEST_OF_BACKBONE, _T5_BACKBONE = 5e-5, 1e-4, 3e-4
_HEAD_STEP, _HIGHEST_OF_HEAD = 0.6, 0.05  # by how much a step may move a head's outputs, over all of its layers


def pattern_of(key: str) -> str:
    return re.sub(r"(?<=\.)\d+(?=\.)(?!\.(weight|bias)$)", "*", plain_key(key))


def _spec(model: nn.Module) -> ModelSpec | None:
    return next((spec for spec in find_specs(model) if spec.stacks), None)


def base_rate(model: Any, trains_backbone: bool) -> float:
    """That of the pretrained weights if they train, and else that of a down matrix."""
    if trains_backbone and model.config.model_type == "t5":
        return _T5_BACKBONE
    width = _USUAL_WIDTH if (spec := _spec(model)) is None else spec.width()
    rate, highest = (_BACKBONE, _HIGHEST_OF_BACKBONE) if trains_backbone else (_BASE, _HIGHEST)
    return float(f"{min(rate * _USUAL_WIDTH / width, highest):.2g}")


def _size(module: Adapter | HeadAdapter | LoRAUpdate) -> float:
    return module.up.shape[-1] * (1 if isinstance(module.scale, Tensor) else abs(module.scale))


def _of_methods(spec: ModelSpec) -> Iterator[tuple[nn.Parameter, float]]:
    base, layers = base_rate(spec.model, False), sum(len(stack.layers) for stack in spec.stacks)
    loras = sum(_size(module) for module in spec.model.modules() if type(module) is LoRAUpdate)
    up = _UP if spec.task_head or not spec.model.can_generate() else _UP_OF_GENERATOR
    down = (_LORA_DOWN / max(loras, _LORA_DOWN)) ** 0.5
    for module in spec.model.modules():
        if type(module) is HyperGate and spec.model.adapter_record.trains_backbone:
            continue
        if type(module) in _FIXED:
            yield from ((parameter, _FIXED[type(module)]) for parameter in module.parameters())
        elif isinstance(module, PrefixNetwork):
            share = (
                _VECTORS
                if module.mlp is None
                else min(1, _PREFIX_HIDDEN / module.get_parameter("mlp.2.weight").shape[1])
            )
            yield from ((parameter, base * share) for parameter in module.parameters())
        elif isinstance(module, Adapter | HeadAdapter | LoRAUpdate):
            shares = {"up": up / max(_size(module) * layers, up), "down": down if type(module) is LoRAUpdate else 1}
            if isinstance(module, HeadAdapter):  # whose inputs are only as wide as a head
                shares["down"] = spec.width() / module.down.shape[-1]
            for name, parameter in module.named_parameters():
                yield parameter, base * shares.get(name.removesuffix("_bias"), 1)
    yield from ((parameter, base * _NEW_ROWS) for parameter in vocabulary.trained_rows(spec.model).values())


def _of_head(
    model: nn.Module, head: list[nn.Module], batches: Iterable[Mapping[str, Any]]
) -> dict[nn.Parameter, float]:
    layers = [module for module in head if isinstance(module, nn.Linear) and module.weight.requires_grad]
    sums, mask = dict[nn.Module, list[Tensor]](), None

    def note(layer: nn.Module, args: tuple[Tensor]) -> None:
        own = args[0].float().abs().sum(-1)
        real = own[mask.to(own.device) != 0] if isinstance(mask, Tensor) and mask.shape == own.shape else own
        sums.setdefault(layer, []).append(real.flatten())

    with contextlib.ExitStack() as hooks, trial_run(model):
        for layer in layers:
            hooks.enter_context(layer.register_forward_pre_hook(note))
        for batch in batches if layers else ():
            mask = batch.get("attention_mask")
            model(**batch)
    reshard(model)
    steps = {layer: _HEAD_STEP / len(sums) / (1 + float(torch.cat(own).mean())) for layer, own in sums.items()}
    return {p: min(rate, _HIGHEST_OF_HEAD) for layer, rate in steps.items() for p in layer.parameters(recurse=False)}


def learning_rates(model: nn.Module, batches: Iterable[Mapping[str, Any]], base: float) -> Rates:
    """`base` is for every tensor that has no rule. Of tensors that share a pattern, the lowest rate holds."""
    spec, rates = _spec(model), Rates()
    found = {} if spec is None else _of_head(model, spec.task_head, batches) | dict(_of_methods(spec))
    for key, parameter in model.named_parameters():
        if parameter.requires_grad:
            pattern, rate = pattern_of(key), float(f"{found.get(parameter, base):.2g}")
            rates[pattern] = min(rate, rates.get(pattern, rate))
    return rates


def groups_of(model: nn.Module, rates: Rates, base: float, weight_decay: float) -> list[dict[str, Any]]:
    """AdamW shrinks a weight by its rate times the decay, and this makes that the same for every matrix."""
    groups: dict[tuple[bool, float], list[nn.Parameter]] = {}
    for key, parameter in model.named_parameters():
        if parameter.requires_grad:
            groups.setdefault((parameter.dim() < 2, rates.get(pattern_of(key), base)), []).append(parameter)
    return [
        {"params": own, "lr": rate, "weight_decay": 0.0 if is_vector else weight_decay * (base / rate)}
        for (is_vector, rate), own in sorted(groups.items(), key=lambda item: (item[0][0], item[0][1] != base))
    ]


def parameter_groups(model: nn.Module, batch: Mapping[str, Any], weight_decay: float = 0.1) -> list[dict[str, Any]]:
    """For `torch.optim.AdamW`: the model's trainable parameters, at the learning rates that `peft-kernels train` uses.

    Args:
        model: from `adapt`, or a transformers model that trains whole.
        batch: the model's inputs for a few rows, on which a task head's rate is measured.
        weight_decay: of the matrices, at the base rate. One at another rate shrinks as fast.
    """
    check_number("weight_decay", weight_decay)
    if weight_decay < 0:
        raise ValueError(f"weight_decay is {weight_decay}; it must not be negative")
    if (spec := _spec(model)) is None:
        raise ValueError(f"the layers of {type(model).__name__} were not found, and the rates follow from them")
    if hasattr(spec.model, "peft_config"):
        raise ValueError("the model has peft's layers, and the rates are for the methods of pk.adapt")
    record = getattr(spec.model, "adapter_record", None)
    base = base_rate(spec.model, record is None or record.trains_backbone)
    return groups_of(model, learning_rates(model, [batch], base), base, weight_decay)
