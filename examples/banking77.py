"""Fine-tunes RoBERTa-base with a MAM adapter on Banking77 (Casanueva et al. 2020), and reports test accuracy.

    python examples/banking77.py --data FOLDER

FOLDER holds train.csv and test.csv from github.com/PolyAI-LDN/task-specific-datasets; by default it is
$PEFT_KERNELS_DATA/banking77.
"""

import argparse
import os
import random
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from rich.progress import track
from tables import rows_under
from transformers import AutoModelForSequenceClassification, AutoTokenizer, get_linear_schedule_with_warmup

import peft_kernels as pk

Row = tuple[str, str]  # text, intent
BATCH = 32


def read(path: Path) -> list[Row]:
    return [(text, intent) for text, intent in rows_under(path, "text", "category")]


def batches(rows: list[Row], length: Callable[[Row], int]) -> list[list[Row]]:
    """Random batches of similar lengths. Wholly random ones would be two thirds padding."""
    rows = random.sample(rows, len(rows))
    pools = (sorted(rows[i : i + 25 * BATCH], key=length) for i in range(0, len(rows), 25 * BATCH))
    found = [pool[i : i + BATCH] for pool in pools for i in range(0, len(pool), BATCH)]
    return random.sample(found, len(found))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    data = os.environ.get("PEFT_KERNELS_DATA")
    parser.add_argument("--data", type=Path, default=data and Path(data, "banking77"), required=not data)
    parser.add_argument("--model", default="FacebookAI/roberta-base")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--prefix-hidden", type=int, default=800, help="width of the prefix network; 0: none")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    random.seed(args.seed)
    torch.manual_seed(args.seed)

    train, test = read(args.data / "train.csv"), read(args.data / "test.csv")
    intents = sorted({intent for _, intent in train + test})
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = AutoModelForSequenceClassification.from_pretrained(args.model, num_labels=len(intents)).to(args.device)
    pk.adapt(model, pk.MAM(prefix_length=16, rank=16, scale=2.0, prefix_hidden=args.prefix_hidden or None))
    print(pk.explain(model))

    def encode(rows: list[Row]) -> Any:
        inputs = tokenizer([text for text, _ in rows], padding=True, truncation=True, return_tensors="pt")
        inputs["labels"] = torch.tensor([intents.index(intent) for _, intent in rows])
        return inputs.to(args.device)

    def length(row: Row) -> int:
        return len(tokenizer.tokenize(row[0]))

    steps = [batch for _ in range(args.epochs) for batch in batches(train, length)]
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(parameters, lr=1e-3, betas=(0.9, 0.98), weight_decay=0.1, fused=True)
    schedule = get_linear_schedule_with_warmup(optimizer, round(0.06 * len(steps)), len(steps))
    model.train()
    start = time.perf_counter()
    losses = []
    for batch in track(steps, "Training", auto_refresh=False):
        loss = model(**encode(batch)).loss
        loss.backward()
        losses.append(loss.detach())
        if len(losses) % 10 == 0:
            print(f"step {len(losses)}: loss {torch.stack(losses[-10:]).mean():.3f}", flush=True)
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    print(f"{len(steps)} steps in {time.perf_counter() - start:.0f} s")

    model.eval()
    correct = 0
    with torch.no_grad():
        for inputs in map(encode, track(batches(test, length), "Testing", auto_refresh=False)):
            correct += (model(**inputs).logits.argmax(-1) == inputs["labels"]).sum().item()
    print(f"test accuracy: {correct / len(test):.2%} ({correct} of {len(test)})")


if __name__ == "__main__":
    main()
