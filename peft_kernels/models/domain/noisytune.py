"""`noisytune`: which of a model's tensors are pretrained, and under which names they get their noise."""

import dataclasses
import fnmatch
import math
import re
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from peft_kernels.methods.scope import as_tuple
from peft_kernels.models.adapters.registry import base_parameters
from peft_kernels.models.adapters.task_heads import BASE_HEAD, holders
from peft_kernels.models.domain import vocabulary
from peft_kernels.models.patch import torch_compat
from peft_kernels.models.patch.dispatch import gathered, shared_out
from peft_kernels.models.patch.state import records
from peft_kernels.models.patch.torch_compat import is_sharded, plain_key
from peft_kernels.models.peft_compat import check_module, peft_layers, peft_models
from peft_kernels.prepare.noise import Noise, Spread

Model = TypeVar("Model", bound=nn.Module)
Patterns = str | Iterable[str] | None
_PEFT_PARTS = re.compile(rf"\.({'|'.join(vocabulary.PEFT_WRAPS)})(?=\.)")


def unwrapped(model: Any) -> Any:
    """Out of torch's and peft's wrappers."""
    if model in peft_models(model):
        return unwrapped(model.get_base_model())
    parallel = isinstance(model, (nn.parallel.DistributedDataParallel, nn.DataParallel))
    return (
        model if (inner := model.module if parallel else torch_compat.unwrapped(model)) is model else unwrapped(inner)
    )


def _holder(model: Any) -> Any:
    return model.base_model if hasattr(model, "base_model_prefix") else model


def noises(model: nn.Module) -> tuple[Noise, ...]:
    return vars(_holder(model)).get("noises", ())


def remember(model: nn.Module, noise: Noise) -> None:
    _holder(model).noises = (*noises(model), noise)


def _adapters_own(model: nn.Module) -> set[nn.Parameter]:
    own = set(vocabulary.trained_rows(model).values())
    own.update(p for module in holders(model) if BASE_HEAD[module].trains for p in module.parameters(recurse=False))
    parts = (getattr(layer, name, None) for layer in peft_layers(model) for name in layer.adapter_layer_names)
    return own.union(p for part in parts if isinstance(part, nn.Module) for p in part.parameters())


def pretrained(model: nn.Module) -> Iterator[tuple[str, list[str], nn.Parameter]]:
    """Each tensor once: a name that is the same under any head or wrapper, its keys, and itself."""
    keys: dict[nn.Parameter, list[str]] = {}
    for key, parameter in base_parameters(model, tied=True).items():
        keys.setdefault(parameter, []).append(_PEFT_PARTS.sub("", plain_key(key)))
    skipped, prefix = _adapters_own(model), getattr(model, "base_model_prefix", "") + "."
    for parameter, own in keys.items():
        if parameter not in skipped and parameter.numel() > 1:
            yield own[0].removeprefix(prefix), own, parameter


def _chosen(model: nn.Module, noise: Noise) -> dict[str, nn.Parameter]:
    found = list(pretrained(model))

    def matching(option: str) -> set[str]:
        names: set[str] = set()
        for pattern in getattr(noise, option) or ():
            own = {name for name, keys, _ in found if any(fnmatch.fnmatchcase(key, f"*{pattern}*") for key in keys)}
            if not own:
                raise ValueError(f"{option} has the pattern {pattern!r}, which matches no pretrained tensor's name")
            names |= own
        return names

    included, excluded = matching("include"), matching("exclude")
    chosen = {name: p for name, _, p in found if (noise.include is None or name in included) and name not in excluded}
    if not chosen:
        raise ValueError(f"{type(model).__name__} has no pretrained tensor that is included and not excluded")
    return chosen


def check_plain(tensors: dict[str, nn.Parameter]) -> None:
    for name, tensor in tensors.items():
        if tensor.is_meta:
            raise ValueError(f"{name} is on the meta device or offloaded, and has no values to add noise to")
        known = type(tensor) is nn.Parameter or hasattr(tensor, "full_tensor")
        if not (known and tensor.is_floating_point() and tensor.itemsize > 1):
            raise ValueError(
                f"{name} is quantised, and rounding would lose its noise; load the model in full precision"
            )


def _old_rows(model: nn.Module) -> dict[Tensor, int]:
    """Rows that were appended for new words were not pretrained."""
    grown = vocabulary.of(model)
    return {} if grown is None else dict.fromkeys(vocabulary.Tables(model).parameters.values(), grown.base_rows)


@torch.no_grad()
def add(model: nn.Module, noise: Noise) -> None:
    rows = _old_rows(model)
    kept = {getattr(m, name): values for m in holders(model) for name, values in BASE_HEAD[m].values.items()}
    for name, _, parameter in (found for found in pretrained(model) if found[0] in noise.stds):
        noise.add_to((whole := gathered(parameter))[: rows.get(parameter)], name)
        if whole is not parameter:
            parameter.copy_(shared_out(whole, parameter))
        if parameter in kept:  # the base's pooler, for when the adapter is removed
            noise.add_to(kept[parameter], name)
    remember(model, noise)


def noisytune(
    model: Model,
    strength: float = 0.15,
    seed: int = 0,
    *,
    include: Patterns = None,
    exclude: Patterns = None,
    distribution: str = "uniform",
    scale: str = "tensor",
) -> Model:
    """Add U(-strength / 2, strength / 2) times its standard deviation to each pretrained tensor, in place.

    Adapters get none. A saved adapter records the noise, and the same call on the same model again adds no more.

    Args:
        include, exclude: parts of parameters' names, with `*` and `?` as wildcards.
        distribution: or "gaussian", with the same variance.
        scale: or "global", for one standard deviation over all the tensors.
    """
    check_module(model)
    inner, patterns = unwrapped(model), (as_tuple("include", include, str), as_tuple("exclude", exclude, str))
    included, excluded = (own and tuple(sorted(set(own))) for own in patterns)
    noise = Noise(strength, seed, distribution, scale, included, excluded)
    if noise in noises(inner):
        return model
    for module in filter(is_sharded, model.modules()):
        module.reshard()  # type: ignore[operator]  # after a pass it may hold gathered copies
    tensors, rows = _chosen(inner, noise), _old_rows(inner)
    check_plain(tensors)
    if not strength:
        return model
    if len(records(inner)) > 1:
        raise ValueError("the model has several adapters, and noise would change the base of them all")
    spreads = {name: Spread.of(gathered(tensor.detach())[: rows.get(tensor)]) for name, tensor in tensors.items()}
    for name in (name for name, spread in spreads.items() if not math.isfinite(spread.squares)):
        raise ValueError(f"{name} holds a value that is not finite; mend it, or exclude it")
    overall = sum(spreads.values(), Spread())
    stds = {name: (overall if scale == "global" else spread).std for name, spread in spreads.items()}
    add(inner, dataclasses.replace(noise, stds=stds))
    return model
