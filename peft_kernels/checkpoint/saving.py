"""`save`, and the `save_pretrained` through which a Trainer writes an adapted model's checkpoints."""

import contextlib
import math
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch.distributed as dist
from accelerate.utils import convert_file_size_to_int
from torch import Tensor, nn

from peft_kernels.checkpoint import base_model, files, hub, own_format, peft_export, preparation
from peft_kernels.checkpoint.files import Folder
from peft_kernels.checkpoint.saved import Saved
from peft_kernels.models.adapters import lifecycle, task_heads
from peft_kernels.models.adapters.registry import adapted_models, base_parameters, base_state, containers
from peft_kernels.models.domain import noisytune, vocabulary
from peft_kernels.models.patch import hf_compat, patch_set
from peft_kernels.models.patch.dispatch import gathered
from peft_kernels.models.patch.state import STATE, locked, records
from peft_kernels.models.patch.torch_compat import is_sharded, plain_key
from peft_kernels.models.peft_compat import check_module, peft_models
from peft_kernels.models.spec.model_spec import ModelSpec

Checkpoint = tuple[dict[str, Any], dict[str, Any]]  # its configuration, and its files by name
_IDLE = ("safe_serialization", "save_function")  # options that do nothing in transformers either


def the_adapted(model: nn.Module, action: str, instead: str) -> Any:
    """The one adapted model in a wrapper, or the model itself. `instead` is peft's method for the action."""
    check_module(model)
    if peft_models(model):
        raise ValueError(f"the adapters of a PeftModel are peft's to {action}: call its {instead}")
    found = adapted_models(model)
    if not found:
        raise ValueError(f"there is nothing to {action}: {type(model).__name__} has no adapter from adapt or load")
    if len(found) > 1:
        raise ValueError(f"{type(model).__name__} holds {len(found)} adapted models; {action} each on its own")
    return found[0]


def head_keys(spec: ModelSpec) -> set[str]:
    head = {parameter for module in spec.task_head for parameter in module.parameters(recurse=False)}
    return {plain_key(key) for key, parameter in base_parameters(spec.model).items() if parameter in head}


def _pooler_keys(model: nn.Module) -> dict[str, bool]:
    """With whether each came from the base's checkpoint. A pooler that did not was drawn at random."""
    found = base_parameters(model).items()
    return {plain_key(key): hf_compat.is_pretrained(p) for key, p in found if task_heads.is_pooler(key)}


def _added_keys(model: nn.Module, only: str | None = None) -> list[str]:
    """Of one adapter's modules, or of everyone's."""
    own = ((path, name, named) for _, path, named in containers(model) for name in ([only] if only else named))
    return [
        plain_key(f"{path}.{name}.{key}")
        for path, name, named in own
        if name in named
        for key in named[name].state_dict()
    ]


def _base_keys(spec: ModelSpec) -> tuple[list[str], set[str]]:
    """The base model's keys to save, and those of them that do not train."""
    model, record, parameters = spec.model, spec.model.adapter_record, base_parameters(spec.model)
    learning = (key for key, p in parameters.items() if p.requires_grad or record.trains_backbone)
    trained = head_keys(spec).union(map(plain_key, (*learning, *vocabulary.trained_rows(model))))
    frozen = {*record.changed, *(key for key, pretrained in _pooler_keys(model).items() if not pretrained)} - trained
    if record.trains_backbone:
        frozen = {plain_key(key) for key, p in parameters.items() if not p.requires_grad} & STATE[model].registry.frozen
    return sorted(trained | frozen), frozen


def _saved(spec: ModelSpec, state: Mapping[str, Tensor], tensors: files.Tensors, **fields: Any) -> Saved:
    model, base = spec.model, base_model.describe(spec, state, tensors)
    fields |= {"noises": noisytune.noises(model), "vocabulary": vocabulary.of(model)}
    return Saved(tensors=tensors, base=base, is_ours=True, rows=preparation.rows_of(model, state, tensors), **fields)


def _write_vocabulary(model: Any, folder: Folder, writes: bool) -> None:
    """Of a model with no adapter."""
    state = {plain_key(key): tensor for key, tensor in model.state_dict().items()}
    if getattr(model, "changed_weights", ()):
        raise ValueError("an adapter was merged into the model; write it whole, with save_pretrained")
    if any(parameter.requires_grad for parameter in model.parameters()):
        warnings.warn(
            "the model has no adapter, so only its new words are saved; if its other weights have trained, "
            "write it whole with save_pretrained",
            stacklevel=3,
        )
    saved = _saved(ModelSpec.for_adapting(model), state, {}, methods=(), name="default")
    if writes:
        files.write(Path(folder), own_format.config_of(saved), preparation.files_of(saved))


def active_adapter(
    spec: ModelSpec, state: Mapping[str, Tensor] | None = None, resumable: bool = False
) -> tuple[Saved, files.Tensors]:
    """With `resumable`, also the tensors of the other adapters. On a CPU, all share the model's memory."""
    model, config, record = spec.model, spec.model.config, spec.model.adapter_record
    own = {path: named for _, path, named in containers(model) if record.name in named}
    if state is None:
        if resumable or any(map(is_sharded, spec.paths)):  # FSDP2's hooks put its shards back
            state = model.state_dict()
        else:
            state = base_state(model)
            for path, named in own.items():
                state |= named[record.name].state_dict(prefix=f"{path}.{record.name}.")
    state, (keys, frozen) = {plain_key(key): tensor for key, tensor in state.items()}, _base_keys(spec)
    if len(own) < len(record.sites):
        raise ValueError(
            "a layer was replaced after adapt, and its part of the adapter with it; resize the embeddings or swap "
            "layers before adapting"
        )
    for key in (keys := [*_added_keys(model, record.name), *keys]):
        if key not in state or state[key].is_meta or not state[key].numel():
            raise ValueError(f"there is nothing to save for {key}: it is on the meta device, or sharded out of reach")
    tensors = {key: gathered(state[key]).detach().cpu().contiguous() for key in keys}
    spare = [key for key in _added_keys(model) if key not in tensors] if resumable else []
    others = {key: gathered(state[key]).detach().cpu().contiguous() for key in spare}  # for a Trainer to resume from
    labels = {"id2label": config.id2label, "problem_type": config.problem_type} if spec.task_head else {}
    return _saved(spec, state, tensors, methods=record.methods, name=record.name, frozen=frozen, labels=labels), others


def for_peft(spec: ModelSpec, saved: Saved) -> dict[str, Any]:
    """peft's two files, for the active adapter."""
    return peft_export.export(spec, saved, head_keys(spec) | set(_pooler_keys(spec.model)))


def _snapshot(model: Any, state: Mapping[str, Tensor] | None, resumable: bool) -> Checkpoint:
    """Of the active adapter."""
    spec, content = ModelSpec(model), dict[str, Any]()
    saved, others = active_adapter(spec, state, resumable)
    with contextlib.suppress(peft_export.NotForPeft):
        content = for_peft(spec, saved)
    # peft's file has fewer tensors where it folds in a learned scale, or a LoRA on the head.
    if resumable or len(content.get(files.PEFT_WEIGHTS, ())) != len(saved.tensors):
        content[files.WEIGHTS] = saved.tensors | others
    config = own_format.config_of(saved) | ({"others": list(others)} if others else {})
    return config, content | preparation.files_of(saved)


@contextlib.contextmanager
def switched_to(model: Any, name: str) -> Iterator[None]:
    with locked(model):
        before = model.adapter_record.name
        lifecycle.switch(model, name)
        try:
            yield
        finally:
            lifecycle.switch(model, before)


def _write(
    model: Any, folder: Folder, name: str | None, writes: bool, state: Mapping[str, Tensor] | None = None,
    resumable: bool = False,
) -> None:  # fmt: skip
    """Another adapter is active only while the model's calls wait, and they do not wait for the disk."""
    if name is None:
        checkpoint = STATE[model].lock.read(lambda: _snapshot(model, state, resumable))
    else:
        with switched_to(model, name):
            checkpoint = _snapshot(model, state, resumable)
    if writes:
        files.write(Path(folder), *checkpoint)


def is_rank_0() -> bool:
    return not dist.is_available() or not dist.is_initialized() or dist.get_rank() == 0


def save(model: nn.Module, folder: Folder, name: str | None = None) -> None:
    """Write what was trained, and nothing else. A kill in the middle leaves a whole checkpoint, the old or the new.

    The model may be compiled, or under DDP or FSDP2. Rank 0 writes; under FSDP2 every rank has to make the call.

    Args:
        name: of the adapter; by default the active one.
    """
    check_module(model)
    writes, inner = is_rank_0(), noisytune.unwrapped(model)
    if name is None and vocabulary.of(inner) and not adapted_models(model) and not peft_models(model):
        _write_vocabulary(inner, folder, writes)
    else:
        _write(the_adapted(model, "save", "save_pretrained"), folder, name, writes)
    if any(hasattr(parameter, "full_tensor") for parameter in base_parameters(model).values()):
        dist.barrier()


def _save_pretrained(
    model: Any,
    save_directory: Folder,
    is_main_process: bool = True,
    state_dict: Mapping[str, Tensor] | None = None,
    push_to_hub: bool = False,
    max_shard_size: int | str | None = "50GB",
    variant: str | None = None,
    token: str | bool | None = None,
    save_peft_format: bool = True,
    save_original_format: bool = True,  # an adapter's keys have one form
    distributed_checkpoint: bool = False,
    **options: Any,
) -> None:
    """With the arguments of transformers' own."""
    options = {name: value for name, value in options.items() if name not in _IDLE}
    if unknown := set(options) - set(hub.OPTIONS):
        raise TypeError(f"an adapted model saves its adapter alone, and has no option {min(unknown)}")
    if options and not push_to_hub:
        raise ValueError(f"{min(options)} is given, which needs push_to_hub=True")
    unmet = {
        f"{variant=}": variant is not None,
        f"{save_peft_format=}": not save_peft_format,
        f"{distributed_checkpoint=}": distributed_checkpoint,
    }
    for option in filter(unmet.get, unmet):
        raise ValueError(f"an adapted model saves its adapter alone, in one form, and cannot take {option}")
    largest, folders = math.inf if max_shard_size is None else convert_file_size_to_int(max_shard_size), [""]
    _write(model, save_directory, None, is_main_process, state_dict, resumable=True)
    for name in [name for name in records(model) if name != model.adapter_record.name]:
        if state_dict is None or not any(map(is_sharded, model.modules())):  # only some ranks have a gathered state
            _write(model, Path(save_directory, name), name, is_main_process)
            folders.append(name)
    if is_main_process and Path(save_directory, files.WEIGHTS).stat().st_size > largest:
        warnings.warn(f"the adapter is larger than {max_shard_size=}, but is saved as one file", stacklevel=3)
    if push_to_hub and is_main_process and is_rank_0():
        hub.push(Path(save_directory), folders, token, **options)


def attach(model: nn.Module) -> None:
    """Make `save_pretrained` write the adapter. A Trainer then resumes from that, and expects no other key in it."""
    from peft_kernels.checkpoint import trl_reference  # which loads, and so imports this

    left_out = set(map(plain_key, base_state(model))).difference(_base_keys(ModelSpec(model))[0])
    patch_set.override(model, "save_pretrained", _save_pretrained, lasting=True)
    patch_set.override(model, "add_model_tags", trl_reference.add_model_tags, lasting=True)
    patch_set.set_lasting(model, **{hf_compat.NOT_SAVED: left_out})
