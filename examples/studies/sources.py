"""The studies' data sets, as files for `train`. docs/choosing.md says where each comes from."""

import csv
import json
import random
from collections.abc import Callable
from pathlib import Path
from typing import Any

from peft_kernels import atomic
from peft_kernels.training.settings import Source

Rows = list[dict[str, Any]]
_BANKING_DEV = 1500


def _table(path: Path, **options: Any) -> Rows:
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file, delimiter="\t" if path.suffix == ".tsv" else ",", **options))


def _shuffled(rows: Rows) -> Rows:
    return random.Random(0).sample(rows, len(rows))


def _banking(data: Path, split: str) -> tuple[Rows, Rows]:
    """Casanueva et al. 2020. It has no development set, so that is cut from the training set."""
    train, test = (
        [{"text": row["text"], "label": row["category"]} for row in _table(data / f"banking77/{name}.csv")]
        for name in ("train", "test")
    )
    train = _shuffled(train)
    return (train, test) if split == "test" else (train[_BANKING_DEV:], train[:_BANKING_DEV])


def _ncbi(data: Path, split: str) -> tuple[Rows, Rows]:
    """Doğan, Leaman and Lu 2014."""

    def read(name: str) -> Rows:
        blocks = (data / f"ncbi_disease/{name}.tsv").read_text(encoding="utf-8").strip().split("\n\n")
        columns = (zip(*map(str.split, block.splitlines()), strict=True) for block in blocks)
        return [dict(zip(("tokens", "tags"), own, strict=True)) for own in columns]

    return read("train"), read("test" if split == "test" else "devel")


def _snli(data: Path, split: str) -> tuple[Rows, Rows]:
    """Bowman et al. 2015, with the revisions of Kaushik, Hovy and Lipton 2020."""
    train, held = (
        [{"text": row["sentence1"], "pair": row["sentence2"], "label": row["gold_label"]} for row in _table(path)]
        for path in (data / f"snli_cad/{name}.tsv" for name in ("train", split))
    )
    return _shuffled(train), held


def _poems(data: Path, split: str) -> tuple[Rows, Rows]:
    """Sheng and Uthus 2020. Both held-out sets are tiny, so they are the test set together."""
    moods = {"-1": "negative", "0": "neutral", "1": "positive", "2": "mixed"}
    options = {"fieldnames": ("id", "text", "mood"), "quoting": csv.QUOTE_NONE}
    train, *held = (
        [{"text": row["text"], "label": moods[row["mood"]]} for row in _table(path, **options)]
        for path in (data / f"poem_sentiment/{name}.tsv" for name in ("train", "dev", "test"))
    )
    train = _shuffled(train)
    return (train, held[0] + held[1]) if split == "test" else (train[200:], train[:200])


def _e2e(data: Path, split: str) -> tuple[Rows, Rows]:
    """Novikova, Dušek and Rieser 2017: the descriptions alone, as text to model."""
    dev, test = ([{"text": row["ref"]} for row in _table(data / f"e2e/{n}.csv")] for n in ("devset", "testset_w_refs"))
    return (dev, _shuffled(test)[:200]) if split == "test" else (dev[:-500], _shuffled(dev[-500:])[:200])


READERS: dict[str, Callable[[Path, str], tuple[Rows, Rows]]] = {
    "banking": _banking,
    "ncbi": _ncbi,
    "snli": _snli,
    "poems": _poems,
    "e2e": _e2e,
}


def rows_of(task: str, data: Path, split: str) -> tuple[Rows, Rows]:
    """To train on, and to score. A task is a name, and after a colon how many of its training rows to take."""
    name, _, count = task.partition(":")
    train, held = READERS[name](data, split)
    return train[: int(count) if count else None], held


def source(task: str, data: Path, split: str, folder: Path, named: bool) -> Source:
    name, parts = task.partition(":")[0], rows_of(task, data, split)
    paths = [folder / f"{name}-{part}.jsonl" for part in ("train", split)]
    for path, rows in zip(paths, parts, strict=True):
        with atomic.replacing(path) as new:
            new.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return Source(*map(str, paths), name=name if named else None, pair="pair" if "pair" in parts[0][0] else None)
