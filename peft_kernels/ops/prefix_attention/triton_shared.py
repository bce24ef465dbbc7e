"""Walking the tree of sequences that share keys, inside a Triton kernel.

A sequence's keys are stretches of those that it and earlier sequences hold. To the kernels each stretch is a sequence
of its own, whose band is moved by the number of keys that follow it.
"""

import triton
import triton.language as tl

from peft_kernels.ops.prefix_attention.triton_scores import Place, Rules
from peft_kernels.ops.triton_packing import bounds


@triton.jit
def length_of(p_cu_k: tl.tensor, p_shared: tl.tensor, sequence: tl.tensor, Sk: tl.tensor) -> tl.tensor:
    """All of a sequence's keys, the shared ones too."""
    return tl.load(p_shared + sequence) + bounds(p_cu_k, sequence, Sk)[1]


@triton.jit
def stretch(
    rules: Rules, p_cu_k: tl.tensor, p_shared: tl.tensor, holder: tl.tensor, end: tl.tensor, length: tl.tensor,
    Sk: tl.tensor,
) -> Rules:  # fmt: skip
    """For those keys that `holder` holds, among the first `end` of a sequence with `length` keys."""
    start, held = bounds(p_cu_k, holder, Sk)
    count = tl.minimum(tl.maximum(end - tl.load(p_shared + holder), 0), held)
    own = Place(rules.place.batch, rules.place.q_start, rules.place.q_len, start, count)
    later = length - end
    return Rules(own, rules.mask, rules.bias, rules.behind - later, rules.ahead + later, rules.scale, rules.softcap)


@triton.jit
def earlier(p_shared: tl.tensor, holder: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The sequence that holds the last key which `holder` shares, or -1; and the number of those keys."""
    end, found = tl.load(p_shared + holder), holder * 0 - 1
    for first in range(0, holder, 128):
        o_n = first + tl.arange(0, 128)
        b_shared = tl.load(p_shared + o_n, mask=o_n < holder, other=0)
        found = tl.maximum(found, tl.max(tl.where((o_n < holder) & (b_shared < end), o_n, -1)))
    return found, end
