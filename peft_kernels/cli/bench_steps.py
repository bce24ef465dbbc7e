"""`peft-kernels bench steps`: whole training steps on real text, beside peft and adapters."""

import argparse
import importlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from peft_kernels.bench import step_cases
from peft_kernels.cli import common


def register(subjects: Any) -> None:
    parser = subjects.add_parser("steps", help="whole training steps on a CPU, beside peft and adapters")
    files = ", ".join(path for path, *_ in step_cases.FILES.values())
    parser.add_argument("--data", type=Path, required=True, metavar="FOLDER", help=f"it holds {files}")
    common.add_filter(parser)
    common.add_json(parser)
    parser.add_argument("--batches", type=common.positive, default=10, help="that are timed; default: 10")
    parser.add_argument("--model", metavar="NAME", help="in place of the chosen steps' own, and of the same family")
    parser.add_argument(
        "--adapters-python", metavar="PATH", help="of an environment with adapters, which is MAM's peer"
    )
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile, which is slow to start")
    parser.add_argument("--no-breakdown", action="store_true", help="leave out ours without each of its parts")
    parser.set_defaults(run=run)


def _row(name: str, result: dict[str, float]) -> list[str]:
    memory = (f"{result[key] / 2**20:,.0f}" for key in ("saved_bytes", "peak_bytes"))
    return [
        name,
        f"{result['seconds']:.2f}",
        f"{result['tokens_a_second']:,.0f}",
        f"{result['share_of_limit']:.0%}",
        *memory,
    ]


def _verdicts(report: dict[str, Any]) -> Iterator[str]:
    for key, target, words in (("speedup", "target", "as fast"), ("less_saved", "target_less_saved", "less saved")):
        if key in report and report[target]:
            missed = "" if report[key] >= report[target] else ", missed"
            yield f"{report[key]:.2f}× {words}; target: {report[target]:g}×{missed}"
    if ratio := report.get("bfloat16_over_float32"):
        most = step_cases.MOST_OVER_FLOAT32
        missed = "" if ratio <= most else ", missed"
        yield f"bfloat16 takes {ratio:.2f}× float32's time; target: at most {most:g}×{missed}"
    if report["target"] and "speedup" not in report:
        yield "No peer ran; give --adapters-python."


def run(args: argparse.Namespace) -> int:
    steps = importlib.import_module("peft_kernels.bench.steps")  # transformers takes seconds to import
    machine, reports = common.describe_machine(torch.device("cpu"), "cpu"), []
    for step in common.matching(((step.name, step) for step in step_cases.STEPS), args.filter):
        step = replace(step, model=args.model or step.model)
        chosen = list(steps.contenders(step, not args.no_compile, not args.no_breakdown, bool(args.adapters_python)))
        try:
            reports.append(report := steps.run(step, args.data, args.batches, chosen, args.adapters_python))
        except (OSError, ValueError, steps.WorkerError) as error:
            raise common.UsageError(f"cannot run {step.name!r}: {error}") from error
        header = [step.name, "seconds", "tokens a second", "of the limit", "saved, MiB", "process, MiB"]
        common.print_table(machine, header, (_row(*item) for item in report["contenders"].items()))
        print(
            *_verdicts(report),
            f"{report['padding']:.0%} of the batches' positions are padding.\n",
            sep="\n",
            flush=True,
        )
        common.write_json(args.json, {"machine": machine, "results": reports})
    return 0
