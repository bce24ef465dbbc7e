"""`peft-kernels tune`: times the routes and the tiles on this device, and stores the winners."""

import argparse
import os
from typing import Any

from peft_kernels.backends import tuning
from peft_kernels.bench import tune
from peft_kernels.cli import common


def register(commands: Any) -> None:
    parser = commands.add_parser("tune", help="time the routes and the tiles on this device, and store the winners")
    common.add_shared_options(parser)
    common.add_suite(parser)
    common.add_dtype(parser)
    parser.add_argument("--rounds", type=common.positive, default=7, help="timings of each contender; default: 7")
    parser.add_argument("--no-tiles", action="store_true", help="time the routes alone; tiles take long to compile")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    backend = common.resolve_backend(args)
    if backend not in ("cpu", "triton"):
        raise common.UsageError(f"the {backend} backend has neither routes nor tiles")
    dtype = common.dtype_of(args)
    problems = [benchmark.problem for benchmark in common.benchmarks_of(args)]
    workers = 0 if args.no_tiles else min(os.cpu_count() or 1, 8) if args.device.type == "cuda" else 1
    rows, results = [], []
    try:
        tuning.read()
        for race in tune.races(problems, backend, args.device, dtype, args.rounds, workers):
            tuning.store(args.device, **{"routes": {}, "tiles": {}} | {race.kind: {race.key: race.winner}})
            default, winner = (1e3 * race.seconds[one] for one in (next(iter(race.seconds)), race.winner))
            rows.append([race.key, str(race.winner), f"{winner:.3g}", f"{default:.3g}"])
            results.append({"key": race.key, "ms": {str(one): 1e3 * s for one, s in race.seconds.items()}})
    except (OSError, ValueError) as error:
        raise common.UsageError(str(error)) from error
    machine = common.describe_machine(args.device, backend)
    common.print_table(machine, ["calls", "winner", "ms", "the default's"], rows, text=2)
    print(f"Stored in {tuning.path()}." if rows else "None of these calls has a choice of routes or tiles here.")
    common.write_json(args.json, {"machine": machine, "results": results})
    return 0
