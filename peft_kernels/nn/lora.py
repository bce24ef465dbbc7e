"""LoRA's update."""

import torch
from torch import Tensor, nn

from peft_kernels import ops
from peft_kernels.nn.adapter import Scale, check_options, initialise, make_scale
from peft_kernels.ops.arguments import check_count


class LoRAUpdate(nn.Module):
    """`scale * drop(x) down^T up^T`, added to a linear layer's result in one fused op.

    Example:
        >>> linear, update, x = nn.Linear(32, 8), LoRAUpdate(32, 8, rank=4), torch.randn(10, 32)
        >>> torch.allclose(update(x, linear.weight, linear.bias), linear(x), atol=1e-6)
        True
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        rank: int,
        *,
        scale: Scale = 1.0,
        dropout: float = 0.0,
        init: str = "lora",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_count("in_features", in_features)
        check_count("out_features", out_features)
        check_options(rank, scale, None, dropout, init)
        self.down = nn.Parameter(torch.empty(rank, in_features, device=device, dtype=dtype))
        self.up = nn.Parameter(torch.empty(out_features, rank, device=device, dtype=dtype))
        self.scale, self.dropout, self.init = make_scale(scale, self.up), dropout, init
        self.reset_parameters()

    def reset_parameters(self) -> None:
        initialise(self.init, self.down, self.up, self.scale)

    def projection(self, weight: Tensor | None, bias: Tensor | None, base: Tensor | None = None) -> ops.Projection:
        up, scale = (self.up * self.scale, 1.0) if isinstance(self.scale, Tensor) else (self.up, self.scale)
        return ops.Projection(weight, bias, self.down, up, base, scale, self.dropout if self.training else 0.0)

    def as_update(self) -> ops.Update:
        return ops.Update(self.down, self.up, self.scale, input_dropout=self.dropout if self.training else 0.0)

    def forward(
        self, x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, base: Tensor | None = None
    ) -> Tensor:
        """Give the layer's `weight` and `bias`, or its result as `base`."""
        return ops.lora_linears(x, [self.projection(weight, bias, base)])[0]

    def extra_repr(self) -> str:
        scale = "learned" if isinstance(self.scale, Tensor) else self.scale
        return f"rank={len(self.down)}, scale={scale}, dropout={self.dropout}"
