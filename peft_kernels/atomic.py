"""Writing a file or a folder that appears whole or not at all."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

STAGING = ".peft_kernels_writing_"  # begins the name of a hidden folder, which a kill may leave behind


def flush(path: Path) -> None:
    if os.name == "posix" or path.is_file():
        descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a path beside it at which to write a file or a folder. On success that takes its place, if it was written.

    A link stays one, and a file keeps its permissions. A folder that is there already is moved aside first.
    """
    target = Path(os.path.realpath(path))
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=STAGING, dir=target.parent) as staging:
        yield (new := Path(staging, target.name))
        if not new.exists():
            return
        for written in (*new.rglob("*"), new):
            flush(written)
        if target.is_dir() and new.is_dir():
            os.replace(target, f"{new}.old")
        elif target.exists():
            shutil.copymode(target, new)
        os.replace(new, target)
    flush(target.parent)
