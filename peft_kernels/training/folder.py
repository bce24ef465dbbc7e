"""A run's output folder: what it may replace, its one checkpoint, and its record. docs/training.md has the formats."""

import contextlib
import dataclasses
import fcntl
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
from torch import Tensor

from peft_kernels import atomic
from peft_kernels.checkpoint import files
from peft_kernels.checkpoint.files import CheckpointError
from peft_kernels.training.spec import Spec, TaskSpec

FORMAT = 1
RECORD, CHECKPOINT, CARD, PLOT = files.RUN, "checkpoint.safetensors", "README.md", "loss.png"
WHOLE_MODEL = files.MODEL_CONFIG
_RESULT = (  # the record first: without it, the rest is no result
    RECORD, CARD, PLOT, WHOLE_MODEL, "generation_config.json", "chat_template.jinja", files.CONFIG, files.WEIGHTS,
    files.PEFT_CONFIG, files.PEFT_WEIGHTS, files.ROWS, *files.TOKENIZER,
)  # fmt: skip


def _checked(content: Any, path: Path) -> dict[str, Any]:
    version = content.get("format") if isinstance(content, dict) else None
    if type(version) is int and version > FORMAT:
        raise CheckpointError(f"{path} has the newer format {version}, and this reads {FORMAT}; upgrade peft_kernels")
    if version != FORMAT or not isinstance(content.get("settings"), dict):
        raise CheckpointError(f"{path} is damaged, or was not written by peft-kernels train")
    return content


@contextlib.contextmanager
def _replacing(path: Path) -> Iterator[Path]:
    path.parent.mkdir(parents=True, exist_ok=True)
    yield (partial := path.with_name(f".{path.name}.partial"))
    atomic.flush(partial)
    os.replace(partial, path)


@dataclasses.dataclass(frozen=True)
class Folder:
    path: Path

    def has(self, name: str) -> bool:
        return (self.path / name).exists()

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """Against a second run at the same time. The lock ends with the process, however that ends."""
        nearest = next(path for path in (self.path, *self.path.absolute().parents) if path.exists())
        if not nearest.is_dir() or not os.access(nearest, os.W_OK):
            raise ValueError(f"cannot write {self.path}: {nearest} is no folder, or is read-only")
        self.path.mkdir(parents=True, exist_ok=True)
        handle = os.open(self.path, os.O_RDONLY)
        try:
            fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(handle)
            raise FileExistsError(f"another run is writing to {self.path}; name another folder") from None
        except OSError:  # some network file systems lock no folders
            pass
        try:
            yield
        finally:
            if nearest != self.path and not any(self.path.iterdir()):
                self.path.rmdir()
            os.close(handle)

    def check_free(self, resume: bool, overwrite: bool) -> None:
        self.earlier()  # a file of that name that is not ours must not pass for a run
        if self.has(CHECKPOINT) and not (resume or overwrite):
            raise FileExistsError(f"{self.path} holds an unfinished run; pass --resume, or --overwrite to start again")
        if self.has(RECORD) and not (resume or overwrite):
            raise FileExistsError(f"{self.path} holds a result already; name another folder, or pass --overwrite")
        if not self.has(CHECKPOINT) and not self.has(RECORD):
            for name in filter(self.has, _RESULT):
                raise FileExistsError(f"{self.path} holds a {name} that no run wrote; name another folder")

    def earlier(self) -> dict[str, Any] | None:
        """What the checkpoint says of its run, or else the record of a finished one."""
        if not self.has(CHECKPOINT):
            return self.record() if self.has(RECORD) else None
        try:
            with safetensors.safe_open(path := self.path / CHECKPOINT, "pt") as file:
                content = json.loads(file.metadata()["run"])
        except (safetensors.SafetensorError, KeyError, TypeError, ValueError) as error:
            raise CheckpointError(
                f"{path} is damaged or was not written by train ({error}); remove it first"
            ) from error
        return _checked(content, path)

    def write_checkpoint(self, run: dict[str, Any], tensors: dict[str, Tensor]) -> None:
        with _replacing(self.path / CHECKPOINT) as partial:
            safetensors.torch.save_file(tensors, partial, {"run": json.dumps({"format": FORMAT, **run})})

    def clear_result(self) -> None:
        """Only while there is a checkpoint, which marks the files as ours and can make them again."""
        for name in _RESULT:
            (self.path / name).unlink(missing_ok=True)

    def finish(self, spec: Spec, run: dict[str, Any]) -> None:
        with _replacing(self.path / RECORD) as partial:
            content = {"format": FORMAT, "spec": dataclasses.asdict(spec), **run}
            partial.write_text(json.dumps(content, indent=1) + "\n", encoding="utf-8")
        (self.path / CHECKPOINT).unlink()

    def record(self) -> dict[str, Any]:
        if not self.has(RECORD):
            hint = (
                "its run is unfinished; end it with train --resume" if self.has(CHECKPOINT) else f"it has no {RECORD}"
            )
            raise CheckpointError(f"{self.path} is no result of peft-kernels train: {hint}")
        return _checked(files.read_json(self.path / RECORD), self.path / RECORD)

    def spec(self) -> Spec:
        record = self.record()
        try:
            return Spec(**record["spec"] | {"tasks": [TaskSpec(**task) for task in record["spec"]["tasks"]]})
        except (KeyError, TypeError) as error:
            raise CheckpointError(f"{self.path / RECORD} is damaged: {error!r}") from error
