"""Fine-tunes a MAM adapter on RoBERTa-base for a minute, then sets the fused step beside plain PyTorch."""

import contextlib
import json
import random
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import transformers
from rich.console import Console
from rich.progress import track
from rich.table import Table

import peft_kernels as pk
from peft_kernels.bench import peers, timing
from peft_kernels.models.layers.blocks import unfuse_blocks

MODEL = "FacebookAI/roberta-base"
STEPS, BATCH, HELD_OUT = 70, 12, 3
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


@contextlib.contextmanager
def plain_pytorch() -> Iterator[None]:
    """Concatenation with SDPA, and linear layers, in place of our ops."""

    def attention(*args: Any, **options: Any) -> torch.Tensor:
        return peers.plain_attention(*args, **{name: options[name] for name in ("mask", "causal", "scale", "dropout")})

    with mock.patch.multiple(pk.ops, prefix_attention=attention, low_rank=peers.plain_low_rank):
        yield


def step(model: Any, inputs: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """Forward and backward. Returns the logits and the adapters' and prefixes' gradients."""
    model.zero_grad()
    output = model(**inputs)
    output.loss.backward()
    grads = [p.grad.flatten() for name, p in model.named_parameters() if ".default." in name and ".mlp." not in name]
    return output.logits.detach(), torch.cat(grads)


def compare(model: Any, inputs: Any) -> list[str]:
    plain = peers.twin(model)
    unfuse_blocks(pk.fuse(plain, unpad=False))  # it keeps its padding, and its own norms, activations and dropouts
    steps = {"fused": lambda: step(model, inputs), "plain": plain_pytorch()(lambda: step(plain, inputs))}
    model.eval(), plain.eval()  # without dropout, so that the two can agree
    differences = [
        ((a - b).abs().max() / b.abs().max()).item() for a, b in zip(*(run() for run in steps.values()), strict=True)
    ]
    model.train(), plain.train()
    seconds = {name: [] for name in steps}
    saved = []
    for run in steps.values():
        with timing.saved_for_backward() as storages:
            run()
        weights = {parameter.untyped_storage().data_ptr() for parameter in model.parameters()}
        saved.append(sum(size for address, size in storages.items() if address not in weights))
    for _ in range(5):
        for name, run in steps.items():
            seconds[name].append(timing.wall_seconds(run, DEVICE))
    return [
        " × ".join(map(str, inputs["input_ids"].shape)),
        " / ".join(f"{1e3 * statistics.median(times):.0f}" for times in seconds.values()),
        " / ".join(f"{size / 2**20:.0f}" for size in saved),
        *(f"{difference:.0e}" for difference in differences),
    ]


def main() -> None:
    random.seed(0)
    torch.manual_seed(0)
    transformers.logging.set_verbosity_error()
    intents = json.loads(Path(__file__).with_name("demo_sample.json").read_text(encoding="utf-8"))["intents"]
    train = [(text, label) for label, texts in enumerate(intents.values()) for text in texts[:-HELD_OUT]]
    test = [(text, label) for label, texts in enumerate(intents.values()) for text in texts[-HELD_OUT:]]

    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(MODEL, num_labels=len(intents)).to(DEVICE)
    pk.adapt(model, pk.MAM(prefix_length=16, rank=16, scale=2.0))
    report = pk.explain(model)
    print(f"{MODEL} with MAM: {report.adapter:,} adapter parameters, on the {report.layers[0].backend} backend")

    def encode(rows: list[tuple[str, int]]) -> Any:
        inputs = tokenizer([text for text, _ in rows], padding=True, truncation=True, return_tensors="pt")
        inputs["labels"] = torch.tensor([label for _, label in rows])
        return inputs.to(DEVICE)

    def score() -> str:
        inputs = encode(test)
        with torch.no_grad():
            return f"{(model.eval()(**inputs).logits.argmax(-1) == inputs['labels']).sum()} of {len(test)}"

    before = score()
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(parameters, lr=1e-3, betas=(0.9, 0.98), fused=True)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, STEPS // 10, STEPS)
    model.train()
    for _ in track(range(STEPS), "Fine-tuning", auto_refresh=False):
        step(model, encode(random.sample(train, BATCH)))
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        schedule.step()
    print(f"Held-out messages right: {before} before, {score()} after")

    table = Table("batch", "step, ms", "saved for backward, MiB", "logits differ", "gradients differ")
    table.title, table.caption = "Fused / plain PyTorch", "Differences are relative to the largest value."
    wrong = [(text, (label + 1) % len(intents)) for text, label in test]  # so that the gradients are not near zero
    for rows in track([wrong, [(" ".join(text for text, _ in train + test), 0)]], "Comparing", auto_refresh=False):
        table.add_row(*compare(model, encode(rows)))
    Console().print(table)


if __name__ == "__main__":
    main()
