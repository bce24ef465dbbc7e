"""`peft-kernels bench precision`: a CPU's matmul and training step in float32, in bfloat16 and on 4-bit weights."""

import argparse
import importlib
import importlib.util
import os
import subprocess
import sys
from typing import Any

import torch

from peft_kernels.backends import native
from peft_kernels.cli import common

PARTS = ("matmul", "steps", "memory")


def register(subjects: Any) -> None:
    parser = subjects.add_parser("precision", help="a CPU's matmul and step in float32, bfloat16 and 4 bits")
    common.add_json(parser)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS[:2], help="default: matmul steps")
    parser.add_argument("--rounds", type=common.positive, default=7, help="timings of each step; default: 7")
    parser.add_argument("--layers", type=common.positive, help="in place of the models' own number")
    parser.set_defaults(run=run)


def _again(args: argparse.Namespace, caps: dict[str, str]) -> int:
    """In a process whose libraries load under the caps."""
    options = {"--json": args.json, "--rounds": args.rounds, "--layers": args.layers}
    words = [str(word) for pair in options.items() if pair[1] is not None for word in pair]
    command = [sys.executable, "-m", "peft_kernels", "bench", "precision", *words, "--parts", *args.parts]
    return subprocess.run(command, env=os.environ | caps, check=False).returncode


def _verdict(value: float, target: float, unit: str = "×") -> str:
    missed = value < target if unit == "×" else value > target
    return f"{value:.2f}{unit} (target: {target:g}{unit}{', missed' * missed})"


def run(args: argparse.Namespace) -> int:
    if fault := native.fault():
        raise common.UsageError(fault)
    if set(args.parts) != {"matmul"}:
        common.need_peft()
        if importlib.util.find_spec("bitsandbytes") is None:
            raise common.UsageError("a 4-bit base needs bitsandbytes: pip install 'peft-kernels[quantize]'")
    precision = importlib.import_module("peft_kernels.bench.precision")  # transformers takes seconds to import
    if not (caps := precision.caps()).items() <= os.environ.items():
        return _again(args, caps)
    machine, targets, report = common.describe_machine(torch.device("cpu"), "cpu"), precision.TARGETS, dict[str, Any]()
    if "memory" in args.parts:
        own = report["memory"] = precision.memory(args.layers)
        peak = _verdict(own["gigabytes"], targets["gigabytes"], " GB")
        print(f"A checkpointed step at 1 × 512 on NF4, in Llama-3-8B's shape: {own['seconds']:.0f} s, and {peak}.")
    if "matmul" in args.parts:
        own = report["matmul"] = precision.matmul(15 * args.rounds)
        rows = (
            [name, f"{r['ms']:.1f}", f"{own['flops'] / r['ms'] / 1e6:.0f}"] for name, r in own["contenders"].items()
        )
        common.print_table(machine, ["512 × 768 → 3072, and back", "ms", "GFLOP/s"], rows)
        print(f"Over the best in float32: {_verdict(own['speedup'], targets['matmul'])}.")
    if "steps" in args.parts:
        own = report["steps"] = precision.steps(args.layers, args.rounds)
        limits = [f"{own['limit_ms'][half]:,.0f}" for half in (0, 1, 1)]
        rows = ([n, f"{r['ms']:,.0f}", ms] for (n, r), ms in zip(own["contenders"].items(), [*limits, ""], strict=True))
        common.print_table(machine, ["the dense step", "ms", "limit"], rows)
        print(f"bfloat16 over float32: {_verdict(own['bfloat16'], targets['bfloat16'])}.")
        print(f"NF4 over bfloat16: {_verdict(own['nf4'], targets['nf4'])}, and over peft: {own['over_peft']:.2f}×.")
    common.write_json(
        args.json,
        {
            "machine": machine,
            "aten": torch.backends.cpu.get_cpu_capability(),
            "rounds": args.rounds,
            "layers": args.layers,
            **report,
        },
    )
    return 0
