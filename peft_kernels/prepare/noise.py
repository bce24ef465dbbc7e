"""NoisyTune's noise (Wu et al., 2022). Checkpoints replay it, so its values must never change.

A value is a function of the seed, the tensor's name and the element's index, and is made on the CPU for every device.
"""

import hashlib
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from peft_kernels.ops.arguments import check_choice, check_number

_CHUNK = 1 << 18  # elements
_PER_COUNT = 8  # 32-bit words that Philox gives for one value of its counter


def _chunks(tensor: Tensor, start: int = 0) -> Iterator[tuple[int, Tensor]]:
    """Views that cover it, each with the index of its first element."""
    row = tensor[0].numel()
    step = max(1, _CHUNK // row)
    for first in range(0, len(tensor), step):
        if row > _CHUNK:
            yield from _chunks(tensor[first], start + first * row)
        else:
            yield start + first * row, tensor[first : first + step]


@dataclass(frozen=True)
class Spread:
    """Of some values, in a form that adds up."""

    count: int = 0
    mean: float = 0.0
    squares: float = 0.0  # of the distances from the mean

    @classmethod
    def of(cls, tensor: Tensor) -> "Spread":
        parts = ((*torch.var_mean(chunk.cpu().double(), correction=0), chunk.numel()) for _, chunk in _chunks(tensor))
        return sum((cls(count, float(mean), float(variance) * count) for variance, mean, count in parts), cls())

    def __add__(self, other: "Spread") -> "Spread":
        count, gap = self.count + other.count, other.mean - self.mean
        share = other.count / count
        return Spread(count, self.mean + gap * share, self.squares + other.squares + gap * gap * self.count * share)

    @property
    def std(self) -> float:
        """Rounded, so that the order of a sum does not show."""
        return float(f"{math.sqrt(self.squares / (self.count - 1)):.6g}")


@dataclass(frozen=True)
class Noise:
    """The arguments of one call of `noisytune`, and the standard deviation that it took for each tensor."""

    strength: float
    seed: int
    distribution: str
    scale: str
    include: tuple[str, ...] | None
    exclude: tuple[str, ...] | None
    stds: Mapping[str, float] = field(default_factory=dict, compare=False, repr=False)

    def __post_init__(self) -> None:
        check_number("strength", self.strength)
        if self.strength < 0:
            raise ValueError(f"strength is {self.strength}; it must not be negative")
        if type(self.seed) is not int:
            raise TypeError(f"seed must be an integer, not {self.seed!r}")
        check_choice("distribution", self.distribution, ("uniform", "gaussian"))
        check_choice("scale", self.scale, ("tensor", "global"))
        for name, std in self.stds.items():
            check_number(f"the standard deviation of {name}", std)

    def values(self, name: str, start: int, count: int) -> Tensor:
        """For `count` elements from `start` on, in float32. Both distributions have the same variance."""
        key = int.from_bytes(hashlib.sha256(f"{self.seed} {name}".encode()).digest()[:16], "little")
        counter, skipped = divmod(start, _PER_COUNT)
        raw = np.random.Philox(key=key, counter=counter).random_raw((skipped + count + 1) // 2)
        bits = np.asarray(raw, "<u8").view("<u4")[skipped : skipped + count] >> 9
        shares = (torch.from_numpy(bits.astype(np.float32)) + 0.5) * 2.0**-23
        unit = shares - 0.5 if self.distribution == "uniform" else torch.special.ndtri(shares.double()) / math.sqrt(12)
        return unit.float() * (self.strength * self.stds[name])

    def add_to(self, tensor: Tensor, name: str) -> None:
        for start, chunk in _chunks(tensor):
            noise = self.values(name, start, chunk.numel()).view(chunk.shape).to(chunk.device)
            chunk.copy_(chunk + noise)  # summed in float32 at least, and rounded once
