"""Learned vectors as modules: a prompt, and a change to a bias. Each is called, so that FSDP2 may gather it."""

from typing import Any

import torch
from torch import Tensor, nn


class PromptVectors(nn.Module):
    """`[length, width]`. They start from N(0, 0.02), unless they are given a start."""

    def __init__(self, length: int, width: int, **placement: Any) -> None:
        super().__init__()
        self.embedding = nn.Parameter(torch.empty(length, width, **placement))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.normal_(self.embedding, std=0.02)

    def forward(self, like: Tensor) -> Tensor:
        return self.embedding.to(like, copy=True)


class BiasChange(nn.Module):
    """It starts at zero, and the base model's own bias stays as it is."""

    def __init__(self, width: int, **placement: Any) -> None:
        super().__init__()
        self.bias = nn.Parameter(torch.zeros(width, **placement))

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.bias)

    def forward(self, to: Tensor, axis: int = -1) -> Tensor:
        return to + self.bias.to(to.dtype).view(-1, *[1] * (to.dim() - 1 - axis % to.dim()))
