"""The folder that an export goes to: what it may replace, and writing it whole or not at all."""

import contextlib
import json
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

from peft_kernels import atomic
from peft_kernels.checkpoint import files
from peft_kernels.training.exporting.run import Run

RECORD, FORMAT = "export.json", 1


def _names(folder: Path) -> list[str]:
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*"))


def check_free(out: Path, run: Run, overwrite: bool) -> None:
    bases = (run.base, run.spec.model, run.folder / run.spec.model)  # a whole model's record names it from the run
    for what, path in ("the run", run.folder), *(("the base", base) for base in bases), ("the working directory", "."):
        if out.exists() and os.path.exists(path) and out.samefile(path):
            raise FileExistsError(f"{out} is {what}, which an export never replaces; name another folder")
    nearest = next(path for path in (out, *out.absolute().parents) if path.exists())
    if not nearest.is_dir():
        raise NotADirectoryError(f"{nearest} is a file, and an export is a folder; name another")
    if nearest != out or not any(out.iterdir()):
        return
    record = files.read_json(out / RECORD) if (out / RECORD).is_file() else {}
    if record.get("format") != FORMAT or not isinstance(record.get("files"), list):
        raise FileExistsError(f"{out} is not empty, and is no earlier export; name another folder")
    if not overwrite:
        raise FileExistsError(f"{out} holds an export already; name another folder, or pass --overwrite")
    for name in (name for name in _names(out) if name not in (RECORD, *record["files"])):
        raise FileExistsError(f"{out} holds {name}, which no export wrote; move it, or name another folder")


def _reason(error: Exception) -> str | None:
    """Of a failed write. safetensors and tokenizers give the system's error only as text, as Rust words it."""
    if found := re.search(r"\(os error (\d+)\)", str(error)):
        return os.strerror(int(found[1]))
    return (error.strerror or str(error)) if isinstance(error, OSError) else None


@contextlib.contextmanager
def writing(out: Path, to: str) -> Iterator[Path]:
    """Gives an empty folder, which takes the place of `out` unless the block raises."""
    made = [parent for parent in out.absolute().parents if not parent.exists()]
    try:
        with atomic.replacing(out) as new:
            new.mkdir()
            yield new
            record = {"format": FORMAT, "to": to, "files": _names(new)}
            (new / RECORD).write_text(json.dumps(record, indent=1) + "\n", encoding="utf-8")
            for path in new.glob("*.safetensors"):  # the library makes a file for its owner alone
                shutil.copymode(new / RECORD, path)
    except Exception as error:
        if isinstance(error, FileExistsError) or (reason := _reason(error)) is None:
            raise
        raise OSError(f"cannot write {out}: {reason}; make room, or name another folder") from error
    finally:
        for parent in made:
            with contextlib.suppress(OSError):  # it holds the export
                parent.rmdir()
