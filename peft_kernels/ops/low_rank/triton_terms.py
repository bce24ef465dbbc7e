"""A float32 matmul on bfloat16 tensor cores: each operand is a sum of bfloat16 terms, whose products are exact.

Three terms hold all of a float32's bits. Two hold 16, which is enough for a result that is rounded to half precision.
With a COUNT of 1 nothing is split, and the operands are rounded to one dtype.
"""

import triton
import triton.language as tl

EXACT, ROUNDED = 3, 2


@triton.jit
def terms(b_value: tl.tensor, DTYPE: tl.constexpr, COUNT: tl.constexpr) -> tl.tuple:
    """At most COUNT blocks that add up to `b_value`, the largest first. DTYPE is for a COUNT of 1."""
    if COUNT == 1:
        found = (b_value.to(DTYPE),)
    elif b_value.dtype == tl.bfloat16:
        found = (b_value,)
    else:
        found = ()
        b_rest = b_value.to(tl.float32)
        for _ in tl.static_range(2 if b_value.dtype == tl.float16 else COUNT):
            b_term = b_rest.to(tl.bfloat16)
            found = found + (b_term,)
            b_rest -= b_term.to(tl.float32)
    return found


@triton.jit
def transposed(blocks: tl.tuple) -> tl.tuple:
    found = ()
    for i in tl.static_range(len(blocks)):
        found = found + (tl.trans(blocks[i]),)
    return found


@triton.jit
def dot(a: tl.tuple, b: tl.tuple, b_acc: tl.tensor, COUNT: tl.constexpr, S: tl.constexpr) -> tl.tensor:
    """`b_acc` plus the product of two operands' terms, short of the pairs that are smaller than a last term."""
    if COUNT == 1:
        b_acc = tl.dot(a[0], b[0], b_acc, input_precision=S.PRECISION)
    else:
        # Tensor cores truncate as they add. So the small pairs come first, and a long sum is kept outside them.
        b_step = tl.full(b_acc.shape, 0, tl.float32)
        for order in tl.static_range(COUNT - 1, -1, -1):
            for i in tl.static_range(len(a)):
                if order >= i and order - i < len(b):
                    b_step = tl.dot(a[i], b[order - i], b_step)
        b_acc += b_step
    return b_acc
