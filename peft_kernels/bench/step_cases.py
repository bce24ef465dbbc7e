"""The whole steps that are benchmarked: their models, their batches of real text, their targets and their limits."""

import csv
import random
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

Example = tuple[list[int], int | list[int]]  # tokens, and a class or each token's label
Batch = dict[str, list[Any]]
ROBERTA, SMOLLM = "FacebookAI/roberta-base", "HuggingFaceTB/SmolLM2-135M-Instruct"
FILES = {  # the path, the text's column, and the label's
    "banking": ("banking77/train.csv", "text", "category"),
    "medical": ("medical_abstracts/medical_tc_test.csv", "medical_abstract", "condition_label"),
    "e2e": ("e2e/devset.csv", "mr", "ref"),
}
MOST_TOKENS = 480


class Groups(NamedTuple):
    """Of rows with one prompt. The loss is on their own tokens."""

    rows: int
    shared: int  # tokens
    own: int

    def examples(self, count: int, text: Callable[[int], list[int]]) -> list[Example]:
        """`text` gives so many tokens."""
        prompts = [text(self.shared) for _ in range(count // self.rows)]
        pairs = ((prompt, text(self.own)) for prompt in prompts for _ in range(self.rows))
        return [(prompt + own, [-100] * self.shared + own) for prompt, own in pairs]


@dataclass(frozen=True)
class Step:
    name: str
    model: str
    data: str
    rows: int
    method: str  # "mam", "lora on q and v" or "lora on all"
    target: float | None  # None: ours alone runs, to show how it grows
    less_saved: float | None = None
    joined: int = 1  # texts in a row
    full: bool = False  # every row is cut to MOST_TOKENS, so that nothing is padding
    groups: Groups | None = None  # the peer is then our own step with share_prompts=False

    @property
    def generates(self) -> bool:
        return self.method == "lora on all"


_BANKING = Step("RoBERTa-base, LoRA, Banking77, 32 rows", ROBERTA, "banking", 32, "lora on q and v", 3)
_MEDICAL = replace(_BANKING, name="RoBERTa-base, LoRA, abstracts, 4 rows", data="medical", rows=4, target=2)
SHARED_PROMPTS = (  # the batch in words, its rows, its groups, and the target
    ("8 rows of 128 shared and 32 own tokens", 8, Groups(8, 128, 32), 2.5),
    ("4 pairs of 192 shared and 64 own tokens", 8, Groups(2, 192, 64), 1.45),
    ("2 groups of 8, with 512 shared and 64 own tokens", 16, Groups(8, 512, 64), 3.5),
)
STEPS = (
    replace(_BANKING, name="RoBERTa-base, MAM, Banking77, 32 rows", method="mam"),
    _BANKING,
    _MEDICAL,
    replace(_MEDICAL, name="RoBERTa-base, LoRA, 2 × 480", rows=2, target=1.35, less_saved=2.5, joined=10, full=True),
    Step("SmolLM2-135M, LoRA, E2E, 16 rows", SMOLLM, "e2e", 16, "lora on all", 2, less_saved=2.5),
    replace(_BANKING, name="RoBERTa-base, LoRA, Banking77, ten times the rows", rows=320, target=None),
    replace(_BANKING, name="RoBERTa-base, LoRA, Banking77, ten times the length", joined=10, target=None),
    *(
        Step(f"SmolLM2-135M, LoRA, {words}", SMOLLM, "medical", rows, "lora on all", target, target, groups=groups)
        for words, rows, groups, target in SHARED_PROMPTS
    ),
)
MOST_OVER_FLOAT32 = 1.2  # the target for bfloat16


def _read(folder: Path, data: str) -> list[tuple[str, str]]:
    name, text, label = FILES[data]
    with (folder / name).open(encoding="utf-8-sig", newline="") as file:
        rows = [(row.get(text), row.get(label)) for row in csv.DictReader(file)]
    if not rows or not all(map(all, rows)):
        raise ValueError(f"{folder / name} must have rows, each with a {text!r} and a {label!r}")
    return [(str(text), str(label)) for text, label in rows]


def examples(step: Step, folder: Path, tokenizer: Any, count: int) -> tuple[list[Example], int]:
    """Drawn at random for `count` batches, with the number of classes."""
    rows, draw = _read(folder, step.data), random.Random(0)
    classes, found = sorted({label for _, label in rows}), list[Example]()

    def text(length: int) -> list[int]:
        """From somewhere inside the texts, so that two do not begin alike."""
        ids: list[int] = []
        while len(ids) < 2 * length:
            ids += tokenizer(draw.choice(rows)[0], add_special_tokens=False).input_ids
        return ids[-length:]

    if step.groups is not None:
        return step.groups.examples(count * step.rows, text), 0
    for _ in range(count * step.rows):
        texts, labels = zip(*draw.choices(rows, k=step.joined), strict=True)
        ids = tokenizer(" ".join(texts), truncation=True, max_length=MOST_TOKENS).input_ids
        if step.generates:
            answer = [*tokenizer(f"\n{labels[0]}", add_special_tokens=False).input_ids, tokenizer.eos_token_id]
            found.append((ids + answer, [-100] * len(ids) + answer))
        elif step.full and len(ids) < MOST_TOKENS:
            raise ValueError(f"the texts of {FILES[step.data][0]} are too short to fill {MOST_TOKENS} tokens")
        else:
            found.append((ids, classes.index(labels[0])))
    return found, len(classes)


def batches(found: list[Example], rows: int, pad: int) -> list[Batch]:
    def padded(lists: list[Any], value: int) -> list[Any]:
        return [one + [value] * (max(map(len, lists)) - len(one)) for one in lists]

    made = []
    for start in range(0, len(found), rows):
        ids, labels = map(list, zip(*found[start : start + rows], strict=True))
        mask = padded([[1] * len(one) for one in ids], 0)
        labels = padded(labels, -100) if isinstance(labels[0], list) else labels
        made.append({"input_ids": padded(ids, pad), "attention_mask": mask, "labels": labels})
    return made


def necessary_flops(step: Step, config: Any, found: list[Example]) -> float:
    """Two products for each frozen matrix and seven for attention, over the positions that something reads."""
    width, layers = config.hidden_size, config.num_hidden_layers
    keys = 2 * width * width * getattr(config, "num_key_value_heads", config.num_attention_heads)
    keys //= config.num_attention_heads
    rest, total = 2 * width * width + (2 + step.generates) * width * config.intermediate_size, 0.0
    for index, (ids, labels) in enumerate(found):
        shared = step.groups.shared if step.groups and index % step.groups.rows else 0
        n = len(ids) - shared
        queries = layers * n if step.generates else (layers - 1) * n + 1
        total += 4 * (keys * layers * n + rest * queries) - 2 * (keys + width * width) * n  # embeddings get no gradient
        total += 14 * width * queries * (shared + (n + 1) / 2 if step.generates else n)
        if isinstance(labels, list):
            total += 4 * width * config.vocab_size * sum(label != -100 for label in labels)
    return total
