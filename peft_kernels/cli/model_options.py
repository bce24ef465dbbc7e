"""The options that say which model a command works on, and loading it."""

import argparse
import contextlib
import importlib
from collections.abc import Iterator
from typing import Any

import torch

from peft_kernels.cli import common

_LORA = ("rank", "targets", "dropout")
_METHODS = ("adapter", "method", "prefix", *_LORA)
NAMES = (*_METHODS, "batch", "length")


def _module(name: str) -> Any:
    """Imported late, since transformers takes seconds."""
    return importlib.import_module(f"peft_kernels.{name}")


@contextlib.contextmanager
def _naming(model: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, RuntimeError) as error:
        raise common.UsageError(f"cannot use {model!r}: {error}") from error


def _rate(text: str) -> float:
    if not 0 <= float(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not at least 0 and below 1")
    return float(text)


def add(parser: argparse.ArgumentParser, batch: int, length: int, dropout: float | None) -> None:
    """Without a `dropout`, the command has no such option."""
    group = parser.add_argument_group("the model's method and input", "The default method is a new LoRA.")
    group.add_argument("--adapter", metavar="FOLDER", help="an adapter that train, pk.save or peft wrote")
    group.add_argument("--method", action="append", help="one of ours, as for train: mam, or lora:rank=8,site=all")
    group.add_argument("--prefix", type=common.positive, metavar="LENGTH", help="prefix tuning")
    group.add_argument("--rank", type=common.positive, help="default: 16")
    group.add_argument("--targets", nargs="+", metavar="NAME", help="peft's target_modules; default: all linear layers")
    if dropout is not None:
        group.add_argument("--dropout", type=_rate, help=f"LoRA's; default: {dropout}")
    group.add_argument("--batch", type=common.positive, help=f"rows; default: {batch}")
    group.add_argument("--length", type=common.positive, help=f"tokens in a row; default: {length}")
    parser.set_defaults(model_defaults=(batch, length, dropout or 0.0))


def given(args: argparse.Namespace, names: tuple[str, ...]) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(args, name, None)) is not None}


def tuning_of(args: argparse.Namespace) -> Any:
    method = given(args, _METHODS)
    if len(method) > 1 and not set(method) <= set(_LORA):
        first, second, *_ = method
        raise common.UsageError(f"--{first} and --{second} ask for different methods; give one of them")
    common.need_peft()
    return _module("check.subjects").Tuning(**{"dropout": args.model_defaults[2]} | method)


def load(args: argparse.Namespace, dtype: torch.dtype, head: Any = None) -> tuple[Any, dict[str, Any]]:
    """The model, and a description of it."""
    tuning = tuning_of(args)
    with _naming(args.model):
        model = _module("check.subjects").load(args.model, tuning, args.device, dtype, head)
    return model, {"model": args.model, "method": str(tuning), "dtype": str(dtype).removeprefix("torch.")}


def with_random_batch(args: argparse.Namespace, dtype: torch.dtype, padded: bool) -> tuple[Any, Any, dict[str, Any]]:
    """The model, a batch, and a description of both."""
    (model, subject), (rows, length, _) = load(args, dtype), args.model_defaults
    with _naming(args.model):
        batch = _module("check.batches").random_batch(model, args.batch or rows, args.length or length, padded)
    return model, batch, subject | {"input": "×".join(map(str, batch[model.main_input_name].shape))}


def fused_layers(model: Any) -> str:
    """How much of the model runs on kernels, and why the rest does not. A model of peft's is left unfused."""
    models = _module("models")
    report = models.explain(models.fuse(model))
    models.unfuse(model)
    summary = "\n".join(report.summary)
    if not any(layer.backend in ("cpu", "triton", "reference") for layer in report.layers):
        raise common.UsageError(f"no layer of this model can be fused\n{summary}")
    return summary
