"""`load`: everything is read and checked before the model is touched."""

import errno
import re
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, TypeVar

import torch
from torch import nn

from peft_kernels.checkpoint import (
    adapters_format,
    base_model,
    files,
    other_heads,
    own_format,
    peft_format,
    preparation,
    saving,
)
from peft_kernels.checkpoint.files import CheckpointError, Folder, Tensors
from peft_kernels.checkpoint.saved import Saved
from peft_kernels.methods import Delta
from peft_kernels.models import runtime
from peft_kernels.models.adapt import Plan
from peft_kernels.models.adapters import task_heads
from peft_kernels.models.adapters.registry import base_parameters, base_state
from peft_kernels.models.patch.dispatch import shared_out
from peft_kernels.models.patch.state import Options, locked, records
from peft_kernels.models.spec.families import FAMILIES
from peft_kernels.models.spec.model_spec import ModelSpec, lacks_matrices

Model = TypeVar("Model", bound=nn.Module)


def config_in(folder: Path) -> Path:
    """Ours, or else another library's."""
    if not folder.is_dir():
        raise FileNotFoundError(errno.ENOENT, "a checkpoint is a folder on this machine, and this is none", str(folder))
    if (path := files.own_config(folder) or files.find(folder, files.PEFT_CONFIG)) is None:
        raise CheckpointError(f"{folder} holds no adapter: it has neither {files.CONFIG} nor {files.PEFT_CONFIG}")
    return path


def _read(folder: Path, spec: ModelSpec, head: bool) -> Saved:
    if (path := config_in(folder)).name == files.CONFIG:
        return other_heads.fitted(own_format.read(folder, path), spec, head)
    config = files.read_json(path)
    try:
        if "peft_type" in config:
            return peft_format.read(folder, config, spec, head)
        return adapters_format.read(folder, config, spec, head)
    except CheckpointError:
        raise
    except (KeyError, TypeError, ValueError, AttributeError, ZeroDivisionError, re.error) as error:
        raise CheckpointError(f"{path} describes no adapter that can be read ({error!r})") from error


def _base_tensors(spec: ModelSpec, saved: Saved, added: dict[str, torch.Size], head: bool) -> Tensors:
    """Check every tensor's place, and return those that go into the model as it is."""
    model, origin = spec.model, saved.base.get("class") or "the adapter's model"
    state, heads = base_state(model), saving.head_keys(spec)
    state |= {key: torch.empty(shape, device="meta") for key, shape in preparation.trained_shapes(model, saved).items()}
    if missing := [key for key in added if key not in saved.tensors]:
        raise CheckpointError(
            f"wrong base or damaged file: {type(model).__name__} needs {missing[0]}, which is missing"
        )
    rest = {key: tensor for key, tensor in saved.tensors.items() if key not in added}
    inside = (f"{model.base_model_prefix}.", *(f"{name}." for name, _ in model.base_model.named_children()))
    if not head:
        rest = {key: tensor for key, tensor in rest.items() if key.startswith(inside) and key not in heads}
    for key in (*added, *rest):
        tensor, shape = saved.tensors[key], added.get(key) or (state[key].shape if key in state else None)
        if shape is None:
            hint = "" if key.startswith(inside) else "; pass head=False to load the adapter without its head"
            raise CheckpointError(f"wrong base: {origin} has {key}, and this {type(model).__name__} does not{hint}")
        if tensor.shape != shape:
            hint = f"; load the model with num_labels={len(tensor)}, or pass head=False" if key in heads else ""
            raise CheckpointError(
                f"wrong base: {key} is {list(tensor.shape)} in the file, and {list(shape)} here{hint}"
            )
        if not tensor.is_floating_point() or (key in state and not state[key].is_floating_point()):
            raise CheckpointError(f"{key} is not of a floating-point type, in the file or in the model")
    parts = {key.split(".")[0] for key in rest}
    if missing := sorted(key for key in heads - set(rest) if key.split(".")[0] in parts):
        raise CheckpointError(
            f"the file has a part of the task head, but {missing[0]} is missing: it is damaged, or its head is of "
            f"another class than {type(model).__name__}, and head=False leaves that out"
        )
    idle = set() if saved.is_ours else saved.frozen  # other libraries save an LM head that never trained
    return {k: t for k, t in rest.items() if k not in idle or not torch.equal(t.to(state[k]), state[k])}


def _once_each(model: nn.Module, written: Tensors, is_ours: bool) -> Tensors:
    """A tied weight under its first name. Other libraries may have trained one of its uses apart from the rest."""
    names: dict[nn.Parameter, list[str]] = {}
    for key, parameter in base_parameters(model, tied=True).items():
        names.setdefault(parameter, []).append(key)
    written = dict(written)
    for parameter, keys in names.items():
        if given := [key for key in keys if key in written]:
            value = written[given[0]]
            others = [written.pop(key, value if is_ours else parameter.detach()) for key in keys]
            if apart := [key for key, other in zip(keys, others, strict=True) if not value.to(other).equal(other)]:
                raise CheckpointError(
                    f"the adapter trained {given[0]} apart from {apart[0]}, and in this model the two are tied; "
                    "load it with the library that saved it, and call pk.fuse"
                )
            written[keys[0]] = value
    return written


def _beside_others(model: nn.Module, written: Tensors, heads: set[str]) -> Tensors:
    """What the base holds already is no change."""
    state, own = base_state(model), heads.union(filter(task_heads.is_pooler, written))
    written = {key: t for key, t in written.items() if key in own or not torch.equal(t.to(state[key]), state[key])}
    if shared := set(written) & set(getattr(model, "changed_weights", ())):
        raise CheckpointError(f"wrong base: the adapter has other values for {min(shared)}, which all adapters share")
    return written


def labels_of(saved: Saved) -> dict[str, Any]:
    try:
        names = {int(index): label for index, label in (saved.labels.get("id2label") or {}).items()}
        labels = {"id2label": names, "label2id": {label: index for index, label in names.items()}} if names else {}
    except (ValueError, TypeError, AttributeError) as error:
        raise CheckpointError(f"the checkpoint's labels are damaged: {error}") from error
    return labels | ({"problem_type": saved.labels["problem_type"]} if saved.labels.get("problem_type") else {})


def load(
    model: Model,
    folder: Folder,
    name: str = "default",
    *,
    head: bool = True,
    check_base: bool = True,
    unpad: bool | Literal["always"] | None = None,
    fused_loss: bool | None = None,
    label_smoothing: float | None = None,
    share_prompts: bool | None = None,
) -> Model:
    """Put a saved adapter onto its base model, in place, and return the model. It can then train on.

    The folder may be ours, peft's LoRA or DoRA, or from the adapters library. A call that fails changes nothing.

    Args:
        name: appears in the parameters' names. The adapter joins any that the model has, and becomes the active one.
        head: False leaves out a saved task head. A model that has no head leaves it out with a warning.
        check_base: False accepts a model of the right shape whose weights are not those that the adapter had.
        unpad, fused_loss, label_smoothing, share_prompts: as for `fuse`.
    """
    with locked(model):
        spec = ModelSpec.for_adapting(model)
        options = runtime.options_for(
            model, unpad=unpad, fused_loss=fused_loss, label_smoothing=label_smoothing, share_prompts=share_prompts
        )
        if any(parameter.is_meta for parameter in base_parameters(model).values()):
            raise ValueError("the model has parameters on the meta device, which cannot take a checkpoint's values")
        put(spec, _read(Path(folder), spec, head), name, options, head, check_base)
        runtime.warn_of_idle_options(model, options, share_prompts)
    return model


def _plan(model: Any, saved: Saved, name: str) -> Plan:
    """The file says where its modules lie, where discovery would now put them elsewhere."""
    plan, mark = Plan(model, saved.methods, name, blank=True), f".lora.{saved.name}."
    wanted = plan.shapes(saved.name).keys()
    if not records(model) and lacks_matrices(model) and not wanted <= saved.tensors.keys():
        # Version 0.1.0 adapted a model by its registered family, whatever matrices of that it lacked.
        return Plan(model, saved.methods, name, True, ModelSpec(model, FAMILIES[model.config.model_type]))
    loras = [method for method in saved.methods if isinstance(method, Delta) and method.form == "lora"]
    held, found = ({key.partition(mark)[0] for key in keys if mark in key} for keys in (saved.tensors, wanted))
    if not (plan.spec.is_discovered and saved.is_ours and len(loras) == 1 and held and held != found):
        return plan
    lora = replace(loras[0], site="all", targets=sorted(held), stacks=None, layers=None, attentions=None)
    return Plan(model, [lora if method is loras[0] else method for method in saved.methods], name, blank=True)


def put(spec: ModelSpec, saved: Saved, name: str, options: Options, head: bool = True, check_base: bool = True) -> None:
    """The caller holds the model's lock."""
    model = spec.model
    noises = base_model.check(spec, saved.base, check_base, saved.noises)
    preparation.check_noise(model, noises)
    if not saved.methods and saved.vocabulary is not None:
        with preparation.with_room(model, saved):
            preparation.carry_out(model, saved, noises)
        return
    with preparation.with_room(model, saved):
        plan, heads = _plan(model, saved, name), saving.head_keys(spec)
        written = _once_each(model, _base_tensors(spec, saved, plan.shapes(saved.name), head), saved.is_ours)
        written = _beside_others(model, written, heads) if records(model) else written
        labels = labels_of(saved) if heads & set(written) else {}
        changed = [key for key in written if key not in heads and key not in preparation.trained_shapes(model, saved)]
        plan.fill(saved.tensors, saved.name)
        plan.record(changed)

    preparation.carry_out(model, saved, noises)
    plan.carry_out(options, changed)
    for key, tensor in base_state(model).items():
        if key in written:
            tensor.copy_(shared_out(written[key], tensor))
    for key, parameter in base_parameters(model, tied=True).items():
        if key in written and key not in saved.frozen:
            parameter.requires_grad_(True)
    spec.model.config.update(labels)
    saving.attach(model)
