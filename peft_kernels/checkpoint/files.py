"""A checkpoint's files: reading them without running anything, and replacing several as one.

New files are written into a hidden folder, whose renaming to PENDING is the moment at which they become the
checkpoint. They are then moved into place one by one, and a reader takes those that are still pending from there.
"""

import contextlib
import filecmp
import json
import os
import pickle
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import filelock
import safetensors
import safetensors.torch
import torch
import torch.distributed as dist
from torch import Tensor

from peft_kernels import atomic

CONFIG = "peft_kernels.json"
WEIGHTS = "model.safetensors"  # the name that a Trainer resumes from
PEFT_CONFIG, PEFT_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
MODEL_CONFIG, RUN = "config.json", "run.json"  # transformers', and the record of a `train` run
ROWS, TOKENIZER = "vocabulary.safetensors", ("tokenizer.json", "tokenizer_config.json")
_OTHER_WEIGHTS = (f"{WEIGHTS}.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json", "adapter_model.bin")
PENDING, _LOCK = ".peft_kernels_pending", ".peft_kernels_lock"

Folder = str | os.PathLike[str]
Tensors = dict[str, Tensor]


class CheckpointError(ValueError):
    """A checkpoint is damaged, is of an unknown kind, or does not belong to the model."""


def find(folder: Path, *names: str) -> Path | None:
    """The first of these files that the checkpoint has."""
    return next((path for name in names for path in (folder / PENDING / name, folder / name) if path.is_file()), None)


def need(folder: Path, *names: str) -> Path:
    if (path := find(folder, *names)) is None:
        raise CheckpointError(f"{folder} has no {' or '.join(names)}")
    return path


def read_json(path: Path, kind: type = dict) -> Any:
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{path} is damaged: it is not valid JSON ({error})") from error
    if not isinstance(content, kind):
        wanted = "an object" if kind is dict else "an array"
        raise CheckpointError(f"{path} is damaged: it holds a {type(content).__name__}, not {wanted}")
    return content


def read_tensors(folder: Path, *names: str) -> Tensors:
    path = need(folder, *names)
    try:
        if path.suffix == ".safetensors":
            return safetensors.torch.load_file(path)
        tensors = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise CheckpointError(f"{path} is damaged or holds more than tensors, and no code from it is run") from error
    except (safetensors.SafetensorError, RuntimeError, EOFError, OSError, KeyError, IndexError) as error:
        raise CheckpointError(f"{path} is truncated or damaged: {error}") from error
    if not isinstance(tensors, dict) or not all(type(k) is str and isinstance(t, Tensor) for k, t in tensors.items()):
        raise CheckpointError(f"{path} is no dictionary of tensors")
    return dict(tensors)


def own_config(folder: Path) -> Path | None:
    """Ours, unless peft has saved into the folder since. It alone writes its version."""
    ours, theirs = find(folder, CONFIG), find(folder, PEFT_CONFIG)
    if ours is not None and ours.parent == folder and theirs is not None and "peft_version" in read_json(theirs):
        return None
    return ours


def holds_whole_model(folder: Path) -> bool:
    """A model's configuration alone does not say so: a script may save it beside an adapter."""
    if not (folder / MODEL_CONFIG).exists():
        return False
    if (path := own_config(folder)) is None:
        return find(folder, PEFT_CONFIG) is None
    config = read_json(path)
    if (weights := find(folder, WEIGHTS)) is None:
        return False
    try:
        with safetensors.safe_open(weights, "pt") as file:
            return set(file.keys()) != {*(config.get("tensors") or ()), *(config.get("others") or ())}
    except safetensors.SafetensorError:
        return True  # nothing shows that it is ours


def _refuse_foreign(folder: Path) -> None:
    """A save may replace what an earlier save of ours wrote, and nothing else."""
    config = own_config(folder)
    ours = set() if config is None else set(read_json(config).get("files") or ())
    if holds_whole_model(folder):  # it was saved over the adapter
        ours.discard(WEIGHTS)
    for name in (WEIGHTS, PEFT_WEIGHTS, PEFT_CONFIG, *_OTHER_WEIGHTS):
        if name not in ours and (folder / name).exists():
            raise FileExistsError(f"{folder} holds a {name} that is no adapter of ours; save to another folder")


def _move_pending(folder: Path) -> None:
    """The configuration goes last, so what is left to do can be read from it after a kill."""
    pending = folder / PENDING
    if (pending / CONFIG).exists():
        kept = read_json(pending / CONFIG)["files"]
        earlier = read_json(folder / CONFIG).get("files") or () if (folder / CONFIG).exists() else ()
        for name in (WEIGHTS, PEFT_WEIGHTS, PEFT_CONFIG, ROWS, *TOKENIZER):
            if (pending / name).exists():
                os.replace(pending / name, folder / name)
            elif name not in kept and name in earlier:
                (folder / name).unlink(missing_ok=True)
        os.replace(pending / CONFIG, folder / CONFIG)
        atomic.flush(folder)
    if pending.exists():
        pending.rmdir()


def _in_turn(folder: Path) -> contextlib.AbstractContextManager[object]:
    """Any of a job's ranks may save, to one folder or to several.

    A lease needs no `flock`, which a cluster's file system may lack, and it runs out if its holder is killed.
    """
    if not (dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1):
        return contextlib.nullcontext()
    return filelock.SoftFileLease(folder / _LOCK)


def names_in(folder: Path) -> list[str]:
    """Of the files that our last save there wrote."""
    return [CONFIG, *read_json(need(folder, CONFIG))["files"]]


def write(folder: Path, config: Mapping[str, Any], files: Mapping[str, Any]) -> None:
    """`files` holds tensors, JSON or bytes by file name. The folder's other files stay."""
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"{folder} is a file; a checkpoint is a folder")
    folder.mkdir(parents=True, exist_ok=True)
    with _in_turn(folder):
        _replace(folder, config, files)


def _replace(folder: Path, config: Mapping[str, Any], files: Mapping[str, Any]) -> None:
    _move_pending(folder)
    _refuse_foreign(folder)
    for abandoned in folder.glob(f"{atomic.STAGING}*"):
        shutil.rmtree(abandoned)
    with atomic.replacing(folder / PENDING) as new:
        new.mkdir()
        for name, content in {CONFIG: {**config, "files": list(files)}, **files}.items():
            if isinstance(content, bytes):
                (new / name).write_bytes(content)
            elif name.endswith(".json"):
                (new / name).write_text(json.dumps(content, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")
            else:
                safetensors.torch.save_file(content, new / name, {"format": "pt"})
                shutil.copymode(new / CONFIG, new / name)  # safetensors makes a file for its owner alone
        if not any(filecmp.cmpfiles(new, folder, [CONFIG, *files], shallow=False)[1:]):
            shutil.rmtree(new)  # another rank has written the same, and may be reading it by now
    _move_pending(folder)
