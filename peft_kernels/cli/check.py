"""`peft-kernels check`: every op against float64."""

import argparse
import math
import os
from typing import Any

from peft_kernels.check import cases
from peft_kernels.check.compare import Verdict, compare
from peft_kernels.cli import common


def register(commands: Any) -> None:
    parser = commands.add_parser("check", help="compare every op's outputs and gradients with float64")
    common.add_shared_options(parser)
    parser.add_argument("--dtype", choices=common.DTYPES, action="append", help="may be repeated; default: all three")
    parser.set_defaults(run=run)


def _as_json(verdict: Verdict) -> dict[str, Any]:
    numbers = {"error": verdict.error, "plain_error": verdict.plain_error, "allowed": verdict.allowed}
    return {"passed": verdict.passed} | {key: n if math.isfinite(n) else None for key, n in numbers.items()}


def run(args: argparse.Namespace) -> int:
    if args.device.type in ("meta", "mps"):
        raise common.UsageError(f"the check computes in float64, which the {args.device.type} device cannot")
    backend = common.resolve_backend(args)
    interpreted = backend == "triton" and os.environ.get("TRITON_INTERPRET") == "1"
    dtypes = args.dtype or [name for name in common.DTYPES if not (interpreted and name == "bfloat16")]
    problems = cases.SMALL if interpreted else cases.SMALL + cases.LARGE
    chosen = common.matching(((f"{problem.op} {problem.name}", problem) for problem in problems), args.filter)

    rows, results = [], []
    for problem, dtype in common.track([(problem, dtype) for problem in chosen for dtype in dtypes], "Checking"):
        verdicts = compare(problem, backend, args.device, common.DTYPES[dtype])
        worst = max(verdicts, key=lambda verdict: verdict.share)
        errors = (f"{n:.1e}" for n in (worst.error, worst.plain_error, worst.allowed))
        rows.append([problem.op, problem.name, dtype, worst.tensor, *errors, "ok" if worst.passed else "FAILED"])
        tensors = {verdict.tensor: _as_json(verdict) for verdict in verdicts}
        results.append({"op": problem.op, "case": problem.name, "dtype": dtype, "tensors": tensors})

    machine = common.describe_machine(args.device, backend)
    header = ["op", "case", "dtype", "worst tensor", "error", "plain error", "allowed", "result"]
    common.print_table(machine, header, rows, text=4)
    common.write_json(args.json, {"machine": machine, "results": results})
    if interpreted:
        print("Triton's interpreter: large cases are left out, and so is bfloat16 unless named, which it gets wrong.")
    failed = sum(row[-1] != "ok" for row in rows)
    print(f"{len(rows) - failed} passed, {failed} failed")
    return 1 if failed else 0
