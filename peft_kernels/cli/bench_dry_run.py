"""`peft-kernels bench dry-run`: what a whole step would ask of a GPU, counted without one."""

import argparse
import importlib
from typing import Any

import torch

from peft_kernels.cli import common

COLUMNS = {  # the title, the unit and the format, by the result's key
    "launches_a_layer": ("launches a layer", 1, ".0f"),
    "bytes_a_layer": ("MiB a layer", 2**20, ",.0f"),
    "host_ms": ("host, ms", 1, ".0f"),
    "waits": ("waits", 1, ".0f"),
    "kernels_compiled": ("kernels compiled", 1, ".0f"),
}
VERDICTS = ("launches' target", "host over peft (target)", "over the faster peer")


def register(subjects: Any) -> None:
    parser = subjects.add_parser("dry-run", help="launches, bytes and host time of whole steps on the GPU path")
    common.add_filter(parser)
    common.add_json(parser)
    parser.add_argument("--rounds", type=common.positive, default=9, help="timings of the host; default: 9")
    parser.set_defaults(run=run)


def row(result: dict[str, Any]) -> list[str]:
    pair = result["contenders"].values()
    cells = (" / ".join(format(own[key] / unit, form) for own in pair) for key, (_, unit, form) in COLUMNS.items())
    targets = result["targets"]
    verdicts = {name: ", MISSED" if name in result["missed"] else "" for name in targets}
    launches = f"at most {targets['launches_a_layer']}{verdicts['launches_a_layer']}"
    host = f"{result['host_speedup']:.2f}× ({targets['host_speedup']}×{verdicts['host_speedup']})"
    return [result["name"], *cells, launches, host, f"{result['host_speedup_over_faster']:.2f}×"]


def run(args: argparse.Namespace) -> int:
    with common.as_usage_errors():  # these need Triton and peft, and transformers takes seconds to import
        dry_run, _ = (importlib.import_module(name) for name in ("peft_kernels.bench.dry_run", "peft"))
    if dry_run.triton.knobs.runtime.interpret:
        raise common.UsageError("TRITON_INTERPRET is set, and a dry run compiles its kernels; unset it")
    cases = common.matching(((case.name, case) for case in dry_run.gpu_cases.STEPS), args.filter)
    results = [dry_run.run(case, args.rounds) for case in common.track(cases, "Counting")]
    machine = common.describe_machine(torch.device("cpu"), "triton") | {"threads": 1, "compiled for": dry_run.TARGET}
    titles = ["ours / peft / peft + Liger", *(title for title, *_ in COLUMNS.values()), *VERDICTS]
    common.print_table(machine, titles, map(row, results))
    for name, reason in dict.fromkeys(pair for result in results for pair in result["absent"].items()):
        print(f"{name} is absent: {reason}.")
    print("Counted, and not run on a GPU. The host's time is that of the same model 32 wide.")
    common.write_json(args.json, {"machine": machine, "rounds": args.rounds, "results": results})
    return 0
