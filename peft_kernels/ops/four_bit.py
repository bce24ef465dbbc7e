"""A linear layer on a 4-bit weight, which the CPU's matmul unpacks a tile at a time."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from peft_kernels.backends import native
from peft_kernels.ops import products
from peft_kernels.ops.products import FourBit
from peft_kernels.ops.registration import register

_SCHEMA = (
    "(Tensor x, Tensor? bias, bool forward, bool rounds, Tensor codes, Tensor values, Tensor scales, "
    "Tensor? scale_codes, Tensor? scale_values, Tensor? offset, int shift, int scale_shift, int rows, int cols, "
    "int dtype_code) -> Tensor[]"
)


def blocks(weight: FourBit, rows: int) -> Iterator[Tensor]:
    """Its values in float32, so many rows at a time."""
    for first in range(0, weight.rows, rows):
        block = weight.values.new_empty(min(rows, weight.rows - first), weight.cols)
        native.run("unpack_weight", weight, (first, block))
        yield block


def _empty_output(x: Tensor, bias: Tensor | None, forward: bool, rounds: bool, *fields: Any) -> list[Tensor]:
    weight = FourBit(*fields)
    return [x.new_empty(*x.shape[:-1], weight.rows if forward else weight.cols)]


def _product(x: Tensor, bias: Tensor | None, forward: bool, rounds: bool, *fields: Any) -> list[Tensor]:
    [out] = _empty_output(x, bias, forward, rounds, *fields)
    rows, results = x.reshape(-1, x.shape[-1]), out.view(-1, out.shape[-1])
    if forward:
        products.project(rows, FourBit(*fields), bias, results, rounds=rounds)
    else:
        products.multiply(rows, FourBit(*fields), results, rounds=rounds)
    return [out]


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    """Not by `save_for_backward`, whose hooks might copy the model's own weights."""
    ctx.call = inputs[2:]


def _differentiate(ctx: Any, incoming: Tensor | list[Tensor]) -> tuple[Tensor | None, ...]:
    """Each direction is the other's derivative."""
    d_y, (forward, *rest) = incoming if isinstance(incoming, Tensor) else incoming[0], ctx.call
    d_x = _call(d_y, None, not forward, *rest)[0] if ctx.needs_input_grad[0] else None
    return d_x, d_y.reshape(-1, d_y.shape[-1]).sum(0) if ctx.needs_input_grad[1] else None, *[None] * len(ctx.call)


_call = register("four_bit_linear", _product, _empty_output, _save, _differentiate, _SCHEMA)


def linear(x: Tensor, weight: FourBit, bias: Tensor | None, rounds: bool) -> Tensor:
    """`F.linear`, for an x on a CPU that is not empty."""
    return _call(x, bias, True, rounds, *weight)[0]
