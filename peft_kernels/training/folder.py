"""A run's output folder: what it may replace, its checkpoint, and its record. docs/checkpoints.md has the formats."""

import contextlib
import dataclasses
import hashlib
import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock
import safetensors
import safetensors.torch
from torch import Tensor

from peft_kernels import atomic
from peft_kernels.checkpoint import files, origin
from peft_kernels.checkpoint.files import CheckpointError
from peft_kernels.training import digests, settings
from peft_kernels.training.spec import Spec, TaskSpec

FORMAT = 2
RECORD, CHECKPOINT, CARD, PLOT = files.RUN, "checkpoint.safetensors", "README.md", "loss.png"
WHOLE_MODEL, CONFUSION = files.MODEL_CONFIG, "confusion.png"
_LOCK, _NEW_RESULT = ".peft_kernels_run_lock", ".peft_kernels_result"
_RESULT = (  # the record first: without it, the rest is no result
    RECORD, CARD, PLOT, CONFUSION, WHOLE_MODEL, "generation_config.json", "chat_template.jinja", files.CONFIG,
    files.WEIGHTS, files.PEFT_CONFIG, files.PEFT_WEIGHTS, files.ROWS, *files.TOKENIZER,
)  # fmt: skip


class WriteError(OSError):
    """The run's own files cannot be written, as on a full disk."""


def _checked(content: Any, path: Path) -> dict[str, Any]:
    version = content.get("format") if isinstance(content, dict) else None
    if type(version) is int and version > FORMAT:
        raise CheckpointError(f"{path} has the newer format {version}, and this reads {FORMAT}; upgrade peft_kernels")
    if version not in (1, FORMAT) or not isinstance(content.get("settings"), dict):
        raise CheckpointError(f"{path} is damaged, or was not written by peft-kernels train")
    return content


def _sha256(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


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
        try:
            (lock := filelock.FileLock(self.path / _LOCK)).acquire(blocking=False)
        except filelock.Timeout:
            raise FileExistsError(f"another run is writing to {self.path}; name another folder") from None
        try:
            self._tidy()
            yield
        finally:
            self._tidy()
            with contextlib.suppress(OSError):  # Windows removes it on release instead
                (self.path / _LOCK).unlink()
            lock.release()
            if nearest != self.path and not any(self.path.iterdir()):
                self.path.rmdir()

    def _tidy(self) -> None:
        """Of what a run that failed or was killed had begun to write."""
        for left in (self.new_result, *self.path.glob(f"{atomic.STAGING}*")):
            shutil.rmtree(left, ignore_errors=True)

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        """safetensors and tokenizers report the system's errors in classes of their own."""
        try:
            yield
        except WriteError:
            raise
        except Exception as error:
            if not (isinstance(error, OSError) and error.errno) and "os error" not in str(error).lower():
                raise
            raise WriteError(f"cannot write to {self.path}: {getattr(error, 'strerror', None) or error}") from error

    def check_free(self, resume: bool, overwrite: bool) -> None:
        self.earlier()  # a file of that name that is not ours must not pass for a run
        if self.has(CHECKPOINT) and not (resume or overwrite):
            raise FileExistsError(f"{self.path} holds an unfinished run; pass --resume, or --overwrite to start again")
        if self.has(RECORD) and not (resume or overwrite):
            raise FileExistsError(f"{self.path} holds a result already; name another folder, or pass --overwrite")
        if not self.has(CHECKPOINT) and not self.has(RECORD):
            for name in filter(self.has, _RESULT):
                raise FileExistsError(f"{self.path} holds a {name} that no run wrote; name another folder")

    def _metadata(self) -> tuple[dict[str, Any], bool]:
        """The checkpoint's record, and whether that is what was saved, as far as its format tells."""
        try:
            with safetensors.safe_open(path := self.path / CHECKPOINT, "pt") as file:
                metadata = file.metadata()
            content = json.loads(metadata["run"])
        except (safetensors.SafetensorError, KeyError, TypeError, ValueError) as error:
            raise CheckpointError(
                f"{path} is damaged or was not written by train ({error}); remove it first"
            ) from error
        unsigned = _checked(content, path)["format"] == 1 and "sha256" not in metadata
        return content, unsigned or metadata.get("sha256") == _sha256(metadata["run"])

    def earlier(self) -> dict[str, Any] | None:
        """What the checkpoint says of its run, with absolute paths, or else the record of a finished one."""
        if not self.has(CHECKPOINT):
            return self.record() if self.has(RECORD) else None
        if (run := self._metadata()[0])["format"] > 1:
            run["settings"] = settings.anchored(run["settings"], self.path.resolve())
        return run

    def check_checkpoint(self, tensors: dict[str, Tensor] | None = None) -> None:
        """Its record, and any `tensors` that were read from it."""
        run, whole = self._metadata()
        if not whole or (tensors is not None and run["format"] > 1 and run["tensors"] != digests.of_tensors(tensors)):
            raise CheckpointError(
                f"{self.path / CHECKPOINT} is damaged: it is not what was saved; pass --overwrite to start again"
            )

    def write_checkpoint(self, run: dict[str, Any], tensors: dict[str, Tensor]) -> None:
        own = {"settings": settings.relative(run["settings"], self.path), "tensors": digests.of_tensors(tensors)}
        text = json.dumps({"format": FORMAT, **run, **own})
        with self.writing(), atomic.replacing(self.path / CHECKPOINT) as new:
            safetensors.torch.save_file(tensors, new, {"run": text, "sha256": _sha256(text)})

    @property
    def new_result(self) -> Path:
        """Where a result is written and scored, while an earlier one stays as it is."""
        return self.path / _NEW_RESULT

    def finish(self, spec: Spec, run: dict[str, Any]) -> None:
        """The checkpoint goes last, so after a kill on the way it makes the result again."""
        about = dataclasses.asdict(spec) | settings.relative({"model": spec.model}, self.path)
        content = {"format": FORMAT, "spec": about, **run, "settings": settings.relative(run["settings"], None)}
        with self.writing():
            (self.new_result / RECORD).write_text(json.dumps(content, indent=1) + "\n", encoding="utf-8")
            for path in self.new_result.rglob("*"):
                atomic.flush(path)
            for name in _RESULT:
                (self.path / name).unlink(missing_ok=True)
            for path in sorted(self.new_result.iterdir(), key=lambda path: path.name == RECORD):
                with atomic.replacing(self.path / path.name) as new:
                    path.rename(new)
        (self.path / CHECKPOINT).unlink(missing_ok=True)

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
            spec = Spec(**record["spec"] | {"tasks": [TaskSpec(**task) for task in record["spec"]["tasks"]]})
        except (KeyError, TypeError) as error:
            raise CheckpointError(f"{self.path / RECORD} is damaged: {error!r}") from error
        if settings.is_relative(spec.model) and not files.holds_whole_model(self.path):
            name = origin.read(self.path, head=False).name or spec.model
            spec.model = name if Path(name, WHOLE_MODEL).is_file() else os.path.realpath(self.path / spec.model)
        return spec
