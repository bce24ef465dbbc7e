"""`peft-kernels vocab`: expands a model's vocabulary, and writes the new rows and the tokenizer for `pk.load`."""

import argparse
import importlib
from pathlib import Path
from typing import Any

import torch

import peft_kernels as pk
from peft_kernels.cli import common
from peft_kernels.prepare.rows import INITS


def register(commands: Any) -> None:
    parser = commands.add_parser("vocab", help="add a domain's words to a model's vocabulary")
    parser.add_argument("--model", required=True, metavar="NAME", help="on the Hugging Face hub, or a folder")
    parser.add_argument("--vectors", type=Path, metavar="FILE", help="word2vec, GloVe or fastText .vec, gzipped or not")
    parser.add_argument("--corpus", type=Path, metavar="FILE", help="a text on each line: for counts, and for word2vec")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR")
    parser.add_argument("--max-new", type=common.positive, metavar="N", help="default: all that save tokens")
    parser.add_argument("--min-count", type=common.positive, metavar="N", help="with --corpus; default: 5")
    parser.add_argument("--init", choices=INITS, default="aligned", help="default: %(default)s")
    parser.add_argument("--blend", action="store_true", help="move shared words halfway to their mapped vectors")
    parser.add_argument("--distill", default=False, **common.DISTILL)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--overwrite", action="store_true", help="replace an earlier result in DIR")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    if args.vectors is None and args.corpus is None:
        raise common.UsageError("give --vectors, --corpus or both")
    if args.distill and args.corpus is None:
        raise common.UsageError("--distill needs texts that hold the new words; give --corpus")
    if args.out.exists() and not args.overwrite and (args.out.is_file() or any(args.out.iterdir())):
        raise common.UsageError(f"{args.out} is not empty; name another folder, or pass --overwrite")
    hf = importlib.import_module("transformers")  # takes seconds
    options = {name: getattr(args, name) for name in ("corpus", "min_count", "init", "blend", "seed", "distill")}
    with common.as_usage_errors():
        tokenizer = hf.AutoTokenizer.from_pretrained(args.model, trust_remote_code=False)
        model = hf.AutoModel.from_pretrained(args.model, trust_remote_code=False).requires_grad_(False)
        if args.distill and torch.cuda.is_available():
            model.cuda()
        report = pk.expand_vocab(model, tokenizer, args.vectors, args.max_new, **options)
        pk.save(model, args.out)
    print(report, f"Saved in {args.out}, for pk.load and AutoTokenizer.", sep="\n")
    return 0
