"""`peft-kernels bench decode`: generation with another adapter in each row."""

import argparse
import importlib
from typing import Any

from peft_kernels.backends.choice import requested_backend, use_backend
from peft_kernels.bench import step_cases
from peft_kernels.cli import common


def register(subjects: Any) -> None:
    parser = subjects.add_parser("decode", help="generation with another adapter in each row, beside the base model")
    parser.add_argument(
        "--model", metavar="NAME", default=step_cases.SMOLLM, help="a causal model; default: %(default)s"
    )
    common.add_shared_options(parser)
    common.add_dtype(parser)
    for name, default, meaning in (
        ("batch", 8, "rows, and adapters"),
        ("length", 16, "tokens of the prompt"),
        ("tokens", 32, "that are generated"),
        ("rounds", 3, "timings of each contender"),
    ):
        parser.add_argument(f"--{name}", type=common.positive, default=default, help=f"{meaning}; default: {default}")
    parser.set_defaults(run=run)


def _row(name: str, result: dict[str, float]) -> list[str]:
    ratio, most = result["over_fused_base"], result["target"]
    target = f"at most {most:g}×{'' if ratio <= most else ', missed'}" if most else ""
    return [
        name,
        *(f"{result[key]:.1f}" for key in ("first_token_ms", "token_ms", "whole_ms")),
        f"{ratio:.2f}×",
        target,
    ]


def run(args: argparse.Namespace) -> int:
    if args.tokens < 2:
        raise common.UsageError("--tokens must be 2 or more, since the first one comes with the prompt")
    backend = common.resolve_backend(args)
    dtype = common.dtype_of(args)
    decode = importlib.import_module("peft_kernels.bench.decode")  # transformers takes seconds to import
    try:
        with use_backend(requested_backend(args.backend)):
            report = decode.run(args.model, args.device, dtype, args.batch, args.length, args.tokens, args.rounds)
    except (OSError, ValueError) as error:
        raise common.UsageError(f"cannot use {args.model!r}: {error}") from error
    machine = common.describe_machine(args.device, backend) | {"model": args.model, "batch": args.batch}
    header = ["milliseconds", "first token", "each later one", "in all", "over the fused base's", "target"]
    common.print_table(machine, header, (_row(*item) for item in report["contenders"].items()))
    print(f"The limit, of reading the base's weights once: {report['limit_ms']:.1f} ms a token.")
    common.write_json(args.json, {"machine": machine, **report})
    return 0
