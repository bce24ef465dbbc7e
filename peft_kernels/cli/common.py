"""Options and output that the commands share."""

import argparse
import contextlib
import importlib
import importlib.util
import json
import os
import platform
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch
from rich import box, progress
from rich.console import Console
from rich.table import Table

from peft_kernels.backends import choice, native
from peft_kernels.bench import cases

DTYPES = {str(dtype).removeprefix("torch."): dtype for dtype in choice.KERNEL_DTYPES}

Item = TypeVar("Item")


class UsageError(Exception):
    """The command cannot do what its arguments ask."""


@contextlib.contextmanager
def as_usage_errors() -> Iterator[None]:
    """For work on the user's files and models, whose errors name their causes."""
    try:
        yield
    except (OSError, ValueError, ImportError) as error:
        raise UsageError(str(error)) from error


def need_peft() -> None:
    if importlib.util.find_spec("peft") is None:
        raise UsageError("this compares with peft, which is missing: pip install 'peft-kernels[peft]'")


def _device(text: str) -> torch.device:
    try:
        return torch.empty(0, device=text).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise argparse.ArgumentTypeError(f"cannot use {text!r}: {str(error).splitlines()[0]}") from error


def _output_file(text: str) -> Path:
    path = Path(text)
    if path.is_dir() or not os.access(path.parent, os.W_OK):
        raise argparse.ArgumentTypeError(f"cannot write {text!r}: name a file in a folder that exists")
    return path


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def add_shared_options(parser: argparse.ArgumentParser) -> None:
    default = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", type=_device, default=default, help="default: %(default)s")
    parser.add_argument("--backend", choices=choice.BACKENDS, help=f"default: ${choice.ENVIRONMENT_VARIABLE}, or auto")
    add_json(parser)


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", type=_output_file, metavar="FILE", help="also write the full results here")


def add_filter(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--filter", default="", metavar="TEXT", help="only the cases whose name contains TEXT")


def add_dtype(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--dtype", choices=DTYPES, help="default: float32 on a CPU, bfloat16 on a GPU")


def dtype_of(args: argparse.Namespace) -> torch.dtype:
    return DTYPES[args.dtype] if args.dtype else cases.default_dtype(args.device)


def add_suite(parser: argparse.ArgumentParser) -> None:
    add_filter(parser)
    parser.add_argument("--suite", choices=cases.SUITES, help="the shapes; default: by the device")


def benchmarks_of(args: argparse.Namespace) -> list[cases.Benchmark]:
    suite = cases.SUITES[args.suite or cases.default_suite(args.device)]
    return matching(((benchmark.name, benchmark) for benchmark in suite), args.filter)


def resolve_backend(args: argparse.Namespace, decodes: bool = False) -> str:
    """The backend that will run. Landing on the reference unasked is an error: it would only meet itself."""
    try:
        no_cuda = None if decodes and choice.requested_backend(args.backend) == "cuda" else "it has no kernel for this"
        chosen = choice.choose(choice.requested_backend(args.backend), args.device, torch.float32, None, no_cuda)
        if chosen.backend == "cpu":
            native.instruction_set()
    except ValueError as error:  # an environment variable's value
        raise UsageError(str(error)) from error
    if chosen.reason is not None:
        raise UsageError(f"no kernel can run: {chosen.reason}")
    return chosen.backend


def matching(named: Iterable[tuple[str, Item]], text: str) -> list[Item]:
    items = [item for name, item in named if text in name]
    if not items:
        raise UsageError(f"no case's name contains {text!r}")
    return items


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return found[1] if found else platform.machine()


def describe_machine(device: torch.device, backend: str) -> dict[str, Any]:
    described: dict[str, Any] = {"backend": backend, "torch": torch.__version__}
    if device.type == "cuda":
        described["device"] = torch.cuda.get_device_name(device)
    else:
        described |= {
            "device": _processor() if device.type == "cpu" else str(device),
            "threads": torch.get_num_threads(),
        }
    if backend == "cpu":
        described["instruction_set"] = native.instruction_set()
    if backend == "triton":
        described["triton"] = importlib.import_module("triton").__version__
    return described


def track(items: Sequence[Item], description: str) -> Iterable[Item]:
    """A progress bar that draws only between items, so that no thread of its own disturbs a timing."""
    console = Console(stderr=True)
    return progress.track(
        items, description, console=console, transient=True, auto_refresh=False, disable=not console.is_terminal
    )


def print_table(machine: dict[str, Any], header: Sequence[str], rows: Iterable[Sequence[str]], text: int = 1) -> None:
    """The first `text` columns hold words, and the rest numbers."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for index, title in enumerate(header):
        table.add_column(title, justify="left" if index < text else "right", overflow="fold")
    for row in rows:
        table.add_row(*row)
    if machine:
        print(", ".join(f"{key}: {value}" for key, value in machine.items()))
    Console(width=None if sys.stdout.isatty() else 200, highlight=False, markup=False).print(table)


def write_json(path: Path | None, content: dict[str, Any]) -> None:
    if path is not None:
        path.write_text(json.dumps({"format": 1, **content}, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")


DISTILL: dict[str, Any] = {
    "nargs": "?",
    "const": True,
    "type": positive,
    "metavar": "PASSAGES",
    "help": "train the new words' rows to stand for their old pieces, on so many passages a word; alone: 10",
}
