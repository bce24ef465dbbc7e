"""The run that is exported: what its files say, and its model."""

import functools
import os
from pathlib import Path
from typing import Any

import torch
import transformers as hf

from peft_kernels import api
from peft_kernels.checkpoint import files, origin
from peft_kernels.training.folder import Folder
from peft_kernels.training.predictor import Predictor
from peft_kernels.training.settings import is_relative, name_of_folder
from peft_kernels.training.spec import load_base

DTYPE = "float32"  # in which merging loses nothing, and a check can tell a small update from rounding


class Run:
    """`model` names the base where it has moved. No weight is read before `load`."""

    def __init__(self, folder: Path, model: str | None = None) -> None:
        self.folder, self.moved, self.spec = folder, model, Folder(folder).spec()
        self.base = model or self.spec.model
        self.is_whole = files.holds_whole_model(folder)
        self.adapter = {} if self.is_whole else files.read_json(files.need(folder, files.CONFIG))

    @property
    def methods(self) -> list[dict[str, Any]]:
        return list(self.adapter.get("methods", ()))

    @property
    def is_local(self) -> bool:
        return os.path.isabs(self.base) or is_relative(self.base) or os.path.isdir(self.base)

    @property
    def base_name(self) -> str:
        """For a file that may be published."""
        return name_of_folder(self.base) if self.is_local else self.base

    @functools.cached_property
    def skeleton(self) -> Any:
        """The base's modules, from its configuration alone."""
        config = hf.AutoConfig.from_pretrained(self.base, trust_remote_code=False)
        if (kind := origin.class_named(name := self.adapter["base"]["class"])) is None:
            raise files.CheckpointError(f"{self.folder} is for the class {name!r}, which is no model of transformers")
        with torch.device("meta"):
            return kind(config)

    def load(self) -> Predictor:
        """On the CPU, with a 4-bit base's rounded weights in float32: its own kernels may compute in bfloat16."""
        predictor = Predictor(self.folder, self.spec, model=self.moved, dtype=DTYPE)
        if self.spec.quantize:
            del predictor.model
            base = load_base(self.spec, self.base, predictor.codecs[0].tokenizer, DTYPE, dequantised=True)
            predictor.model = api.load(base, self.folder).eval()
        predictor.model.cpu()
        return predictor


def is_lora(method: dict[str, Any]) -> bool:
    return method.get("form") == "lora"


def name_of(method: dict[str, Any]) -> str:
    names = {
        "prefix": "a prefix",
        "adapter": "bottleneck adapters",
        "Prompt": "a prompt",
        "HyperGrid": "HyperGrid's gates",
    }
    kind = str(method.get("form") or method.get("type"))
    return names.get(kind, kind)


def offset_refusal(run: Run) -> str | None:
    """For a format that holds the model's own modules and no more."""
    if any(task.offset for task in run.spec.tasks):
        return "its head cannot hold the labels' mean, since it has no bias or they lie too far from 0"
    return None
