"""`peft-kernels info`: versions, devices and backends, and why any is missing."""

import argparse
import importlib.metadata
import platform
from collections.abc import Iterator
from typing import Any

import torch

import peft_kernels
from peft_kernels.backends import choice, cuda, native, tuning

_PACKAGES = ("torch", "triton", "transformers", "peft", "accelerate")


def register(commands: Any) -> None:
    commands.add_parser("info", help="versions, devices and backends, and why any is missing").set_defaults(run=run)


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def _tuned(device: torch.device) -> str:
    try:
        table = tuning.table(device)
    except ValueError as error:
        return str(error)
    counts = f"{len(table['routes'])} routes and {len(table['tiles'])} tiles, in {tuning.path()}"
    return counts if any(table.values()) else "no; the static tables serve"


def _of_device(device: torch.device) -> Iterator[str]:
    if device.type == "cpu":
        sets = "" if native.fault() else f"; kernels for {', '.join(native.all_instruction_sets())}"
        yield f"cpu: {tuning.device_name(device)}, {torch.get_num_threads()} threads{sets}"
    else:
        found = torch.cuda.get_device_properties(device)
        yield f"{device}: {found.name}, capability {found.major}.{found.minor}, {found.total_memory / 2**30:.0f} GiB"
    for backend in ("cpu", "reference") if device.type == "cpu" else ("cuda", "triton", "reference"):
        reason = choice.why_not(backend, device)
        yield f"  {backend}: " + ("available" if reason is None else f"missing: {reason}")
    yield f"  tuned: {_tuned(device)}"


def _without_gpu() -> Iterator[str]:
    built = torch.version.cuda or torch.version.hip
    yield "no GPU: " + ("torch finds no driver or no device" if built else "this build of torch is for CPUs alone")
    yield "  triton: missing: it needs a GPU" + ("" if _version("triton") != "not installed" else ", and Triton")
    yield "  cuda: missing: it needs a GPU" + (
        f", and {fault}" if (fault := cuda.fault()) else "; its extension is built"
    )


def run(args: argparse.Namespace) -> int:
    print(f"peft_kernels {peft_kernels.__version__}, Python {platform.python_version()}, {platform.platform()}")
    print(*(f"{package}: {_version(package)}" for package in _PACKAGES), sep="\n")
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    for device in (torch.device("cpu"), *gpus):
        print(*_of_device(device), sep="\n")
    if not gpus:
        print(*_without_gpu(), sep="\n")
    return 0
