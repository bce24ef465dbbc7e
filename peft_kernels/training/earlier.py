"""`--from-adapter`: starting a run from an earlier one's result."""

import dataclasses
from pathlib import Path
from typing import Any

from peft_kernels import api
from peft_kernels.checkpoint import files
from peft_kernels.training import scaling
from peft_kernels.training.data import Data
from peft_kernels.training.examples import Say
from peft_kernels.training.folder import Folder
from peft_kernels.training.recipes import recipe_of
from peft_kernels.training.settings import Settings, Source
from peft_kernels.training.spec import Spec


class Earlier:
    def __init__(self, path: str) -> None:
        self.folder = Folder(Path(path))
        self.spec, self.method = self.folder.spec(), self.folder.record()["settings"]["method"]
        self.keeps_head = True
        if files.holds_whole_model(self.folder.path):
            raise ValueError(f"{path} holds a whole model, and no adapter; give it as --model")

    def completed(self, settings: Settings) -> Settings:
        """With its base and the base's precision, its method, and the form of its rows."""
        tasks = len(self.spec.tasks)
        if settings.method is not None and recipe_of(settings.method, tasks) != recipe_of(self.method, tasks):
            raise ValueError(f"method is {settings.method!r}, and from_adapter brings {self.method!r}; leave it out")
        if self.spec.gated and [task.name for task in settings.tasks] != [task.name for task in self.spec.tasks]:
            raise ValueError("the gates of from_adapter go by its tasks; give the same ones, in the same order")
        if not settings.model and Path(self.spec.model).is_absolute() and not Path(self.spec.model).is_dir():
            raise ValueError(f"the base is no longer at {self.spec.model}; say where it is with --model")
        return dataclasses.replace(
            settings, model=settings.model or self.spec.model, method=self.method,
            quantize=settings.quantize or self.spec.quantize,
            task=settings.task or (self.spec.kind if self.spec.kind in ("chat", "seq2seq") else None),
            tasks=[self._in_its_form(source, settings) for source in settings.tasks],
            max_length=settings.max_length or self.spec.max_length,
        )  # fmt: skip

    def _in_its_form(self, source: Source, settings: Settings) -> Source:
        """With the prefix and the separator of the earlier task of that name, or of the only one."""
        only = len(self.spec.tasks) == len(settings.tasks) == 1
        if (old := next((task for task in self.spec.tasks if only or task.name == source.name), None)) is None:
            return source
        separator = source.label_separator or (old.separator if settings.task in (None, "multilabel") else None)
        prefix = old.prefix or None if source.prefix is None else source.prefix
        return dataclasses.replace(source, prefix=prefix, label_separator=separator)

    def hand_on_labels(self, data: Data, say: Say) -> None:
        """The head goes on where it has all the labels, and then keeps those that the new rows lack."""
        pairs = list(zip(data.tasks, self.spec.tasks, strict=False))
        fits = data.kind == "regression" or all(set(new.labels) <= set(old.labels) for new, old in pairs)
        names, old_names = [task.name for task in data.tasks], [task.name for task in self.spec.tasks]
        same = data.kind == self.spec.kind and (names == old_names or len(names) == len(old_names) == 1)
        self.keeps_head = (same and fits) or (self.spec.writes and not data.tasks[0].labels)
        if not self.keeps_head:
            say(f"{self.folder.path} has other labels or another task, so its adapter goes on with a new head")
        for new, old in pairs if self.keeps_head and data.kind != "regression" else ():
            new.labels = old.labels

    def load(self, model: Any, spec: Spec) -> Any:
        model = api.load(model, self.folder.path, head=self.keeps_head, fused_loss=spec.writes)
        if spec.kind == "regression" and self.keeps_head:
            scaling.unfold(model, spec, self.spec.tasks)
        return model
