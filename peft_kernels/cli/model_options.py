"""The options that say which model a command works on, and loading it."""

import argparse
import importlib
import importlib.util
from typing import Any

import torch

from peft_kernels.cli import common

_LORA = ("rank", "targets", "dropout")
NAMES = ("adapter", "prefix", *_LORA, "batch", "length")


def _rate(text: str) -> float:
    if not 0 <= float(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not at least 0 and below 1")
    return float(text)


def add(parser: argparse.ArgumentParser, batch: int, length: int, dropout: float | None) -> None:
    """Without a `dropout`, the command has no such option."""
    group = parser.add_argument_group("the model's method and input", "The default method is a new LoRA.")
    group.add_argument("--adapter", metavar="FOLDER", help="an adapter that peft saved")
    group.add_argument("--prefix", type=common.positive, metavar="LENGTH", help="prefix tuning")
    group.add_argument("--rank", type=common.positive, help="default: 16")
    group.add_argument("--targets", nargs="+", metavar="NAME", help="peft's target_modules; default: all linear layers")
    if dropout is not None:
        group.add_argument("--dropout", type=_rate, help=f"LoRA's; default: {dropout}")
    group.add_argument("--batch", type=common.positive, help=f"rows of random input; default: {batch}")
    group.add_argument("--length", type=common.positive, help=f"tokens in a row; default: {length}")
    parser.set_defaults(model_defaults=(batch, length, dropout or 0.0))


def given(args: argparse.Namespace, names: tuple[str, ...]) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(args, name, None)) is not None}


def load(args: argparse.Namespace, dtype: torch.dtype, padded: bool) -> tuple[Any, Any, dict[str, Any]]:
    """The model, a batch, and a description of both."""
    method = given(args, ("adapter", "prefix", *_LORA))
    if len(method) > 1 and not set(method) <= set(_LORA):
        first, second, *_ = method
        raise common.UsageError(f"--{first} and --{second} ask for different methods; give one of them")
    if importlib.util.find_spec("peft") is None:
        raise common.UsageError("this compares with peft, which is missing: pip install 'peft-kernels[peft]'")
    subjects = importlib.import_module("peft_kernels.check.subjects")  # transformers takes seconds to import
    rows, length, dropout = args.model_defaults
    tuning = subjects.Tuning(**{"dropout": dropout} | method)
    try:
        model = subjects.load(args.model, tuning, args.device, dtype)
        batch = subjects.random_batch(model, args.batch or rows, args.length or length, padded)
    except (OSError, ValueError, RuntimeError) as error:
        raise common.UsageError(f"cannot use {args.model!r}: {error}") from error
    shape = "×".join(map(str, batch[model.get_base_model().main_input_name].shape))
    return (
        model,
        batch,
        {"model": args.model, "method": str(tuning), "input": shape, "dtype": str(dtype).removeprefix("torch.")},
    )


def fused_layers(model: Any) -> str:
    """How much of the model runs on kernels, and why the rest does not. The model is left unfused."""
    models = importlib.import_module("peft_kernels.models")
    report = models.explain(models.fuse(model))
    models.unfuse(model)
    summary = "\n".join(report.summary)
    if not any(layer.backend in ("cpu", "triton", "reference") for layer in report.layers):
        raise common.UsageError(f"no layer of this model can be fused\n{summary}")
    return summary
