"""Trains under TRL's unchanged DPOTrainer and GRPOTrainer: with peft, and fused without shared prompts and with them.

    python benchmarks/trl_trainers.py MEDICAL_ABSTRACTS/medical_tc_test.csv [--steps 20] [--json FILE]

DPO has 4 pairs of 192 shared and 64 own tokens, and GRPO 2 groups of 8 with 512 and 64. The completions come from the
texts through GRPO's `rollout_func`, so that all three train on the same ones. A step's time is the trainer's, with the
reference model's pass and the optimiser.
"""

import argparse
import csv
import json
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import datasets
import peft
import torch
import transformers
import trl

import peft_kernels as pk
from peft_kernels.bench import step_cases
from peft_kernels.cli.common import describe_machine

CONTENDERS: dict[str, Callable[[Any], Any]] = {
    "ours": pk.fuse,
    "ours without shared prompts": lambda model: pk.fuse(model, share_prompts=False),
    "peft": lambda model: model,
}
SHAPES = {"DPO": step_cases.SHARED_PROMPTS[1], "GRPO": step_cases.SHARED_PROMPTS[2]}


class Texts:
    """Pieces of a file's texts with an exact number of tokens."""

    def __init__(self, path: Path, tokenizer: Any) -> None:
        with path.open(newline="", encoding="utf-8") as file:
            words = " ".join(row["medical_abstract"] for row in csv.DictReader(file)).split()
        self.tokenizer, self.words = tokenizer, iter(words)

    def take(self, count: int) -> str:
        text = ""
        while count:
            word = f" {next(self.words)}"
            if (length := len(self.tokenizer(word, add_special_tokens=False).input_ids)) <= count:
                text, count = text + word, count - length
        return text


class Clock(transformers.TrainerCallback):
    def __init__(self) -> None:
        self.start, self.seconds = 0.0, list[float]()

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        self.start = time.perf_counter()

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self.seconds.append(time.perf_counter() - self.start)


def trainer_of(kind: str, model: Any, texts: Texts, **settings: Any) -> Any:
    _, rows, groups, _ = SHAPES[kind]
    count, tokenizer = settings["max_steps"] * rows // groups.rows, texts.tokenizer
    data = {"prompt": [texts.take(groups.shared) for _ in range(count)]}
    if kind == "DPO":  # TRL adds an end of text
        data |= {side: [texts.take(groups.own - 1) for _ in range(count)] for side in ("chosen", "rejected")}
        config = trl.DPOConfig(per_device_train_batch_size=rows // 2, **settings)
        return trl.DPOTrainer(
            model, args=config, train_dataset=datasets.Dataset.from_dict(data), processing_class=tokenizer
        )

    def rollout(prompts: list[str], trainer: Any) -> dict[str, Any]:
        completions = tokenizer([texts.take(groups.own) for _ in prompts], add_special_tokens=False).input_ids
        return {"prompt_ids": tokenizer(prompts).input_ids, "completion_ids": completions, "logprobs": None}

    def characters(completions: list[str], **_: Any) -> list[float]:
        return [float(len(text)) for text in completions]

    own = {"num_generations": groups.rows, "max_completion_length": groups.own, "beta": 0.04}
    return trl.GRPOTrainer(
        model, characters, trl.GRPOConfig(per_device_train_batch_size=rows, **own, **settings),
        datasets.Dataset.from_dict(data), processing_class=tokenizer, rollout_func=rollout,
    )  # fmt: skip


def train(kind: str, prepare: Callable[[Any], Any], arguments: argparse.Namespace) -> dict[str, Any]:
    torch.manual_seed(0)
    layers = {"num_hidden_layers": arguments.layers} if arguments.layers else {}
    base = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32, **layers)
    model = peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", r=16, target_modules="all-linear"))
    texts, clock = Texts(arguments.data, transformers.AutoTokenizer.from_pretrained(arguments.model)), Clock()
    with tempfile.TemporaryDirectory() as folder:
        trainer = trainer_of(
            kind, prepare(model), texts, output_dir=folder, max_steps=arguments.steps, learning_rate=1e-4, bf16=False,
            logging_steps=1, save_strategy="no", disable_tqdm=True,
        )  # fmt: skip
        trainer.add_callback(clock)
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    logged = {name: [own[name] for own in trainer.state.log_history if name in own] for name in ("loss", "grad_norm")}
    return {"seconds": statistics.median(clock.seconds[1:]), **logged}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default=step_cases.SMOLLM)
    parser.add_argument("--layers", type=int, help="keep so many of the model's")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--trainers", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--json", type=Path)
    arguments, reports = parser.parse_args(), []
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    for kind in arguments.trainers:
        found = {name: train(kind, CONTENDERS[name], arguments) for name in arguments.contenders}
        reports.append({"name": f"{kind}Trainer, {SHAPES[kind][0]}", "target": SHAPES[kind][3], "contenders": found})
        first = next(iter(found.values()))
        for name, own in found.items():
            apart = max(abs(a - b) for a, b in zip(own["loss"], first["loss"], strict=True))
            ratio = own["seconds"] / first["seconds"]
            print(f"{kind}, {name:<28}{own['seconds']:7.2f} s  {ratio:.2f}x  losses within {apart:.1e}", flush=True)
        if arguments.json:
            machine = describe_machine(device, "cpu" if device.type == "cpu" else "triton")
            arguments.json.write_text(json.dumps({"machine": machine, "results": reports}, indent=1) + "\n")


if __name__ == "__main__":
    main()
