"""Describing the model that an adapter was trained on, and telling another from it."""

from collections.abc import Container, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from peft_kernels.checkpoint.files import CheckpointError
from peft_kernels.models.anatomy import Anatomy

_SAMPLED = 32  # values of a tensor
_LAST_ROW = "[-1]"
_TOLERANCE = 2**-7  # twice what rounding to bfloat16 can do


def plain_key(key: str) -> str:
    """Without what `torch.compile` and torch's checkpoint wrapper put into the path of a layer."""
    return ".".join(part for part in key.split(".") if part not in ("_orig_mod", "_checkpoint_wrapped_module"))


def gathered(tensor: Any) -> Tensor:
    """All ranks must call this for a tensor that FSDP2 has sharded."""
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def _sizes(anatomy: Anatomy) -> dict[str, Any]:
    config, layers = anatomy.model.config, [len(stack.layers) for stack in anatomy.stacks]
    sizes = {"hidden_size": config.hidden_size, "num_attention_heads": config.num_attention_heads, "layers": layers}
    peft_layers = sum(hasattr(module, "adapter_layer_names") for module in anatomy.model.modules())
    return {"model_type": config.model_type, **sizes, "peft_layers": peft_layers}


def _sample(state: Mapping[str, Tensor], key: str) -> Tensor | None:
    """None of a quantised tensor."""
    tensor = state.get(key.removesuffix(_LAST_ROW))
    if tensor is None or not tensor.is_floating_point() or tensor.itemsize < 2:
        return None
    values = (gathered(tensor)[-1] if key.endswith(_LAST_ROW) else gathered(tensor)).flatten()
    return values[:: max(1, len(values) // _SAMPLED)][:_SAMPLED].float().cpu()


def _telling_keys(anatomy: Anatomy) -> Iterator[str]:
    """Each stack's first and last layer; and the embeddings and the LM head, whose last rows may be new ones."""
    paths = {module: plain_key(path) for path, module in anatomy.model.named_modules()}
    for stack in anatomy.stacks:
        first, *_, last = (*stack.layers, *stack.layers)
        for layer, sublayer in stack.sublayers:
            if layer in (first, last):
                yield from (f"{paths[layer]}.{at}.weight" for at in (*sublayer.inputs, sublayer.output, sublayer.norm))
    tables = (anatomy.model.get_input_embeddings(), *anatomy.lm_head())
    yield from (f"{paths[module]}.weight{_LAST_ROW}" for module in tables if module in paths)


def describe(anatomy: Anatomy, state: Mapping[str, Tensor], saved: Container[str]) -> dict[str, Any]:
    """With values from some of the tensors that the checkpoint does not hold."""
    named = [(plain_key(key), p) for key, p in anatomy.model.named_parameters(remove_duplicate=False)]
    held = {parameter for key, parameter in named if key in saved}
    left_out, samples = {key for key, parameter in named if parameter not in held}, {}
    for key in _telling_keys(anatomy):
        if key.removesuffix(_LAST_ROW) in left_out and (values := _sample(state, key)) is not None:
            samples[key] = [float(f"{value:.5g}") for value in values.nan_to_num().tolist()]
    known = {"name": anatomy.model.config.name_or_path, "class": type(anatomy.model).__name__}
    return known | _sizes(anatomy) | {"samples": samples}


def check(anatomy: Anatomy, base: Mapping[str, Any], weights: bool) -> None:
    """Raise unless the model agrees with what is known of the base."""
    origin = f"the adapter was trained on {base.get('name') or 'a model'}"
    for name, value in _sizes(anatomy).items():
        if base.get(name, value) != value:
            raise CheckpointError(f"wrong base: {origin} with {name} {base[name]!r}, and this model has {value!r}")
    state = anatomy.model.state_dict()
    for key, values in base.get("samples", {}).items() if weights else ():
        if (found := _sample(state, key)) is not None:
            expected = torch.tensor(values)
            if found.shape != expected.shape or (found - expected).norm() > _TOLERANCE * expected.norm():
                raise CheckpointError(
                    f"wrong base: {origin} whose {key} has other values than this model's; "
                    "pass check_base=False if that is meant"
                )
