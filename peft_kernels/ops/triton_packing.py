"""Finding packed sequences from inside a Triton kernel."""

import triton
import triton.language as tl


@triton.jit
def bounds(p_cu: tl.tensor, sequence: tl.tensor, total: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    # Clamped, because a compiled or captured graph cannot check the offsets on the host.
    start = tl.minimum(tl.maximum(tl.load(p_cu + sequence), 0), total)
    return start, tl.minimum(tl.maximum(tl.load(p_cu + sequence + 1), start), total) - start


@triton.jit
def packed_tile(
    tile: tl.tensor, p_cu: tl.tensor, sequences: tl.tensor, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A tile's sequence, and its first row there. Sequence n owns the tiles from cu[n] // BLOCK + n on,
    which leaves room for its ragged end and needs no longest length on the host."""
    sequence = tile * 0
    for first in range(1, sequences, 256):
        o_n = first + tl.arange(0, 256)
        b_cu = tl.load(p_cu + o_n, mask=o_n < sequences, other=0)
        sequence += tl.sum(((o_n < sequences) & (b_cu // BLOCK + o_n <= tile)).to(tl.int32))
    return sequence, tl.maximum(tile - tl.load(p_cu + sequence) // BLOCK - sequence, 0) * BLOCK
