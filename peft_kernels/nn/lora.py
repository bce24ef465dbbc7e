"""LoRA's update."""

import torch
from torch import Tensor, nn

from peft_kernels import ops
from peft_kernels.nn.adapter import Scale, check_options, initialise, make_scale
from peft_kernels.ops.arguments import check_count, check_flag
from peft_kernels.ops.dora import Dora, Quantised, dora_linears, weight_norm
from peft_kernels.ops.products import FourBit


class LoRAUpdate(nn.Module):
    """`scale * drop(x) down^T up^T`, added to a linear layer's result in one fused op.

    With `dora`, each row of the updated weight is scaled to the length that the parameter `magnitude` has for it.
    That starts at 1: call `reset_magnitude(weight)` to start as the layer was.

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
        dora: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_count("in_features", in_features)
        check_count("out_features", out_features)
        check_options(rank, scale, None, dropout, init)
        check_flag("dora", dora)
        self.down = nn.Parameter(torch.empty(rank, in_features, device=device, dtype=dtype))
        self.up = nn.Parameter(torch.empty(out_features, rank, device=device, dtype=dtype))
        self.magnitude = nn.Parameter(self.up.new_empty(out_features)) if dora else None
        self.scale, self.dropout, self.init = make_scale(scale, self.up), dropout, init
        self.reset_parameters()

    def reset_parameters(self) -> None:
        initialise(self.init, self.down, self.up, self.scale)
        if self.magnitude is not None:
            nn.init.ones_(self.magnitude)

    @torch.no_grad()
    def reset_magnitude(self, weight: Tensor | FourBit) -> None:
        """Set DoRA's magnitude to the norms of the updated weight's rows, so that it scales none."""
        if self.magnitude is None:
            raise ValueError("this update has no magnitude; make it with dora=True")
        self.magnitude.copy_(weight_norm(weight, self.down, *self._up_and_scale()))

    def _up_and_scale(self) -> tuple[Tensor, float]:
        return (self.up * self.scale, 1.0) if isinstance(self.scale, Tensor) else (self.up, self.scale)

    def _dora(self, weight: Tensor | Quantised | None, bias: Tensor | None, base: Tensor | None = None) -> Dora:
        if weight is None or self.magnitude is None:
            raise ValueError("DoRA needs the layer's weight for its norm; give weight and bias, beside base too")
        (up, scale), rate = self._up_and_scale(), self.dropout if self.training else 0.0
        return Dora(weight, bias, self.down, up, self.magnitude, base, scale, rate)

    def projection(self, weight: Tensor | None, bias: Tensor | None, base: Tensor | None = None) -> ops.Projection:
        if self.magnitude is not None:
            raise ValueError("a Projection has no place for DoRA's magnitude; call the module")
        up, scale = self._up_and_scale()
        return ops.Projection(weight, bias, self.down, up, base, scale, self.dropout if self.training else 0.0)

    def as_update(self) -> ops.Update:
        if self.magnitude is not None:
            raise ValueError("an Update has no place for DoRA's magnitude; call the module")
        return ops.Update(self.down, self.up, self.scale, input_dropout=self.dropout if self.training else 0.0)

    def forward(
        self, x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, base: Tensor | None = None
    ) -> Tensor:
        """Give the layer's `weight` and `bias`, or its result as `base`. DoRA needs the first two in any case."""
        if self.magnitude is not None:
            return dora_linears(x, [self._dora(weight, bias, base)])[0]
        return ops.lora_linears(x, [self.projection(weight, bias, base)])[0]

    def extra_repr(self) -> str:
        scale = "learned" if isinstance(self.scale, Tensor) else self.scale
        dora = "" if self.magnitude is None else ", dora=True"
        return f"rank={len(self.down)}, scale={scale}, dropout={self.dropout}{dora}"
