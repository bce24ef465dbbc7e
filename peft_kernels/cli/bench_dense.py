"""`peft-kernels bench dense`: a training step with no padding, beside the processor's limit and peft."""

import argparse
import importlib
from typing import Any

import torch

from peft_kernels.cli import common


def register(subjects: Any) -> None:
    parser = subjects.add_parser("dense", help="a language model's step with no padding, beside the limit and peft")
    common.add_json(parser)
    parser.add_argument("--rounds", type=common.positive, default=7, help="timings of each contender; default: 7")
    parser.add_argument("--layers", type=common.positive, help="in place of SmolLM2-135M's 30")
    parser.set_defaults(run=run)


def _row(result: dict[str, Any]) -> list[str]:
    ours, peft = result["contenders"].values()
    missed = " missed" * (result["share_of_limit"] < result["target"])
    times = (f"{ms:,.0f}" for ms in (ours["ms"], peft["ms"], result["limit_ms"]))
    shares = (
        f"{result['share_of_limit']:.0%}",
        f"{result['target']:.0%}{missed}",
        f"{result['share_at_median_rate']:.0%}",
    )
    return [result["dtype"], *times, f"{result['speedup']:.2f}×", *shares]


def run(args: argparse.Namespace) -> int:
    common.need_peft()
    dense = importlib.import_module("peft_kernels.bench.dense")  # transformers takes seconds to import
    results = [
        dense.run(dense.case(args.layers), dtype, args.rounds) for dtype in common.track(dense.dtypes(), "Timing")
    ]
    machine = common.describe_machine(torch.device("cpu"), "cpu")
    common.print_table(
        machine,
        ["ms", "ours", "peft", "limit", "as fast", "of the limit", "target", "at the median rate"],
        map(_row, results),
    )
    rows, length = dense.BATCH
    print(f"Medians of {args.rounds} rounds: LoRA of rank {dense.RANK} on all linear layers, {rows} × {length} tokens.")
    print("The limit goes by the best rate of a large matmul in any round; a busy machine's median rate is lower.")
    common.write_json(args.json, {"machine": machine, "rounds": args.rounds, "layers": args.layers, "results": results})
    return 0
