"""Our own configuration file. docs/checkpoints.md describes the format."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from peft_kernels.checkpoint import files, peft_format, preparation
from peft_kernels.checkpoint.files import CheckpointError
from peft_kernels.checkpoint.saved import Saved
from peft_kernels.methods import Primitive
from peft_kernels.models.tuners import TUNERS

FORMAT = 1
_FIELDS = {"name": str, "methods": list, "base": dict, "labels": dict, "tensors": list, "frozen": list, "files": list}


def _entry(method: Primitive) -> dict[str, Any]:
    """A reader that knows no DoRA refuses the field, so it is written only where it is set."""
    fields = {name: value for name, value in dataclasses.asdict(method).items() if (name, value) != ("dora", False)}
    return {"type": type(method).__name__, **fields}


def config_of(saved: Saved) -> dict[str, Any]:
    return {
        "format": FORMAT,
        "name": saved.name,
        "methods": [_entry(method) for method in saved.methods],
        "base": saved.base,
        "labels": saved.labels,
        "tensors": list(saved.tensors),
        "frozen": sorted(saved.frozen),
    } | preparation.config_of(saved)


def _methods(entries: Sequence[Any], path: Path) -> tuple[Primitive, ...]:
    kinds = {tuner.method.__name__: tuner.method for tuner in TUNERS}
    try:
        return tuple(kinds[entry["type"]](**{k: v for k, v in entry.items() if k != "type"}) for entry in entries)
    except (KeyError, TypeError, ValueError) as error:
        raise CheckpointError(f"{path} describes a method that is not valid: {error}") from error


def read(folder: Path, path: Path) -> Saved:
    config = files.read_json(path)
    version = config.get("format")
    if type(version) is int and version > FORMAT:
        raise CheckpointError(f"{path} has the newer format {version}, and this reads {FORMAT}; upgrade peft_kernels")
    for name, kind in {"format": int, **_FIELDS}.items():
        if type(config.get(name)) is not kind or (name == "format" and version != FORMAT):
            raise CheckpointError(f"{path} is damaged: its {name!r} is {config.get(name)!r}")
    if not config["methods"] and not config["tensors"]:  # a preparation alone
        tensors = {}
    elif files.WEIGHTS in config["files"]:
        tensors = files.read_tensors(folder, files.WEIGHTS)
    else:
        tensors = peft_format.with_our_keys(files.read_tensors(folder, files.PEFT_WEIGHTS), config["name"])
    others = config.get("others")  # a Trainer's checkpoint holds the model's other adapters too
    tensors = {key: tensor for key, tensor in tensors.items() if not (isinstance(others, list) and key in others)}
    if missing := [key for key in config["tensors"] if key not in tensors]:
        raise CheckpointError(f"{folder} is damaged: the tensor {missing[0]} is missing")
    if extra := set(tensors) - set(config["tensors"]):
        raise CheckpointError(f"{folder} is damaged: it has the unexpected tensor {min(extra)}")
    methods = _methods(config["methods"], path)
    saved = Saved(methods, config["name"], tensors, set(config["frozen"]), config["base"], config["labels"], True)
    preparation.read(folder, config, saved)
    return saved
