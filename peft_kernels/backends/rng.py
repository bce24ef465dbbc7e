"""Counter-based dropout: the mask is a function of a seed and an element's index, and is never stored.

Element (row, col) of a stream (one attention head of one batch row, say) is kept when

    key(row) * key(col) mod 2**32 >= threshold

where both keys are odd hashes of the seed, the stream and the index. Multiplying by an odd number
permutes the odd residues, so the draws along any row or column are as independent as the keys. A tile
hashes only its edges and then pays one multiplication an element, where Philox would pay about ten.
`rng_triton.py` and `csrc/cpu/dropout.h` compute the same bits.
"""

import torch
from torch import Tensor

PREFIX_COLUMN = 1 << 30  # where a prefix's columns start, so that the real keys' mask does not depend on L
MIX_1, MIX_2 = 0x7FEB352D, 0x846CA68B  # the multipliers of Wellons' lowbias32 hash
COLUMN_SALT = 0x1E3779B9
_WORD = 0xFFFFFFFF


def draw_seed(device: torch.device) -> Tensor:
    """One int64 from the device's generator, so `manual_seed` and checkpointing reproduce it."""
    return torch.randint(1 << 62, (1,), device=device)


def draw_seeds(device: torch.device, count: int) -> tuple[Tensor, ...]:
    """Several in one launch. Each lies on 16 bytes, as one of its own would, so kernels need no other variant."""
    return torch.randint(1 << 62, (count, 2), device=device)[:, :1].unbind()


def half_threshold(rate: float) -> int:
    """Half of the threshold, which always fits a signed 32-bit kernel argument."""
    return int(rate * (1 << 31))


def _times(a: Tensor, b: Tensor | int) -> Tensor:
    signed_b = b - ((b >> 31) << 32)  # the same residue, and the product cannot overflow int64
    return (a * signed_b) & _WORD


def _mix(x: Tensor) -> Tensor:
    x = x & _WORD
    x = _times(x ^ (x >> 16), MIX_1)
    x = _times(x ^ (x >> 15), MIX_2)
    return x ^ (x >> 16)


def draws(seed: Tensor, stream: Tensor | int, row: Tensor, col: Tensor) -> Tensor:
    """Each element's 32 bits. `stream`, `row` and `col` are int64 and broadcast together."""
    low, high = seed & _WORD, seed >> 32
    row_key = _mix(_mix(_mix(low + stream) ^ high) + row) | 1
    col_key = _mix(_mix(_mix(high + stream + COLUMN_SALT) ^ low) + col) | 1
    return _times(row_key, col_key)


def keep_mask(seed: Tensor, rate: float, stream: Tensor | int, row: Tensor, col: Tensor) -> Tensor:
    """True where an element is kept."""
    return draws(seed, stream, row, col) >= 2 * half_threshold(rate)


def dropped(matrix: Tensor, seed: Tensor | None, rate: float, stream: int = 0) -> Tensor:
    """Dropout of a matrix, in plain PyTorch. Without a seed, the mask is PyTorch's own."""
    if not rate:
        return matrix
    if seed is None:
        return torch.nn.functional.dropout(matrix, rate)
    row, col = (torch.arange(n, device=matrix.device) for n in matrix.shape)
    return matrix * keep_mask(seed, rate, stream, row[:, None], col) / (1 - rate)
