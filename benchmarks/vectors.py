"""Times read_vectors and gensim's load_word2vec_format on generated files, with their peak memory. Linux only.

    python benchmarks/vectors.py [--rows 1000000]

Each reader has a process of its own, and its memory is counted above that after its imports. A file, up to 3 kB a row,
is written to the temporary folder and read from the page cache. It needs gensim.
"""

import argparse
import multiprocessing
import re
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

DIM = 300
READERS = ("bytes only", "peft_kernels", "gensim")


def write(path: Path, rows: int, binary: bool) -> None:
    vectors = np.random.default_rng(0).normal(0, 0.3, (1000, DIM)).astype("<f4")
    values = [row.tobytes() if binary else " ".join(f"{value:.6f}" for value in row).encode() for row in vectors]
    with path.open("wb") as file:
        file.write(b"%d %d\n" % (rows, DIM))
        file.writelines(b"word%d %s\n" % (row, values[row % len(values)]) for row in range(rows))


def read_bytes(path: Path) -> None:
    with path.open("rb") as file:
        while file.read(1 << 20):
            pass


def imported(reader: str, binary: bool) -> Callable[[Path], Any]:
    if reader == "peft_kernels":
        from peft_kernels.prepare.vectors import read_vectors

        return read_vectors
    if reader == "gensim":
        from gensim.models import KeyedVectors

        return partial(KeyedVectors.load_word2vec_format, binary=binary)
    return read_bytes


def memory(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def measure(reader: str, path: Path, rows: int, binary: bool) -> tuple[float, int]:
    read = imported(reader, binary)
    before, start = memory("VmRSS"), time.perf_counter()
    result = read(path)
    seconds, peak = time.perf_counter() - start, memory("VmHWM") - before
    assert result is None or result.vectors.shape == (rows, DIM)
    return seconds, peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, default=1_000_000)
    if (rows := parser.parse_args().rows) < 1:
        parser.error(f"--rows is {rows}; it must be positive")
    print(f"{rows:,} x {DIM} float32: the array has {rows * DIM * 4 / 1e6:,.0f} MB\n")
    print("| Form | File, MB | Reader | Seconds | Peak, MB |\n|---|--:|---|--:|--:|")
    for form in ("binary", "text"):
        with tempfile.TemporaryDirectory() as folder:
            write(path := Path(folder, form), rows, form == "binary")
            size = path.stat().st_size
            for reader in READERS:
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                    seconds, peak = process.submit(measure, reader, path, rows, form == "binary").result()
                print(f"| {form} | {size / 1e6:,.0f} | {reader} | {seconds:.2f} | {peak / 1e6:,.0f} |", flush=True)


if __name__ == "__main__":
    main()
