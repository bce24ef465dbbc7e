"""Times a LoRA step of a sentence-transformers model on pairs of Banking77's messages, under peft and with us.

    python benchmarks/embedder.py BANKING77/train.csv [--model NAME] [--batches 12]

A pair is two messages of one intent. A step is the forward and backward pass of `MultipleNegativesRankingLoss`.
"""

import argparse
import copy
import csv
import random
import statistics
from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import Any

import peft
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

import peft_kernels as pk
from peft_kernels.bench import limits, timing

ROWS, RANK = 32, 16


def batches(path: Path, model: SentenceTransformer, count: int) -> list[list[dict[str, Any]]]:
    by_intent, order = defaultdict(list), random.Random(0)
    with path.open(newline="", encoding="utf-8") as file:
        for row in csv.DictReader(file):
            by_intent[row["category"]].append(row["text"])
    pairs = ([order.sample(by_intent[name], 2) for name in order.sample(list(by_intent), ROWS)] for _ in range(count))
    return [[model.preprocess(list(side)) for side in zip(*batch, strict=True)] for batch in pairs]


def step(loss: MultipleNegativesRankingLoss, batch: list[dict[str, Any]]) -> None:
    loss.zero_grad()
    loss([dict(side) for side in batch], None).backward()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--batches", type=int, default=12)
    arguments, cpu = parser.parse_args(), torch.device("cpu")
    plain = SentenceTransformer(arguments.model, device="cpu")
    plain.add_adapter(peft.LoraConfig(r=RANK, target_modules="all-linear"))
    models = {"peft": plain, "ours": pk.fuse(copy.deepcopy(plain))}
    models["ours without unpadding"] = pk.fuse(copy.deepcopy(plain), unpad=False)
    losses = {name: MultipleNegativesRankingLoss(model.train()) for name, model in models.items()}
    times, data = defaultdict(list), batches(arguments.data, plain, arguments.batches)
    for batch in data:
        steps = {name: partial(step, loss, batch) for name, loss in losses.items()}
        for name, seconds in timing.interleave(steps, cpu, 1).items():
            times[name] += seconds

    masks = [side["attention_mask"] for batch in data for side in batch]
    tokens, layers = sum(int(mask.sum()) for mask in masks), plain[0].model.encoder
    weights = sum(p.numel() for p in layers.parameters() if p.dim() == 2 and not p.requires_grad)
    rate = limits.measure_ceilings(cpu, torch.float32).flops
    limit = 4 * weights * tokens / len(data) / rate  # the frozen matmuls on real tokens, forward and backward
    print(f"padding: {1 - tokens / sum(mask.numel() for mask in masks):.0%}")
    for name, seconds in times.items():
        mean, theirs = statistics.mean(seconds), statistics.mean(times["peft"])
        print(f"{name:<24}{1e3 * mean:7.0f} ms  {theirs / mean:.2f}x  {limit / mean:.0%} of the limit")


if __name__ == "__main__":
    main()
