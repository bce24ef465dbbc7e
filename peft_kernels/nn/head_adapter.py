"""The multi-head parallel adapter."""

import torch
from torch import Tensor, nn

from peft_kernels import ops
from peft_kernels.nn.adapter import Scale, check_options, initialise, make_scale
from peft_kernels.ops.arguments import check_count, product_dtype

_JOINT_RANK = 128  # heads share one call, with block-diagonal weights, up to this rank together


class HeadAdapter(nn.Module):
    """`out + scale * drop(f(q down^T)) up^T` in each head, with weights for each KV head and no biases.

    `forward(q, out)` takes and returns `[B, S, H, D]`.

    Example:
        >>> q, out = torch.randn(2, 3, 10, 4, 16)
        >>> torch.equal(HeadAdapter(kv_heads=2, head_size=16, rank=5)(q, out), out)
        True
    """

    def __init__(
        self,
        kv_heads: int,
        head_size: int,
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
        check_count("kv_heads", kv_heads)
        check_count("head_size", head_size)
        check_options(rank, scale, activation, dropout, init)
        self.down = nn.Parameter(torch.empty(kv_heads, rank, head_size, device=device, dtype=dtype))
        self.up = nn.Parameter(torch.empty(kv_heads, head_size, rank, device=device, dtype=dtype))
        self.scale, self.activation, self.dropout, self.init = make_scale(scale, self.up), activation, dropout, init
        self.reset_parameters()

    def reset_parameters(self) -> None:
        initialise(self.init, self.down, self.up, self.scale)

    def forward(self, q: Tensor, out: Tensor) -> Tensor:
        (kv_heads, rank, _), dtype = self.down.shape, product_dtype(q)
        step = max(1, _JOINT_RANK // rank)
        # [B, S, heads that share a KV head, KV heads, D], cut along the KV heads
        queries, outs = (t.unflatten(2, (kv_heads, -1)).transpose(2, 3).split(step, dim=3) for t in (q, out))
        parts = [
            ops.low_rank(
                x.flatten(3),
                torch.block_diag(*down),
                torch.block_diag(*up),
                residual=residual.flatten(3),
                scale=self.scale,
                activation=self.activation,
                dropout=self.dropout if self.training else 0.0,
            ).view(x.shape)
            for x, residual, down, up in zip(
                queries, outs, self.down.to(dtype).split(step), self.up.to(dtype).split(step), strict=True
            )
        ]
        return (parts[0] if len(parts) == 1 else torch.cat(parts, dim=3)).transpose(2, 3).flatten(2, 3)

    def extra_repr(self) -> str:
        return f"kv_heads={len(self.down)}, rank={self.down.shape[1]}, activation={self.activation}"
