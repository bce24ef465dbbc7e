"""The bottleneck adapter."""

from typing import Literal

import torch
from torch import Tensor, nn

from peft_kernels import ops
from peft_kernels.ops.arguments import (
    FLOATS,
    check_choice,
    check_count,
    check_number,
    check_rate,
    check_tensor,
    product_dtype,
)
from peft_kernels.ops.low_rank.api import check_activation

Scale = float | Literal["learned"]


def check_options(rank: int, scale: Scale, activation: str | None, dropout: float, init: str) -> None:
    check_count("rank", rank)
    if isinstance(scale, str):
        check_choice("scale", scale, ("learned",))
    else:
        check_number("scale", scale)
    check_activation(activation)
    check_rate("dropout", dropout)
    check_choice("init", init, ("lora", "bert"))


def make_scale(scale: Scale, like: Tensor) -> nn.Parameter | float:
    return nn.Parameter(like.new_empty(1)) if scale == "learned" else float(scale)


def initialise(init: str, down: Tensor, up: Tensor, scale: Tensor | float) -> None:
    if init == "lora":  # Kaiming-uniform with a = √5, over the last axis
        nn.init.uniform_(down, -(bound := down.shape[-1] ** -0.5), bound)
        nn.init.zeros_(up)
    else:
        nn.init.normal_(down, std=0.02)
        nn.init.normal_(up, std=0.02)
    if isinstance(scale, Tensor):
        nn.init.ones_(scale)


class Adapter(nn.Module):
    """`residual + scale * (drop(f(x down^T + down_bias)) up^T + up_bias)`, as one fused op.

    Parameters may be float32 while x is in half precision: they are cast for the call.

    Args:
        width: of the input and the output.
        rank: of the bottleneck.
        scale: a number, or "learned" for a parameter that starts at 1.
        activation: f: None, "relu", "gelu" or "silu".
        dropout: the rate for the bottleneck's activations, in training mode.
        init: "lora" (Kaiming-uniform down and the rest zero, so it starts by adding nothing) or
            "bert" (weights from N(0, 0.02)).

    Example:
        >>> adapter, x = Adapter(32, rank=4, scale=2.0), torch.randn(2, 10, 32)
        >>> torch.equal(adapter(x, residual=x), x)
        True
    """

    def __init__(
        self,
        width: int,
        rank: int,
        *,
        scale: Scale = 1.0,
        activation: str | None = "relu",
        dropout: float = 0.0,
        init: str = "lora",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_count("width", width)
        check_options(rank, scale, activation, dropout, init)

        def parameter(*shape: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(shape, device=device, dtype=dtype))

        self.down, self.down_bias = parameter(rank, width), parameter(rank)
        self.up, self.up_bias = parameter(width, rank), parameter(width)
        self.scale = make_scale(scale, self.up)
        self.activation, self.dropout, self.init = activation, dropout, init
        self.reset_parameters()

    def reset_parameters(self) -> None:
        initialise(self.init, self.down, self.up, self.scale)
        nn.init.zeros_(self.down_bias)
        nn.init.zeros_(self.up_bias)

    def as_update(self) -> ops.Update:
        dropout = self.dropout if self.training else 0.0
        return ops.Update(self.down, self.up, self.scale, self.activation, self.down_bias, self.up_bias, dropout)

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        check_tensor("x", x, None, FLOATS)
        dtype = product_dtype(x)
        return ops.low_rank(
            x,
            self.down.to(dtype),
            self.up.to(dtype),
            residual=residual,
            scale=self.scale,
            activation=self.activation,
            down_bias=self.down_bias.to(dtype),
            up_bias=self.up_bias.to(dtype),
            dropout=self.dropout if self.training else 0.0,
        )

    def extra_repr(self) -> str:
        (rank, width), scale = self.down.shape, "learned" if isinstance(self.scale, Tensor) else self.scale
        return f"width={width}, rank={rank}, scale={scale}, activation={self.activation}, dropout={self.dropout}"
