"""The routes and tiles that `peft-kernels tune` found best on a device. docs/ops.md describes the file."""

import functools
import json
import os
from pathlib import Path
from typing import Any

import torch

from peft_kernels import atomic

FORMAT, VARIABLE = 1, "PEFT_KERNELS_TUNING"
Table = dict[str, dict[str, Any]]  # "routes" and "tiles", each by its key


def path() -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    return Path(os.environ.get(VARIABLE) or cache / "peft_kernels" / "tuning.json")


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return str(torch.cpu.get_capabilities().get("cpu_name")) if device.type == "cpu" else device.type


def _is_sound(table: Table) -> bool:
    tiles = all(len(tile) == 5 and all(type(n) is int and n >= 0 for n in tile) for tile in table["tiles"].values())
    return tiles and set(table["routes"].values()) <= {"vendor", "single"}


def read() -> dict[str, Table]:
    """By device."""
    if not os.path.isfile(file := path()):
        return {}
    try:
        content = json.loads(file.read_bytes())
        if content["format"] > FORMAT:
            raise ValueError(f"it has the newer format {content['format']}")
        if not all(map(_is_sound, content["devices"].values())):
            raise ValueError("a route or a tile is not valid")
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise ValueError(f"cannot read {file} ({error}); delete it, and run peft-kernels tune again") from error
    return content["devices"]


@functools.cache
def table(device: torch.device) -> Table:
    devices, none = read(), Table(routes={}, tiles={})
    return devices.get(device_name(device), none) if devices else none


@torch.compiler.assume_constant_result
def has_routes(device: torch.device) -> bool:
    return bool(table(device)["routes"])


@torch.compiler.assume_constant_result
def route(device: torch.device, key: str) -> str | None:
    return table(device)["routes"].get(key)


def store(device: torch.device, routes: dict[str, str], tiles: dict[str, Any]) -> None:
    """What the file says of other keys and other devices stays. A kill leaves the old file or the new."""
    devices, file = read(), path()
    own = devices.setdefault(device_name(device), {"routes": {}, "tiles": {}})
    own["routes"] |= routes
    own["tiles"] |= tiles
    with atomic.replacing(file) as new:
        new.write_text(json.dumps({"format": FORMAT, "devices": devices}, indent=1) + "\n")
    table.cache_clear()
