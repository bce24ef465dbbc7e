"""Finding the rows of a batch that begin alike, on the host."""

import functools
import itertools
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

LEAST_TOKENS = 4  # that two rows share. Any two begin with a special token, and many with "How do"
Array = NDArray[np.int64]


class PromptTree(NamedTuple):
    """The rows in the order of their tokens, which is the tree's depth-first order."""

    rows: list[int]
    shared: list[int]  # how many of its first tokens each has in common with the one before


@functools.lru_cache(maxsize=8)
def _multipliers(count: int, device: torch.device) -> Tensor:
    drawn = np.random.default_rng(0).integers(-(2**63), 2**63, count, dtype=np.int64)
    return torch.from_numpy(drawn | 1).to(device)


def fingerprint(tensor: Tensor, *shape: int) -> Tensor:
    """int64 of that shape, one for each of so many equal parts of the tensor. It is made where the tensor lies.

    It is a multiplicative hash of their bits, so two parts that differ get the same one about once in 2 ** 48 times.
    """
    parts = tensor.detach().reshape(*shape, -1)
    if parts.shape[-1] == 1 and not parts.is_floating_point():
        return parts.squeeze(-1).long()
    words = parts.contiguous().view(torch.int16) if parts.itemsize > 1 else parts
    return (words * _multipliers(words.shape[-1], words.device)).sum(-1)


def may_save(tokens: Array, real: NDArray[np.bool_], share: float) -> bool:
    """A quick look, which is all that most batches get: to save that share, two rows must begin alike for long."""
    length = max(LEAST_TOKENS, int(share * np.count_nonzero(real) / (len(real) - 1)))
    starts = {row[first : first + length].tobytes() for row, first in zip(tokens, real.argmax(1).tolist(), strict=True)}
    return len(starts) < len(real)


def find(keys: Array, real: NDArray[np.bool_], least: list[int]) -> PromptTree:
    """`keys` is [B, S, K], all that tells tokens apart. A row shares `least` of its tokens or more, or none."""
    tokens = np.split(keys[real], real.sum(1).cumsum()[:-1])
    rows, shared = sorted(range(len(tokens)), key=lambda row: tokens[row].tobytes()), [0]
    for before, row in itertools.pairwise(rows):
        length = min(len(tokens[before]), len(tokens[row]))
        differs = (tokens[before][:length] != tokens[row][:length]).any(1)
        common = int(differs.argmax()) if differs.any() else length
        shared.append(common if common >= max(LEAST_TOKENS, least[before], least[row]) else 0)
    return PromptTree(rows, shared)
