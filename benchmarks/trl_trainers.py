"""Shared prompts under TRL's unchanged DPOTrainer and GRPOTrainer: the time of a step, or the losses beside peft's.

    python benchmarks/trl_trainers.py time|losses MEDICAL_ABSTRACTS/medical_tc_test.csv [--steps N] [--json FILE]

DPO has 4 pairs of 192 shared and 64 own tokens, and GRPO 2 groups of 8 with 512 and 64. The completions come from the
texts through GRPO's `rollout_func`, so that every run trains on the same ones. A step's time is the trainer's, with the
reference model's pass, checkpointing and the optimiser. After a first one, steps with and without sharing take turns.
"""

import argparse
import csv
import dataclasses
import json
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import datasets
import peft
import torch
import transformers
import trl

import peft_kernels as pk
from peft_kernels.bench import step_cases
from peft_kernels.cli.common import describe_machine
from peft_kernels.models.patch.state import STATE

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


class Turns(transformers.TrainerCallback):
    """Times each step, and in it TRL's own LM head, which has the same work with shared prompts and without."""

    def __init__(self, model: Any) -> None:
        self.state, self.start, self.head, self.steps = STATE[model.get_base_model()], 0.0, 0.0, list[Any]()

    def timed(self, function: Callable[..., Any]) -> Any:
        def call(*args: Any) -> Any:
            start, result = time.perf_counter(), function(*args)
            self.head += time.perf_counter() - start
            return result

        return staticmethod(call)

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        """`pk.fuse` would also have the layers planned again."""
        self.state.options = dataclasses.replace(self.state.options, share_prompts=len(self.steps) % 2 == 0)
        self.start, self.head = time.perf_counter(), 0.0

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self.steps.append((time.perf_counter() - self.start, self.head))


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


def model_of(arguments: argparse.Namespace) -> Any:
    torch.manual_seed(0)
    layers = {"num_hidden_layers": arguments.layers} if arguments.layers else {}
    base = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32, **layers)
    return peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", r=16, target_modules="all-linear"))


def train(kind: str, model: Any, arguments: argparse.Namespace, *callbacks: Any) -> dict[str, list[float]]:
    texts = Texts(arguments.data, transformers.AutoTokenizer.from_pretrained(arguments.model))
    with tempfile.TemporaryDirectory() as folder:
        trainer = trainer_of(
            kind, model, texts, output_dir=folder, max_steps=arguments.steps, learning_rate=1e-4, bf16=False,
            logging_steps=1, save_strategy="no", disable_tqdm=True, use_cpu=True,
        )  # fmt: skip
        for callback in callbacks:
            trainer.add_callback(callback)
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    return {name: [own[name] for own in trainer.state.log_history if name in own] for name in ("loss", "grad_norm")}


def losses(kind: str, arguments: argparse.Namespace) -> dict[str, Any]:
    """The largest difference in any step, and the largest value."""
    ours, theirs = train(kind, pk.fuse(model_of(arguments)), arguments), train(kind, model_of(arguments), arguments)
    apart = {name: max(abs(a - b) for a, b in zip(ours[name], theirs[name], strict=True)) for name in ours}
    return {name: {"apart": apart[name], "largest": max(map(abs, theirs[name]))} for name in ours}


def times(kind: str, arguments: argparse.Namespace) -> dict[str, Any]:
    turns, head = Turns(model := pk.fuse(model_of(arguments))), trl.trainer.utils._ChunkedLogProbFunction
    with mock.patch.multiple(head, forward=turns.timed(head.forward), backward=turns.timed(head.backward)):
        train(kind, model, arguments, turns)
    sides = {"shared": turns.steps[2::2], "unshared": turns.steps[1::2]}
    return {
        side: dict(zip(("seconds", "head_seconds"), map(statistics.mean, zip(*steps, strict=True)), strict=True))
        for side, steps in sides.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=("time", "losses"))
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default=step_cases.SMOLLM)
    parser.add_argument("--layers", type=int, help="keep so many of the model's")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--json", type=Path)
    arguments, reports = parser.parse_args(), []
    for kind, (words, *_, target) in SHAPES.items():
        found = (times if arguments.what == "time" else losses)(kind, arguments)
        reports.append({"name": f"{kind}Trainer, {words}", "target": target, "steps": arguments.steps, **found})
        print(kind, found, flush=True)
    if arguments.json:
        machine = describe_machine(torch.device("cpu"), "cpu")
        arguments.json.write_text(json.dumps({"machine": machine, "results": reports}, indent=1) + "\n")


if __name__ == "__main__":
    main()
