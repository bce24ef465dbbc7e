"""Argument checks that the ops share. An error names the argument, what it was, and what would work."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


def check_tensor(name: str, value: object, device: torch.device | None, dtypes: tuple[torch.dtype, ...]) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(value).__name__}")
    if value.layout != torch.strided or value.is_nested:
        raise TypeError(f"{name} must be a dense tensor, not a sparse or nested one")
    if device is not None and value.device != device:
        raise ValueError(f"{name} is on device {value.device}, but the first argument is on {device}")
    if value.dtype not in dtypes:
        raise TypeError(f"{name} has dtype {value.dtype}; it must be {' or '.join(str(d) for d in dtypes)}")


def or_float32(dtype: torch.dtype) -> tuple[torch.dtype, ...]:
    """For a tensor that may stay float32 beside one in half precision."""
    return (dtype, torch.float32) if dtype.itemsize == 2 else (dtype,)


def mixable(dtype: torch.dtype) -> tuple[torch.dtype, ...]:
    """For a tensor that the kernels read in any of their dtypes, whichever of them the operands have."""
    return (dtype,) if dtype == torch.float64 else FLOATS[:3]


def check_each(name: str, values: Tensor, valid: Tensor, rule: str, context: str = "") -> None:
    """On a GPU, and in a compiled graph, without making the host wait."""
    if torch.compiler.is_compiling() or not values.is_cpu:
        torch._assert_async(valid.all(), rule)
    elif not valid.all():
        raise ValueError(f"{name} holds {int(values[~valid][0])}{context}; {rule}")


def check_shape(name: str, value: Tensor, axes: str, *sizes: int | None) -> None:
    """`axes` names the axes for the message, as in "rank, in". A size of None may be anything."""
    fits = value.dim() == len(sizes)
    for wanted, size in zip(sizes, value.shape):  # noqa: B905
        fits = fits and (wanted is None or wanted == size)
    if not fits:
        known = ", ".join("*" if n is None else str(n) for n in sizes)
        raise ValueError(f"{name} has shape {list(value.shape)}; it must be [{axes}] = [{known}]")


def check_number(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, (int, float, torch.SymFloat)):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}")
    if not -math.inf < value < math.inf:
        raise ValueError(f"{name} is {value}; it must be finite")


def check_count(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, (int, torch.SymInt)) or value < 1:
        raise ValueError(f"{name} is {value!r}; it must be a positive integer")


def check_flag(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, not {value!r}")


def check_choice(name: str, value: object, choices: tuple[str | None, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{name} is {value!r}; use one of {', '.join(map(repr, choices))}")


def check_rate(name: str, value: float) -> None:
    check_number(name, value)
    if not 0 <= value < 1:
        raise ValueError(f"{name} is {value}; it must be at least 0 and below 1")


def check_cap(softcap: float | None) -> None:
    if softcap is not None:
        check_number("softcap", softcap)
        if softcap <= 0:
            raise ValueError(f"softcap is {softcap}; it must be positive, or None for no cap")


def as_rows(name: str, value: Tensor) -> Tensor:
    if value.dim() == 0 or value.shape[-1] == 0:
        raise ValueError(f"{name} has shape {list(value.shape)}; it must be [..., in] with at least one feature")
    return value.reshape(-1, value.shape[-1])


@functools.lru_cache(maxsize=4096)
def _constant(values: tuple[Any, ...], device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.tensor(values, dtype=torch.int32, device=device)


def constant(values: tuple[Any, ...], device: torch.device) -> Tensor:
    """As int32. It is kept, since a copy to a GPU makes the host wait, and cannot be captured in a graph."""
    compiling = torch.compiler.is_compiling()
    return torch.tensor(values, dtype=torch.int32, device=device) if compiling else _constant(values, device)


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    """The dtype in which autocast would run a matrix product here, or None where it is off."""
    kind = device.type
    return torch.get_autocast_dtype(kind) if kind != "meta" and torch.is_autocast_enabled(kind) else None


def product_dtype(tensor: Tensor) -> torch.dtype:
    """The dtype that the tensor has as an operand of a product, autocast included."""
    return tensor.dtype if tensor.dtype == torch.float64 else autocast_dtype(tensor.device) or tensor.dtype


def operand(name: str, value: Tensor, first: Tensor | None = None) -> Tensor:
    """An operand of a product, cast as autocast would. It must then match the op's `first` operand."""
    check_tensor(name, value, None if first is None else first.device, FLOATS)
    dtype = autocast_dtype(value.device)
    if dtype is not None and value.dtype != torch.float64:
        value = value.to(dtype)
    if first is not None and value.dtype != first.dtype:
        raise TypeError(
            f"{name} has dtype {value.dtype}, but the first argument has {first.dtype}; cast it or use torch.autocast"
        )
    return value
