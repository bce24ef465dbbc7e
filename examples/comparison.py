"""Compares the methods on Banking77 (Casanueva et al. 2020) at equal budgets, after He et al. 2022.

    python examples/comparison.py --data FOLDER --out OUT

FOLDER holds train.csv and test.csv; by default it is $PEFT_KERNELS_DATA/banking77. OUT gets table.md and
comparison.svg, and keeps every run, so the command goes on where it was stopped.
"""

import argparse
import dataclasses
import itertools
import json
import os
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import transformers as hf
from matplotlib.figure import Figure

from peft_kernels.training.running import Watcher, train
from peft_kernels.training.settings import Settings, Source

TIMED = 8  # steps, after two that warm up


class Entry(NamedTuple):
    name: str
    method: str
    prefix: int = 0  # the length, if a network makes it; only its output is kept, and counted


ENTRIES = [
    Entry("Prompt", "prompt:length=8"),
    Entry("BitFit", "bitfit"),
    # These six keep as many parameters as each other.
    Entry("Prefix", "prefix:length=128", 128),
    Entry("Multi-head adapter", "multi-head:rank=128"),
    Entry("LoRA", "lora:rank=64"),
    Entry("Sequential adapter", "sequential:rank=128"),
    Entry("Parallel adapter", "parallel:rank=128"),
    Entry("MAM", "mam:prefix_length=16,rank=112"),
    Entry("Full fine-tuning", "full"),
]


class Clock(Watcher):
    def __init__(self) -> None:
        self.times: list[float] = []

    def step(self, done: int, steps: int, loss: float, tokens: int) -> None:
        self.times.append(time.perf_counter())


def seconds_a_step(settings: Settings) -> float:
    """Apart from the long runs, which may have shared the machine. The last step writes a checkpoint."""
    tasks = [dataclasses.replace(task, eval=None) for task in settings.tasks]
    with tempfile.TemporaryDirectory() as folder:
        short = dataclasses.replace(settings, tasks=tasks, epochs=None, max_steps=TIMED + 3, seed=0)
        train(short, folder, watcher=(clock := Clock()))
    return (clock.times[-2] - clock.times[1]) / TIMED


def kept(entry: Entry, record: dict[str, Any], config: Any) -> int:
    """An adapter's, without the head; or all of the model's."""
    if entry.prefix:
        return 2 * entry.prefix * config.hidden_size * config.num_hidden_layers
    return record["parameters"]["adapter"] or record["parameters"]["all"]


def table(rows: list[dict[str, Any]]) -> str:
    lines = ["| Method | `--method` | Parameters | Accuracy, % | Step, s |", "|---|---|--:|--:|--:|"]
    for row in rows:
        each = f" ({', '.join(f'{one:.1f}' for one in row['each'])})" * (len(row["each"]) > 1)
        cells = row["name"], f"`{row['method']}`", f"{row['parameters']:,}", f"{row['accuracy']:.1f}{each}"
        lines.append(f"| {' | '.join(cells)} | {row['seconds']:.2f} |")
    return "\n".join(lines) + "\n"


def plot(rows: list[dict[str, Any]], path: Path) -> None:
    figure = Figure(figsize=(9, 4.2), layout="constrained")
    axes = figure.subplots()
    for row, marker in zip(rows, itertools.cycle("osD^v<>PX")):
        axes.plot(row["parameters"], row["accuracy"], marker, label=f"{row['name']}, {row['seconds']:.2f} s a step")
    axes.set(xscale="log", xlabel="parameters", ylabel="test accuracy, %")
    figure.legend(loc="outside right center", fontsize=8, frameon=False)
    figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    data = os.environ.get("PEFT_KERNELS_DATA")
    parser.add_argument("--data", type=Path, default=data and Path(data, "banking77"), required=not data)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--model", default="FacebookAI/roberta-base")
    parser.add_argument("--epochs", type=float, default=1.0)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--dtype", choices=("float32", "bfloat16"))
    parser.add_argument("--filter", default="", metavar="TEXT", help="run and report only the methods with TEXT")
    args = parser.parse_args()
    if not (entries := [entry for entry in ENTRIES if args.filter in entry.method]):
        parser.error(f"no method contains {args.filter!r}")
    hf.logging.set_verbosity_error()
    hf.logging.disable_progress_bar()
    source = Source(*(str(args.data.absolute() / f"{name}.csv") for name in ("train", "test")), label="category")
    config, rows = hf.AutoConfig.from_pretrained(args.model), []

    def settings(entry: Entry, seed: int) -> Settings:
        return Settings(args.model, [source], entry.method, epochs=args.epochs, seed=seed, dtype=args.dtype)

    for entry in entries:
        folder = args.out / entry.method.replace(":", "-")
        records = [train(settings(entry, seed), folder / str(seed), resume=True) for seed in args.seeds]
        each = [100 * record["metrics"]["eval"]["accuracy"] for record in records]
        found = {"parameters": kept(entry, records[0], config), "each": each, "accuracy": statistics.mean(each)}
        rows.append(entry._asdict() | found)
        print(json.dumps(rows[-1]), flush=True)
    for entry, row in zip(entries, rows, strict=True):
        row["seconds"] = seconds_a_step(settings(entry, 0))
    (args.out / "table.md").write_text(table(rows), encoding="utf-8")
    plot(rows, args.out / "comparison.svg")
    print(table(rows))


if __name__ == "__main__":
    try:
        main()
    except (OSError, ValueError) as error:
        raise SystemExit(str(error)) from error
