"""`save`, and the `save_pretrained` through which a Trainer writes an adapted model's checkpoints."""

import contextlib
import functools
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from peft_kernels.checkpoint import base_model, files, own_format, peft_format, preparation
from peft_kernels.checkpoint.files import Folder
from peft_kernels.checkpoint.saved import Saved
from peft_kernels.models import noising, own_heads, roster, vocabulary
from peft_kernels.models.anatomy import Anatomy
from peft_kernels.models.changes import HELD
from peft_kernels.models.fusing import check_module, peft_models
from peft_kernels.models.record import Named, adapted_models, added_parameters
from peft_kernels.models.swapping import is_sharded
from peft_kernels.models.wrappers import gathered, plain_key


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


def head_keys(anatomy: Anatomy) -> set[str]:
    head = {parameter for module in anatomy.task_head() for parameter in module.parameters(recurse=False)}
    return {plain_key(key) for key, parameter in anatomy.model.named_parameters() if parameter in head}


def _pooler_keys(model: Any) -> dict[str, bool]:
    """With whether each came from the base's checkpoint. A pooler that did not was drawn at random."""
    added = added_parameters(model)
    found = ((plain_key(key), parameter) for key, parameter in model.named_parameters() if parameter not in added)
    return {key: getattr(p, "_is_hf_initialized", False) for key, p in found if own_heads.is_pooler(key)}


def _added_keys(model: Any, everyones: bool = False) -> list[str]:
    """The active adapter's, or everyone's."""
    nameds = ((path, module) for path, module in model.named_modules() if isinstance(module, Named))
    own = ((path, name, m) for path, named in nameds for name, m in named.items() if everyones or name == named._active)
    return [plain_key(f"{path}.{name}.{key}") for path, name, module in own for key in module.state_dict()]


def _keys(anatomy: Anatomy) -> tuple[list[str], set[str]]:
    """Those to save, and those of them that belong to the base model and do not train."""
    model, record = anatomy.model, anatomy.model.adapter_record
    added, spare = _added_keys(model), set(_added_keys(model, everyones=True))
    learning = (key for key, p in model.named_parameters() if p.requires_grad or record.trains_backbone)
    trained = head_keys(anatomy).union(map(plain_key, (*learning, *vocabulary.trained_rows(model))))
    frozen = {*record.changed, *(key for key, pretrained in _pooler_keys(model).items() if not pretrained)} - trained
    if record.trains_backbone:
        frozen = {plain_key(key) for key, p in model.named_parameters() if not p.requires_grad} & set(record.frozen)
    return [*added, *sorted((trained | frozen) - spare)], frozen - spare


def _saved(anatomy: Anatomy, state: Mapping[str, Tensor], tensors: files.Tensors, **fields: Any) -> Saved:
    model, base = anatomy.model, base_model.describe(anatomy, state, tensors)
    fields |= {"noises": noising.noises(model), "vocabulary": vocabulary.of(model)}
    return Saved(tensors=tensors, base=base, rows=preparation.rows_of(model, state, tensors), **fields)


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
    saved = _saved(Anatomy(model), state, {}, methods=(), name="default")
    if writes:
        files.write(Path(folder), own_format.config_of(saved), preparation.files_of(saved))


def _write(model: Any, folder: Folder, state: Mapping[str, Tensor] | None, writes: bool, resumable: bool) -> None:
    anatomy, config = Anatomy(model), model.config
    state = {plain_key(key): tensor for key, tensor in (model.state_dict() if state is None else state).items()}
    keys, frozen = _keys(anatomy)
    if not set(model.modules()).issuperset(addition.module for addition in model.adapter_record.additions):
        raise ValueError(
            "a layer was replaced after adapt, and its part of the adapter with it; resize the embeddings or swap "
            "layers before adapting"
        )
    for key in keys:
        if key not in state or state[key].is_meta or not state[key].numel():
            raise ValueError(f"there is nothing to save for {key}: it is on the meta device, or sharded out of reach")
    tensors = {key: gathered(state[key]).detach().cpu().contiguous() for key in keys}
    spare = [key for key in _added_keys(model, everyones=True) if resumable and key not in tensors]
    others = {key: gathered(state[key]).detach().cpu().contiguous() for key in spare}  # for a Trainer to resume from
    labels = {"id2label": config.id2label, "problem_type": config.problem_type} if anatomy.task_head() else {}
    record = model.adapter_record
    saved = _saved(anatomy, state, tensors, methods=record.methods, name=record.name, frozen=frozen, labels=labels)
    if writes:
        content = peft_format.export(anatomy, saved, head_keys(anatomy) | set(_pooler_keys(model))) or {}
        if resumable or len(content.get(files.PEFT_WEIGHTS, ())) != len(tensors):  # peft has no learned scale
            content[files.WEIGHTS] = tensors | others
        content |= preparation.files_of(saved)
        files.write(Path(folder), own_format.config_of(saved) | ({"others": list(others)} if others else {}), content)


@contextlib.contextmanager
def _switched(model: Any, name: str | None) -> Iterator[None]:
    before = model.adapter_record.name
    roster.switch(model, before if name is None else name)
    try:
        yield
    finally:
        roster.switch(model, before)


def save(model: nn.Module, folder: Folder, name: str | None = None) -> None:
    """Write what was trained, and nothing else. A kill in the middle leaves a whole checkpoint, the old or the new.

    The model may be compiled, or under DDP or FSDP2. Rank 0 writes; under FSDP2 every rank has to make the call.

    Args:
        name: of the adapter; by default the active one.
    """
    check_module(model)
    writes = not dist.is_available() or not dist.is_initialized() or dist.get_rank() == 0
    inner = noising.unwrapped(model)
    if name is None and vocabulary.of(inner) and not adapted_models(model) and not peft_models(model):
        _write_vocabulary(inner, folder, writes)
    else:
        with _switched(adapted := the_adapted(model, "save", "save_pretrained"), name):
            _write(adapted, folder, None, writes, False)
    if any(hasattr(parameter, "full_tensor") for parameter in model.parameters()):
        dist.barrier()


def _save_pretrained(
    model: Any,
    save_directory: Folder,
    is_main_process: bool = True,
    state_dict: Mapping[str, Tensor] | None = None,
    **options: Any,
) -> None:
    if unknown := set(options) - {"safe_serialization", "save_function"}:  # those do nothing in transformers either
        raise TypeError(f"an adapted model saves its adapter alone, and has no option {min(unknown)}")
    _write(model, save_directory, state_dict, is_main_process, resumable=True)
    for name in (name for name in roster.records(model) if name != model.adapter_record.name):
        if state_dict is None or not any(map(is_sharded, model.modules())):  # only some ranks have a gathered state
            with _switched(model, name):
                _write(model, Path(save_directory, name), None, is_main_process, resumable=False)


def attach(model: Any) -> None:
    """Make `save_pretrained` write the adapter. A Trainer then resumes from that, and expects no other key in it."""
    left_out = set(model.state_dict()).difference(_keys(Anatomy(model))[0], _added_keys(model, everyones=True))
    saver = functools.partial(_save_pretrained, model)
    HELD.change(model, save_pretrained=saver, _keys_to_ignore_on_save=left_out)
