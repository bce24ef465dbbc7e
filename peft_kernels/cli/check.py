"""`peft-kernels check`: every op, or a fused model, against float64."""

import argparse
import importlib
import math
import os
from typing import Any

from peft_kernels.backends.choice import requested_backend, use_backend
from peft_kernels.check import cases
from peft_kernels.check.compare import Verdict, compare
from peft_kernels.cli import common, model_options


def register(commands: Any) -> None:
    parser = commands.add_parser("check", help="compare every op's outputs and gradients with float64")
    common.add_shared_options(parser)
    common.add_filter(parser)
    parser.add_argument(
        "--dtype",
        choices=common.DTYPES,
        action="append",
        help="may be repeated; default: all three, or float32 for a model",
    )
    parser.add_argument(
        "--model", metavar="NAME", help="check this model and not the ops; default: the base of --adapter"
    )
    parser.add_argument("--steps", type=common.positive, help="of the model's training run; default: 32")
    model_options.add(parser, batch=2, length=32, dropout=None)
    parser.set_defaults(run=run)


def _as_json(verdict: Verdict) -> dict[str, Any]:
    numbers = {"error": verdict.error, "plain_error": verdict.plain_error, "allowed": verdict.allowed}
    return {"passed": verdict.passed} | {key: n if math.isfinite(n) else None for key, n in numbers.items()}


def _cells(verdicts: list[Verdict]) -> list[str]:
    worst = max(verdicts, key=lambda verdict: verdict.share)
    errors = (f"{n:.1e}" for n in (worst.error, worst.plain_error, worst.allowed))
    return [worst.tensor, *errors, "ok" if worst.passed else "FAILED"]


def _finish(
    args: argparse.Namespace, machine: dict[str, Any], titles: list[str], rows: list[list[str]], results: Any
) -> int:
    header = [*titles, "worst tensor", "error", "plain error", "allowed", "result"]
    common.print_table(machine, header, rows, text=len(titles) + 1)
    common.write_json(args.json, {"machine": machine, "results": results})
    failed = sum(row[-1] != "ok" for row in rows)
    print(f"{len(rows) - failed} passed, {failed} failed")
    return 1 if failed else 0


def _check_model(args: argparse.Namespace, backend: str) -> int:
    if args.filter:
        raise common.UsageError("--filter chooses among the ops' cases, which --model does not run")
    compare_model = importlib.import_module("peft_kernels.check.model").compare_model
    rows, results = [], []
    for dtype in args.dtype or ["float32"]:
        model, batch, subject = model_options.with_random_batch(args, common.DTYPES[dtype], padded=True)
        with use_backend(requested_backend(args.backend)):
            print(model_options.fused_layers(model))
            verdicts = compare_model(model, batch, args.steps or 32, common.track)
        groups = {"outputs": verdicts[:2], f"{len(verdicts) - 3} gradients": verdicts[2:-1], "training": verdicts[-1:]}
        rows += [[name, dtype, *_cells(group)] for name, group in groups.items()]
        results.append(
            {"dtype": subject.pop("dtype"), "tensors": {verdict.tensor: _as_json(verdict) for verdict in verdicts}}
        )
    return _finish(args, common.describe_machine(args.device, backend) | subject, ["of", "dtype"], rows, results)


def run(args: argparse.Namespace) -> int:
    if args.device.type in ("meta", "mps"):
        raise common.UsageError(f"the check computes in float64, which the {args.device.type} device cannot")
    if args.model is None and args.adapter is not None:
        with common.as_usage_errors():
            args.model = importlib.import_module("peft_kernels.check.subjects").base_named_by(args.adapter)
    backend = common.resolve_backend(args, decodes=args.model is None)
    if args.model is not None:
        return _check_model(args, backend)
    if unused := model_options.given(args, (*model_options.NAMES, "steps")):
        raise common.UsageError(f"--{next(iter(unused))} needs --model")
    interpreted = backend == "triton" and os.environ.get("TRITON_INTERPRET") == "1"
    dtypes = args.dtype or [name for name in common.DTYPES if not (interpreted and name == "bfloat16")]
    problems = cases.DECODING if backend == "cuda" else cases.SMALL if interpreted else cases.SMALL + cases.LARGE
    chosen = common.matching(((f"{problem.op} {problem.name}", problem) for problem in problems), args.filter)

    rows, results = [], []
    pairs = [(p, dtype) for p in chosen for dtype in dtypes if cases.can_run(p, args.device, common.DTYPES[dtype])]
    for problem, dtype in common.track(pairs, "Checking"):
        verdicts = compare(problem, backend, args.device, common.DTYPES[dtype])
        rows.append([problem.op, problem.name, dtype, *_cells(verdicts)])
        tensors = {verdict.tensor: _as_json(verdict) for verdict in verdicts}
        results.append({"op": problem.op, "case": problem.name, "dtype": dtype, "tensors": tensors})

    if interpreted:
        print("Triton's interpreter: large cases are left out, and so is bfloat16 unless named, which it gets wrong.")
    return _finish(args, common.describe_machine(args.device, backend), ["op", "case", "dtype"], rows, results)
