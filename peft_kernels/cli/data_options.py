"""What the commands share that take a user's rows: the options for reading a file, and their start-up."""

import argparse
import importlib
from typing import Any

from peft_kernels.cli import common

READING = ("text", "pair", "label", "columns", "encoding", "separator", "sheet")


def add_reading(parser: argparse.ArgumentParser, labelled: bool, sets: bool = False) -> None:
    group = parser.add_argument_group(
        "reading files", "CSV, TSV, JSON Lines, JSON, Parquet, xlsx, CoNLL or plain text."
    )
    group.add_argument("--text", metavar="COLUMN", help="default: text, tokens, messages, conversations or prompt")
    group.add_argument("--pair", metavar="COLUMN", help="a second text")
    if labelled:
        group.add_argument(
            "--label",
            metavar="COLUMN",
            help="classes, numbers, tags or the text to write; default: label, tags or completion",
        )
    if labelled and sets:
        group.add_argument("--label-separator", metavar="TEXT", help="between the labels of a cell, as in a|b")
    group.add_argument("--columns", type=lambda text: text.split(","), metavar="A,B", help="for a file with no header")
    for name in ("encoding", "separator", "sheet"):
        group.add_argument(f"--{name}", help="default: told from the file")


def add(parser: argparse.ArgumentParser, labelled: bool) -> None:
    add_reading(parser, labelled, sets=True)
    parser.add_argument("--dtype", choices=("float32", "bfloat16"), help="default: float32 on a CPU, bfloat16 on a GPU")
    parser.add_argument("--batch-size", type=common.positive, metavar="N", help="rows in a step, in all; default: 32")


def given(args: argparse.Namespace) -> dict[str, Any]:
    return {name: value for name, value in vars(args).items() if value is not None and name != "run"}


def training(module: str) -> Any:
    """transformers takes seconds to import, and reports at length on every new task head."""
    logging = importlib.import_module("transformers").logging
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    return importlib.import_module(f"peft_kernels.training.{module}")
