"""How far real models' LoRA gradients are from float64's, in plain bfloat16 and with our matmul in integers.

PEFT_KERNELS_CPU_ISA=avx2 python benchmarks/gradient_error.py banking77/train.csv
"""

import argparse
import contextlib
import copy
import csv
import random
from pathlib import Path
from typing import Any

import peft
import torch
import transformers

import peft_kernels as pk

MODELS = {
    "FacebookAI/roberta-base": (transformers.AutoModelForSequenceClassification, "SEQ_CLS"),
    "HuggingFaceTB/SmolLM2-135M-Instruct": (transformers.AutoModelForCausalLM, "CAUSAL_LM"),
}
HALF, ROWS, BATCHES = torch.bfloat16, 8, 4


def gradient(model: Any, batch: Any, autocast: bool = False) -> torch.Tensor:
    leaves = [parameter for name, parameter in model.named_parameters() if "lora_" in name]
    with torch.autocast("cpu", HALF) if autocast else contextlib.nullcontext():
        loss = model(**batch).loss
    return torch.cat([grad.flatten().double() for grad in torch.autograd.grad(loss, leaves)])


def errors(name: str, texts: list[str]) -> dict[str, float]:
    """The weights are values of bfloat16 for all, so that only the arithmetic differs."""
    torch.manual_seed(0)
    (kind, task), tokenizer = MODELS[name], transformers.AutoTokenizer.from_pretrained(name)
    half = peft.get_peft_model(
        kind.from_pretrained(name, dtype=HALF), peft.LoraConfig(task_type=task, r=16, target_modules="all-linear")
    ).eval()
    for path, parameter in half.named_parameters():
        if "lora_B" in path:
            torch.nn.init.normal_(parameter, std=0.01)
    exact, wide = copy.deepcopy(half).double(), copy.deepcopy(half).float()
    our_half, our_wide = pk.fuse(copy.deepcopy(half)), pk.fuse(copy.deepcopy(wide))
    found: dict[str, float] = {}
    for first in range(0, len(texts), ROWS):
        batch = tokenizer(texts[first : first + ROWS], padding=True, return_tensors="pt")
        words = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
        batch["labels"] = words if task == "CAUSAL_LM" else torch.randint(2, (ROWS,))
        truth = gradient(exact, batch)
        own = {"bfloat16, peft": gradient(half, batch), "bfloat16, ours": gradient(our_half, batch)}
        own |= {"autocast, peft": gradient(wide, batch, True), "autocast, ours": gradient(our_wide, batch, True)}
        torch.set_float32_matmul_precision("medium")
        own["medium, ours"] = gradient(our_wide, batch)
        torch.set_float32_matmul_precision("highest")
        for key, value in own.items():
            found[key] = found.get(key, 0) + ((value - truth).norm() / truth.norm()).item() / BATCHES
    print(*(line for line in pk.explain(our_half).summary if line.startswith("matmuls")))
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="a CSV file with the column text")
    with parser.parse_args().file.open(encoding="utf-8", newline="") as file:
        texts = random.Random(0).sample([row["text"] for row in csv.DictReader(file)], ROWS * BATCHES)
    for name in MODELS:
        print(name, *(f"  {key}: {error:.1e}" for key, error in errors(name, texts).items()), sep="\n")


if __name__ == "__main__":
    main()
