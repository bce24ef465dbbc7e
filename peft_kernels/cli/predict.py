"""`peft-kernels predict`: a trained folder's answers to the rows of a file."""

import argparse
from typing import Any

from peft_kernels.cli import common, data_options
from peft_kernels.cli.progress import Display

_OF_SOURCE = ("name", "text", "pair", "columns", "encoding", "separator", "sheet")


def register(commands: Any) -> None:
    parser = commands.add_parser("predict", help="answer the rows of a file with a trained adapter")
    parser.add_argument("--adapter", required=True, metavar="DIR", help="that train wrote")
    parser.add_argument("--input", required=True, metavar="FILE")
    parser.add_argument("--out", required=True, metavar="FILE", help="ending in .jsonl or .csv")
    parser.add_argument("--overwrite", action="store_true", help="replace FILE")
    parser.add_argument("--task-name", dest="name", metavar="NAME", help="which of several tasks")
    parser.add_argument("--model", metavar="NAME", help="the base, if it is no longer where it was")
    parser.add_argument("--beams", type=common.positive, metavar="N", help="default: 1")
    parser.add_argument("--max-new-tokens", type=common.positive, metavar="N", help="default: by the training labels")
    parser.add_argument(
        "--top-k",
        type=common.positive,
        metavar="N",
        help="add the N likeliest classes, or sample text from the N likeliest tokens",
    )
    parser.add_argument("--probabilities", action="store_true", help="add every class's")
    parser.add_argument("--temperature", type=float, metavar="T", help="sample text; default: the likeliest token")
    parser.add_argument("--top-p", type=float, metavar="P", help="sample text from the likeliest tokens that make up P")
    parser.add_argument("--seed", type=int, metavar="N", help="for sampling; default: 0")
    data_options.add(parser, labelled=False)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    options, predicting = data_options.given(args), data_options.training("predicting")
    source = predicting.Source(options.pop("input"), **{name: options.pop(name, None) for name in _OF_SOURCE})
    with common.as_usage_errors(), Display() as display:
        rows = predicting.predict(
            source=source, say=display.say, advance=lambda done: display.show(f"{done:,} rows", done, None), **options
        )
    print(f"{rows:,} rows written to {args.out}")
    return 0
