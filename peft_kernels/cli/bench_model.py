"""`peft-kernels bench model`: a training step of the user's model, on their own rows or on random ones."""

import argparse
import importlib
import sys
from typing import Any

from peft_kernels.backends.choice import requested_backend, use_backend
from peft_kernels.cli import common, data_options, model_options

_BATCHES_A_ROUND, _ROWS = 2, 16  # of a file. Sorting by length gains little in a few batches


def register(subjects: Any) -> None:
    parser = subjects.add_parser("model", help="a training step of your model, fused beside plain peft")
    add = parser.add_argument
    add("model", metavar="NAME", help="on the Hugging Face Hub, or a folder")
    common.add_shared_options(parser)
    common.add_dtype(parser)
    add("--rounds", type=common.positive, default=5, help="timings of each contender; default: 5")
    add("--compile", action="store_true", help="also time peft under torch.compile")
    add("--data", metavar="FILE", help=f"as train reads it, in batches of {_ROWS}; default: random input, unpadded")
    add("--task", help="of that file: classification, tagging, seq2seq or causal; default: as train would tell it")
    model_options.add(parser, batch=4, length=128, dropout=0.1)
    data_options.add_reading(parser, labelled=True)
    parser.set_defaults(run=run)


def _on_file(args: argparse.Namespace) -> tuple[Any, list[Any], list[Any], dict[str, Any]]:
    """The model, its batches, the same rows grouped by length, and a description."""
    if args.adapter is not None:
        raise common.UsageError("--adapter brings its own task, and --data another; time its method with --method")
    tuning, sample = model_options.tuning_of(args), importlib.import_module("peft_kernels.bench.sample")
    with common.as_usage_errors():
        source = sample.Source(args.data, **model_options.given(args, data_options.READING))
        options = {"task": args.task, "batch_size": args.batch or _ROWS, "max_length": args.length}
        options["max_steps"] = _BATCHES_A_ROUND * args.rounds
        settings = sample.Settings(args.model, [source], list(tuning.method or ["lora"]), **options)
        drawn = sample.draw(settings, tuning.prefix or 0, lambda message: print(message, file=sys.stderr))
    model, subject = model_options.load(args, common.dtype_of(args), drawn.head)
    batches, grouped = ([{k: t.to(args.device) for k, t in batch.items()} for batch in own] for own in drawn[1:])
    return model, batches, grouped, subject | {"input": f"{args.data}, {settings.batch_size} rows"}


def run(args: argparse.Namespace) -> int:
    backend, rounds = common.resolve_backend(args), args.rounds
    if args.data is not None:
        model, batches, grouped, subject = _on_file(args)
    elif unused := model_options.given(args, ("task", *data_options.READING)):
        raise common.UsageError(f"--{next(iter(unused))} needs --data")
    else:
        model, batch, subject = model_options.with_random_batch(args, common.dtype_of(args), padded=False)
        batches, grouped = [batch] * rounds, None
    with use_backend(requested_backend(args.backend)):
        layers = model_options.fused_layers(model)
        report = importlib.import_module("peft_kernels.bench.model").run(model, batches, grouped, args.compile)

    machine = common.describe_machine(args.device, backend) | subject
    rows = (
        [name, f"{result['ms']:.0f}", *(f"{result[key] / 2**20:.0f}" for key in ("saved_bytes", "peak_bytes"))]
        for name, result in report["contenders"].items()
    )
    common.print_table(machine, ["forward and backward", "ms", "saved, MiB", "peak, MiB"], rows)
    if report["peer"] is not None:
        print(f"peft has {report['peer']}.")
    if grouped is None:
        print(f"{report['speedup']:.2f}× as fast, by the median of {rounds} rounds.")
        print("The input is random and has no padding, which we would leave out; --data FILE times your own rows.")
    else:
        over_grouped = f"{report['speedup_over_grouped']:.2f}× as fast as peft grouped by length"
        print(f"{report['speedup']:.2f}× as fast, and {over_grouped}, by the mean of {len(batches)} batches.")
        print(f"Padding is {report['padding']:.0%} of their positions, and {report['grouped_padding']:.0%} if grouped.")
    print(f"{layers}\nThe limit, of the linear layers' matmuls on every real token: {report['limit_ms']:.0f} ms.")
    common.write_json(args.json, {"machine": machine, "rounds": rounds, **report})
    return 0
