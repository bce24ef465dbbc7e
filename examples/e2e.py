"""Tunes MAM on t5-small to describe restaurants, and generates with beams from the saved adapter in a new process.

    python examples/e2e.py --data FOLDER --adapter OUT

FOLDER holds devset.csv and testset_w_refs.csv of the E2E data (Novikova, Dušek and Rieser, 2017); by default it is
$PEFT_KERNELS_DATA/e2e. It needs sacrebleu.
"""

import argparse
import itertools
import os
import re
import subprocess
import sys
from pathlib import Path

import sacrebleu
import transformers as hf
from tables import rows_under

import peft_kernels as pk


def source(meaning: str) -> str:
    """T5's tokenizer spends fewer tokens on "name: Zizzi; area: riverside" than on "name[Zizzi], area[riverside]"."""
    return "; ".join(f"{slot.strip()}: {value}" for slot, value in re.findall(r"([^,\[\]]+)\[(.*?)\]", meaning))


def train(args: argparse.Namespace) -> None:
    tokenizer, rows = hf.AutoTokenizer.from_pretrained(args.model), rows_under(args.data / "devset.csv", "mr", "ref")
    hf.set_seed(0)
    model = pk.adapt(hf.AutoModelForSeq2SeqLM.from_pretrained(args.model), pk.MAM())
    arguments = hf.Seq2SeqTrainingArguments(
        args.adapter, per_device_train_batch_size=16, num_train_epochs=1, max_steps=args.steps, learning_rate=5e-4,
        warmup_steps=0.06, logging_steps=25, save_strategy="no",
    )  # fmt: skip
    examples = [tokenizer(source(meaning), text_target=text) for meaning, text in rows]
    collator = hf.DataCollatorForSeq2Seq(tokenizer)
    hf.Seq2SeqTrainer(model, arguments, train_dataset=examples, data_collator=collator).train()
    pk.save(model, args.adapter)


def generate(args: argparse.Namespace) -> None:
    tokenizer = hf.AutoTokenizer.from_pretrained(args.model)
    model = pk.load(hf.AutoModelForSeq2SeqLM.from_pretrained(args.model), args.adapter)
    references: dict[str, list[str]] = {}
    for meaning, text in rows_under(args.data / "testset_w_refs.csv", "mr", "ref"):
        references.setdefault(source(meaning), []).append(text)
    sources, texts = sorted(list(references)[: args.scored], key=len), []
    for start in range(0, len(sources), 32):
        batch = tokenizer(sources[start : start + 32], padding=True, return_tensors="pt")
        tokens = model.generate(**batch, num_beams=4, max_new_tokens=80)
        texts += tokenizer.batch_decode(tokens, skip_special_tokens=True)
    metric = sacrebleu.BLEU()
    score = metric.corpus_score(texts, list(itertools.zip_longest(*(references[given] for given in sources))))
    print(sources[-1], texts[-1], f"{len(texts)} texts", score, metric.get_signature(), sep="\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    data = os.environ.get("PEFT_KERNELS_DATA")
    parser.add_argument("--data", type=Path, default=data and Path(data, "e2e"), required=not data)
    parser.add_argument("--adapter", type=Path, required=True, help="the folder to save it in")
    parser.add_argument("--model", default="google-t5/t5-small")
    parser.add_argument("--steps", type=int, default=-1, help="default: one epoch")
    parser.add_argument("--scored", type=int, help="how many test inputs; default: all")
    parser.add_argument("--generate", action="store_true", help="only generate, from the saved adapter")
    args = parser.parse_args()
    if args.generate:
        generate(args)
    else:
        train(args)
        sys.exit(subprocess.run([sys.executable, *sys.argv, "--generate"], check=False).returncode)


if __name__ == "__main__":
    main()
