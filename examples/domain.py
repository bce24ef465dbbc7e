"""Prepares BERT in each way, tunes a MAM adapter on it, and prints a line of JSON for each run.

    python examples/domain.py noise         # NoisyTune on and off, on the sentiment of verses
    python examples/domain.py vocabulary    # no new words and each kind of them, on tagging diseases
    python examples/domain.py steps         # the time of a step with and without new words

--data holds poem_sentiment/{train,dev,test}.tsv (Sheng and Uthus, 2020), ncbi_disease/{train,test}.tsv (Doğan, Leaman
and Lu, 2014) and medical_abstracts/medical_tc_test.csv (Schopf, Braun and Matthes, 2022).
"""

import argparse
import functools
import itertools
import json
import os
import random
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import transformers as hf
from nervaluate import Evaluator
from tables import rows_of, rows_under

import peft_kernels as pk

METHOD, RATE, BATCH = pk.MAM(16, 16, 2.0, prefix_hidden=None), 2e-3, 16
TAGS = ["O", "B-Disease", "I-Disease"]
EXPANSIONS: dict[str, dict[str, Any] | None] = {
    "none": None,
    "aligned": {},
    "pieces": {"init": "pieces"},
    "random": {"init": "random"},
    "blended": {"blend": True},
    "mixed": {},
    "unaligned": {"init": "unaligned"},
}
Sentence = tuple[list[str], list[str]]


def batches(rows: list[Any], steps: int, seed: int) -> list[list[Any]]:
    generator = random.Random(seed)
    endless = itertools.chain.from_iterable(generator.sample(rows, len(rows)) for _ in itertools.count())
    return [list(itertools.islice(endless, BATCH)) for _ in range(steps)]


def stepper(model: Any, steps: int) -> Callable[[Any], float]:
    """A function that takes one training step and returns its seconds."""
    parameters = [parameter for parameter in pk.adapt(model, METHOD).train().parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(parameters, lr=RATE, betas=(0.9, 0.98), fused=True)
    schedule = hf.get_linear_schedule_with_warmup(optimizer, steps * 6 // 100, steps)

    def step(inputs: Any) -> float:
        start = time.perf_counter()
        model(**inputs).loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        return time.perf_counter() - start

    return step


def noise(args: argparse.Namespace) -> Iterator[dict[str, Any]]:
    """The test set is tiny, so the development set, which nothing here tunes on, joins it."""
    tokenizer = hf.AutoTokenizer.from_pretrained(args.model)
    train, dev, test = (rows_of(args.data / f"poem_sentiment/{n}.tsv", 3, False) for n in ("train", "dev", "test"))

    def encode(rows: list[list[str]]) -> Any:
        inputs = tokenizer([verse for _, verse, _ in rows], padding=True, return_tensors="pt")
        return {**inputs, "labels": torch.tensor([int(mood) + 1 for *_, mood in rows])}

    for seed, strength in itertools.product(args.seeds or range(5), (0.0, 0.15)):
        torch.manual_seed(seed)
        model = hf.AutoModelForSequenceClassification.from_pretrained(args.model, num_labels=4, dtype=args.dtype)
        step = stepper(pk.noisytune(model, strength, seed), steps := args.steps or 168)
        for rows in batches(train, steps, seed):
            step(encode(rows))
        with torch.no_grad():
            right = model.eval()(**(inputs := encode(dev + test))).logits.argmax(-1) == inputs["labels"]
        yield {"strength": strength, "seed": seed, "accuracy": right.float().mean().item()}


def sentences(path: Path) -> list[Sentence]:
    blocks = path.read_text(encoding="utf-8").strip().split("\n\n")
    return [tuple(map(list, zip(*map(str.split, block.splitlines()), strict=True))) for block in blocks]


def tagged(tokenizer: Any, rows: list[Sentence]) -> Any:
    """A word's tag is at its first token."""
    inputs = tokenizer([words for words, _ in rows], is_split_into_words=True, padding=True, return_tensors="pt")
    labels = torch.full_like(inputs["input_ids"], -100)
    for row, (_, tags) in enumerate(rows):
        for column, (before, word) in enumerate(itertools.pairwise([None, *inputs.word_ids(row)])):
            if word is not None and word != before:
                labels[row, column] = TAGS.index(tags[word])
    return {**inputs, "labels": labels}


@functools.cache
def word2vec(data: Path, model: str, size: int) -> Any:
    abstracts = rows_under(data / "medical_abstracts/medical_tc_test.csv", "condition_label", "medical_abstract")
    texts = [text for _, text in abstracts] + [
        " ".join(words) for words, _ in sentences(data / "ncbi_disease/train.tsv")
    ]
    return pk.prepare.train_vectors(texts, pk.prepare.Lexicon(hf.AutoTokenizer.from_pretrained(model)).split, size=size)


def expanded(args: argparse.Namespace, name: str, seed: int) -> tuple[Any, Any, Any]:
    """The model, and the tokenizers to train and to test with."""
    torch.manual_seed(seed)
    old = hf.AutoTokenizer.from_pretrained(args.model)
    model = hf.AutoModelForTokenClassification.from_pretrained(args.model, num_labels=len(TAGS), dtype=args.dtype)
    if (options := EXPANSIONS[name]) is None:
        return model, old, old
    vectors = word2vec(args.data, args.model, model.config.hidden_size if name == "unaligned" else 100)
    report = pk.expand_vocab(model, old, vectors, seed=seed, **options)
    if name == "aligned":
        print(report)
    new = report.tokenizer
    return model, pk.prepare.MixedTokenizer(old, new, seed=seed) if name == "mixed" else new, new


def vocabulary(args: argparse.Namespace) -> Iterator[dict[str, Any]]:
    train, test = (sentences(args.data / f"ncbi_disease/{name}.tsv") for name in ("train", "test"))
    test = test[: args.scored]
    for seed, name in itertools.product(args.seeds or [0], args.expansions):
        model, in_training, tokenizer = expanded(args, name, seed)
        step = stepper(model, steps := args.steps or 170)
        for rows in batches(train, steps, seed):
            step(tagged(in_training, rows))
        found, tokens = [], 0
        for start in range(0, len(test), 64):
            with torch.no_grad():
                best = model.eval()(**(inputs := tagged(tokenizer, test[start : start + 64]))).logits.argmax(-1)
            found += [[TAGS[i] for i in row[kept]] for row, kept in zip(best, inputs["labels"] >= 0, strict=True)]
            tokens += int(inputs["attention_mask"].sum())
        scores = Evaluator([tags for _, tags in test], found, ["Disease"], loader="list").evaluate()
        yield {"expansion": name, "seed": seed, "f1": scores["overall"]["strict"].f1, "test tokens": tokens}


def steps(args: argparse.Namespace) -> Iterator[dict[str, Any]]:
    """The models take turns on the same batches."""
    timed = batches(sentences(args.data / "ncbi_disease/train.tsv"), (args.steps or 20) + 1, 0)
    made = {name: expanded(args, name, 0) for name in ("none", "aligned", "mixed")}
    runs = {name: (stepper(model, len(timed)), tokenizer) for name, (model, tokenizer, _) in made.items()}
    rounds = [{name: step(tagged(tokenizer, rows)) for name, (step, tokenizer) in runs.items()} for rows in timed]
    yield {f"{name}, s a step": statistics.mean(one[name] for one in rounds[1:]) for name in runs}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    data, parts = os.environ.get("PEFT_KERNELS_DATA"), {part.__name__: part for part in (noise, vocabulary, steps)}
    parser.add_argument("part", choices=parts)
    parser.add_argument("--data", type=Path, default=data, required=data is None)
    parser.add_argument("--model", default="google-bert/bert-base-uncased")
    parser.add_argument("--dtype", choices=("float32", "bfloat16"), default="float32")
    parser.add_argument("--steps", type=int, help="default: three epochs of the verses, and half of one of the tagging")
    parser.add_argument("--seeds", type=int, nargs="+", help="default: five for noise, and one for vocabulary")
    parser.add_argument("--expansions", choices=EXPANSIONS, nargs="+", default=list(EXPANSIONS))
    parser.add_argument("--scored", type=int, help="how many test sentences; default: all")
    args = parser.parse_args()
    for result in parts[args.part](args):
        print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main()
