"""`peft-kernels export`: a run as a folder that another tool opens alone."""

import argparse
from typing import Any

from peft_kernels.cli import common, data_options


def register(commands: Any) -> None:
    parser = commands.add_parser("export", help="write a trained adapter for transformers, peft or onnxruntime")
    parser.add_argument("--adapter", required=True, metavar="DIR", help="that train wrote")
    parser.add_argument(
        "--to",
        required=True,
        choices=("merged", "peft", "onnx"),
        help="a whole model for transformers, an adapter for peft, or a graph for onnxruntime",
    )
    parser.add_argument("--out", required=True, metavar="DIR")
    parser.add_argument("--overwrite", action="store_true", help="replace an earlier export")
    parser.add_argument("--model", metavar="NAME", help="the base, if it is no longer where it was")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    with common.as_usage_errors():
        done = data_options.training("exporting").export(**data_options.given(args))
    print(f"Checked in {done.tool} on {done.batches} batches: the logits are within {done.difference:.1g} of the run's")
    print(f"Saved in {args.out}; its README.md says how to open it")
    return 0
