"""`peft-kernels bench`: our ops beside their peers and the limit. Each other subject has its own file."""

import argparse
from typing import Any

from peft_kernels.bench import ops, peers
from peft_kernels.cli import (
    bench_decode,
    bench_dense,
    bench_dry_run,
    bench_host,
    bench_model,
    bench_precision,
    bench_steps,
    common,
)


def register(commands: Any) -> None:
    subjects = commands.add_parser("bench", help="time the kernels").add_subparsers(required=True, metavar="SUBJECT")
    parser = subjects.add_parser("ops", help="each op, forward and backward, beside its peers and its limit")
    common.add_shared_options(parser)
    common.add_suite(parser)
    common.add_dtype(parser)
    parser.add_argument("--rounds", type=common.positive, default=15, help="timings of each contender; default: 15")
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile, which is slow to start")
    parser.set_defaults(run=run_ops)
    for other in (bench_model, bench_steps, bench_dense, bench_precision, bench_host, bench_decode, bench_dry_run):
        other.register(subjects)


def _row(result: dict[str, Any]) -> list[str]:
    contenders = result["contenders"]
    ours, peer = contenders[peers.OURS], contenders[result["fastest_peer"]]
    eager = min(measured["ms"] for name, measured in contenders.items() if name.startswith("eager"))
    times = (ours["ms"], eager, contenders.get("compiled", {}).get("ms"), result["limit_ms"])
    return [
        result["name"],
        *("-" if ms is None else f"{ms:.3g}" if ms < 100 else f"{ms:.0f}" for ms in times),
        f"{result['speedup']:.2f}×",
        f"{result['target']:g}×" + ("" if result["speedup"] >= result["target"] else " missed"),
        *(f"{ours[key] / 2**20:.0f} / {peer[key] / 2**20:.0f}" for key in ("saved_bytes", "peak_bytes")),
    ]


def run_ops(args: argparse.Namespace) -> int:
    backend = common.resolve_backend(args)
    dtype = common.dtype_of(args)
    chosen = common.benchmarks_of(args)

    options = {"backend": backend, "rounds": args.rounds, "compiled": not args.no_compile}
    report = ops.run_all(common.track(chosen, "Timing"), args.device, dtype, **options)

    machine = common.describe_machine(args.device, backend) | {"dtype": str(dtype).removeprefix("torch.")}
    header = ["forward and backward", "ours", "eager", "compiled", "limit", "speed-up", "target", "saved", "peak"]
    common.print_table(machine, header, map(_row, report["results"]))
    for result in report["results"]:
        if (ratio := result["over_linear"]) is not None:
            most = result["most_over_linear"]
            verdict = "" if most is None else f"; target: at most {most:g}×" + ("" if ratio <= most else ", missed")
            print(f"{result['name']}: {ratio:.2f}× a plain linear layer's time{verdict}")
    print(f"Median milliseconds of {args.rounds} rounds. Memory is in MiB, ours / the fastest peer's.")
    ceilings = report["ceilings"]
    print(f"Ceilings: {ceilings['flops'] / 1e9:,.0f} GFLOP/s, {ceilings['bandwidth'] / 1e9:,.0f} GB/s.")
    common.write_json(args.json, {"machine": machine, "rounds": args.rounds, **report})
    return 0
