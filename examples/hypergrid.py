"""Co-trains t5-small on three tasks, plainly and with two kinds of gate, on equal budgets.

    python examples/hypergrid.py --data FOLDER

FOLDER holds banking77/{train,test}.csv (Casanueva et al., 2020), snli_cad/{train,test}.tsv (Bowman et al., 2015,
with the revisions of Kaushik et al., 2020) and poem_sentiment/{train,dev,test}.tsv (Sheng and Uthus, 2020).
"""

import argparse
import json
import os
import random
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from tables import rows_of, rows_under
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer, get_linear_schedule_with_warmup

import peft_kernels as pk
from peft_kernels.training import Task, TaskMixture, plot_gates, score_tasks, task_gates

METHODS = {"plain": None, "LG": pk.HyperGrid("LG"), "outgate": pk.HyperGrid("outgate")}
MOODS = {"-1": "negative", "0": "neutral", "1": "positive", "2": "mixed"}
BATCH, RATE, TEMPERATURE = 16, 1e-3, 2.0
Batch = dict[str, torch.Tensor]


def read_tasks(folder: Path, split: str, most: int | None = None) -> list[Task]:
    """The poems' test set is tiny, so their development set, which nothing here tunes on, joins it."""
    banking = rows_under(folder / f"banking77/{split}.csv", "text", "category")
    pairs = rows_under(folder / f"snli_cad/{split}.tsv", "sentence1", "sentence2", "gold_label")
    parts = ["train"] if split == "train" else ["dev", "test"]
    verses = [row for part in parts for row in rows_of(folder / f"poem_sentiment/{part}.tsv", 3, quoted=False)]
    found = {
        ("Banking77", "banking: "): [(text, intent.lower().replace("_", " ")) for text, intent in banking],
        ("SNLI", "inference: "): [(f"hypothesis: {then} premise: {given}", label) for given, then, label in pairs],
        ("poems", "poem: "): [(verse, MOODS[mood]) for _, verse, mood in verses],
    }
    return [Task(*key, random.Random(0).sample(rows, min(most or len(rows), len(rows)))) for key, rows in found.items()]


def batches_of(mixture: TaskMixture, seed: int) -> list[Batch]:
    """Rows of similar length go together, since padding costs as much as text."""
    rows, batches = [mixture[index] for index in range(len(mixture))], []
    for start in range(0, len(rows), 8 * BATCH):
        pool = sorted(rows[start : start + 8 * BATCH], key=lambda row: len(row["input_ids"]))
        batches += [mixture.collate(pool[first : first + BATCH]) for first in range(0, len(pool), BATCH)]
    random.Random(seed).shuffle(batches)
    return batches


def prepare(args: argparse.Namespace, method: str, seed: int) -> tuple[Any, Callable[[Batch], float]]:
    """The model, and a function that takes one training step and returns its seconds."""
    torch.manual_seed(seed)
    model = AutoModelForSeq2SeqLM.from_pretrained(args.model).train()
    model = pk.fuse(model) if METHODS[method] is None else pk.adapt(model, METHODS[method])
    optimizer = torch.optim.AdamW(model.parameters(), lr=RATE, weight_decay=0.0, fused=True)
    schedule = get_linear_schedule_with_warmup(optimizer, args.steps * 6 // 100, args.steps)

    def step(batch: Batch) -> float:
        start = time.perf_counter()
        model(**batch, use_cache=False).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        return time.perf_counter() - start

    return model, step


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    data = os.environ.get("PEFT_KERNELS_DATA")
    parser.add_argument("--data", type=Path, default=data, required=data is None)
    parser.add_argument("--model", default="google-t5/t5-small")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--seeds", type=int, nargs="*", default=[0, 1, 2])
    parser.add_argument("--scored", type=int, default=800, help="the most test examples of a task")
    parser.add_argument("--timed", type=int, default=30, help="steps that the methods take in turn, for their times")
    parser.add_argument("--plot", type=Path, help="write the first LG run's heat map here")
    return parser.parse_args()


def main() -> None:
    args = parse()
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    train, test = read_tasks(args.data, "train"), read_tasks(args.data, "test", args.scored)

    def batches(model: Any, seed: int) -> list[Batch]:
        size = args.steps * BATCH
        return batches_of(TaskMixture(model, tokenizer, train, temperature=TEMPERATURE, size=size, seed=seed), seed)

    for seed in args.seeds:
        for method in METHODS:
            model, step = prepare(args, method, seed)
            for batch in batches(model, seed):
                step(batch)
            print(json.dumps({"method": method, "seed": seed} | score_tasks(model, tokenizer, test)), flush=True)
            if args.plot and method == "LG" and seed == args.seeds[0]:
                plot_gates(task_gates(model, tokenizer, read_tasks(args.data, "test", 128)), args.plot)

    if args.timed:
        prepared = {method: prepare(args, method, 0) for method in METHODS}
        timed = batches(prepared["plain"][0], 0)[: args.timed + 1]
        rounds = [{method: step(batch) for method, (_, step) in prepared.items()} for batch in timed][1:]
        print(json.dumps({f"{method}, s a step": statistics.mean(r[method] for r in rounds) for method in METHODS}))


if __name__ == "__main__":
    main()
