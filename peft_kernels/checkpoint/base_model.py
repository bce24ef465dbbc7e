"""Describing the model that an adapter was trained on, and telling another from it."""

import re
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from peft_kernels.checkpoint.files import CheckpointError
from peft_kernels.models.adapters.registry import base_modules, base_parameters, base_state
from peft_kernels.models.domain import noisytune, vocabulary
from peft_kernels.models.patch.dispatch import gathered
from peft_kernels.models.patch.torch_compat import plain_key
from peft_kernels.models.peft_compat import peft_layers
from peft_kernels.models.spec.model_spec import ModelSpec
from peft_kernels.models.spec.probe import LINEARS
from peft_kernels.prepare.noise import Noise

_SAMPLED = 32  # values of a tensor
_ROW = re.compile(r"\[(-?\d+)\]$")  # after a key, where one row is sampled
_TOLERANCE = 2**-7  # twice what rounding to bfloat16 can do


def _sizes(spec: ModelSpec) -> dict[str, Any]:
    config, sizes = spec.model.config, dict[str, Any]()
    for name in ("hidden_size", "num_attention_heads"):
        found = (getattr(own, name, None) for own in (config, config.get_text_config()))
        if (size := next((size for size in found if type(size) is int), None)) is not None:
            sizes[name] = size
    sizes["layers"] = [len(stack.layers) for stack in spec.stacks]
    return {"model_type": config.model_type, **sizes, "peft_layers": len(peft_layers(spec.model))}


def _sample(state: Mapping[str, Tensor], key: str) -> tuple[Tensor, range] | None:
    """Some values, and their indices in the tensor. None of a quantised one."""
    tensor, row = state.get(_ROW.sub("", key)), _ROW.search(key)
    if tensor is None or not tensor.is_floating_point() or tensor.itemsize < 2:
        return None
    index = 0 if row is None else min(int(row[1]), len(tensor) - 1) % len(tensor)
    values = (gathered(tensor) if row is None else gathered(tensor)[index]).flatten()
    step = max(1, len(values) // _SAMPLED)
    indices = range(index * len(values), (index + 1) * len(values), step)
    return values[::step][:_SAMPLED].float().cpu(), indices[:_SAMPLED]


def input_table(model: Any) -> nn.Module | None:
    try:
        return model.get_input_embeddings()
    except NotImplementedError:  # a model of sound or images may have none
        return None


def _telling_keys(spec: ModelSpec, left_out: Container[str]) -> Iterator[str]:
    """Each stack's first and last layer; the embeddings and the LM head, whose last rows may be new ones; and a tensor
    that shows each noise."""
    model = spec.model
    paths = {module: plain_key(path) for module, path in spec.paths.items()}
    for stack in spec.stacks:
        for layer in dict.fromkeys((*stack.layers[:1], *stack.layers[-1:])):
            sublayers = (place.sublayer for place in stack.places if place.layer is layer)
            named = [at for own in sublayers for at in (*(own.inputs or ()), own.output, own.norm) if at]
            matrices = (plain_key(path) for module, path in base_modules(layer).items() if isinstance(module, LINEARS))
            yield from (f"{paths[layer]}.{at}.weight" for at in named or matrices)
    grown = vocabulary.of(model)
    row = -1 if grown is None else max(set(range(grown.first)) - set(grown.blended), default=0)
    tables = [module for module in (input_table(model), *spec.lm_head) if module in paths]
    lengths = {module: getattr(module, "num_embeddings", getattr(module, "out_features", 0)) for module in tables}
    for module in tables:
        yield f"{paths[module]}.weight[{row if lengths[module] == lengths[tables[0]] else -1}]"
    growing = set() if grown is None else set(vocabulary.Tables(model).parameters.values())
    for noise in noisytune.noises(model):
        found = (keys[0] for name, keys, p in noisytune.pretrained(model) if noise.stds.get(name) and p not in growing)
        yield from [key for key in found if key in left_out][:1]


def describe(spec: ModelSpec, state: Mapping[str, Tensor], saved: Container[str]) -> dict[str, Any]:
    """With values from some of the tensors that the checkpoint does not hold."""
    named = [(plain_key(key), p) for key, p in base_parameters(spec.model, tied=True).items()]
    held = {parameter for key, parameter in named if key in saved}
    left_out, samples = {key for key, parameter in named if parameter not in held}, {}
    for key in _telling_keys(spec, left_out):
        if _ROW.sub("", key) in left_out and (found := _sample(state, key)) is not None:
            samples[key] = [float(f"{value:.5g}") for value in found[0].nan_to_num().tolist()]
    known = {"name": spec.model.config.name_or_path, "class": type(spec.model).__name__}
    if spec.task_head and any(stack.is_causal for stack in spec.stacks):  # such a head finds the last token by it
        padding = getattr(spec.model.config.get_text_config(), "pad_token_id", None)
        known |= {} if padding is None else {"pad_token_id": padding}
    return known | _sizes(spec) | {"samples": samples}


def _under_any_head(model: Any, by_key: Mapping[str, Any]) -> dict[str, Any]:
    """A model with a head has its base's keys under a prefix, and one without has them bare."""
    prefix = f"{model.base_model_prefix}."
    others = {key.removeprefix(prefix) if key.startswith(prefix) else prefix + key: by_key[key] for key in by_key}
    return {**others, **by_key}


def _errors(model: Any, base: Mapping[str, Any], noises: Sequence[Noise]) -> dict[str, float]:
    """How far each sampled tensor would be from the base's, relative to its size, if it had these noises too."""
    state, errors = _under_any_head(model, base_state(model)), {}
    names = _under_any_head(model, {key: name for name, keys, _ in noisytune.pretrained(model) for key in keys})
    for key, values in base.get("samples", {}).items():
        if (sample := _sample(state, key)) is not None:
            (found, indices), name, expected = sample, names.get(_ROW.sub("", key), ""), torch.tensor(values)
            for noise in (noise for noise in noises if name in noise.stds):
                found = found + torch.cat([noise.values(name, index, 1) for index in indices])
            same = found.shape == expected.shape
            errors[key] = float((found - expected).norm() / expected.norm().clamp(min=1e-30)) if same else torch.inf
    return errors


def check(spec: ModelSpec, base: Mapping[str, Any], weights: bool, noises: Sequence[Noise] = ()) -> list[Noise]:
    """Raise unless the model agrees with what is known of the base. Returns the noises that it still lacks.

    A model that was saved whole has its noise in its weights, and no record of it.
    """
    origin = f"the adapter was trained on {base.get('name') or 'a model'}"
    for name, value in _sizes(spec).items():
        if base.get(name, value) != value:
            raise CheckpointError(f"wrong base: {origin} with {name} {base[name]!r}, and this model has {value!r}")
    sampled = _under_any_head(spec.model, base.get("samples", {}))
    shown = {name for name, keys, _ in noisytune.pretrained(spec.model) if any(key in sampled for key in keys)}
    for noise in noisytune.noises(spec.model) if weights and sampled else ():
        if noise not in noises and shown.isdisjoint(noise.stds):  # the samples tell of any other
            raise CheckpointError(
                f"wrong base: {origin} without this model's noise; pass check_base=False if that is meant"
            )
    lacking = [noise for noise in noises if noise not in noisytune.noises(spec.model)]
    errors = _errors(spec.model, base, lacking)
    as_it_is = _errors(spec.model, base, ()).values() if lacking else ()
    if as_it_is and max(as_it_is) <= _TOLERANCE and sum(as_it_is) < sum(errors.values()):
        return []
    for key in (key for key, error in errors.items() if weights and error > _TOLERANCE):
        raise CheckpointError(
            f"wrong base: {origin} whose {key} has other values than this model's; "
            "pass check_base=False if that is meant"
        )
    return lacking
