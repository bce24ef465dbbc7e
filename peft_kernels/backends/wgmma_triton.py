"""Keeping Hopper's asynchronous product safe where its left operand is computed, and so lies in registers."""

import triton
import triton.language as tl


@triton.jit
def wait_for(b_sums: tl.tensor) -> tl.tensor:
    """The sums of a loop's `tl.dot`, which has then ended before the next turn begins.

    Triton lets the product run into the next turn, which may overwrite its operand (triton-lang/triton issue 9433). It
    does not where the loop reads the sums. This reads them, and LLVM then removes it.
    """
    return tl.fma(b_sums, 1.0, tl.full(b_sums.shape, -2147483648, tl.int32).to(tl.float32, bitcast=True))  # -0.0
