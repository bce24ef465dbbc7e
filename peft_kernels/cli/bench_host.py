"""`peft-kernels bench host`: what a training step costs the host, beside peft."""

import argparse
import importlib
from typing import Any

import torch

from peft_kernels.cli import common


def register(subjects: Any) -> None:
    parser = subjects.add_parser("host", help="the time of a training step that does no arithmetic, beside peft's")
    common.add_filter(parser)
    common.add_json(parser)
    parser.add_argument("--rounds", type=common.positive, default=25, help="timings of each contender; default: 25")
    parser.set_defaults(run=run)


def _row(result: dict[str, Any]) -> list[str]:
    ours, peft = result["contenders"].values()
    return [
        result["name"],
        f"{ours['ms']:.1f} / {peft['ms']:.1f}",
        f"{ours['calls']:,} / {peft['calls']:,}",
        f"{result['speedup']:.2f}×",
        f"{result['target']:g}×" + ("" if result["speedup"] >= result["target"] else " missed"),
    ]


def run(args: argparse.Namespace) -> int:
    common.need_peft()
    host = importlib.import_module("peft_kernels.bench.host")  # transformers takes seconds to import
    cases = common.matching(((case.name, case) for case in host.CASES), args.filter)
    results = [host.run(case, args.rounds) for case in common.track(cases, "Timing")]
    machine = common.describe_machine(torch.device("cpu"), "cpu") | {"threads": 1}
    common.print_table(machine, ["ours / peft", "ms", "calls", "as fast", "target"], map(_row, results))
    rows, length = host.BATCH
    print(f"Medians of {args.rounds} rounds: {host.LAYERS} layers, {host.WIDTH} wide, on {rows} × {length} tokens.")
    common.write_json(args.json, {"machine": machine, "rounds": args.rounds, "results": results})
    return 0
