"""The Triton kernels that go between the loss's matmuls, and launching them. A program has one row."""

import triton
import triton.language as tl
from torch import Tensor

from peft_kernels.backends import triton_runtime
from peft_kernels.backends.compiling import start
from peft_kernels.backends.tiles import FP_FUSION
from peft_kernels.ops.linear_cross_entropy.call import LIFT, Call, Chunk, Running
from peft_kernels.ops.prefix_attention.triton_scores import _tanh

_CLASSES, _WIDTH = tl.constexpr(2048), tl.constexpr(2048)  # of a program's blocks
_LIFT, _LOWEST = tl.constexpr(LIFT), tl.constexpr(-3e38)


@triton.jit
def _capped(b_z: tl.tensor, softcap: tl.tensor, CAPPED: tl.constexpr) -> tl.tensor:
    b_z = b_z.to(tl.float32)
    if CAPPED:
        b_z = _tanh(b_z / softcap) * softcap
    return b_z


@triton.jit
def _slope(b_z: tl.tensor, softcap: tl.tensor) -> tl.tensor:
    """The cap's, from its result."""
    return 1 - (b_z / softcap) * (b_z / softcap)


@triton.jit
def _mean(p_mean: tl.tensor, p_part: tl.tensor, o_at: tl.tensor, m_live: tl.tensor) -> tl.tensor:
    return tl.load(p_mean + o_at, m_live, 0.0) + tl.load(p_part + o_at, m_live, 0.0).to(tl.float32)


@triton.jit(do_not_specialize=["count", "first"])
def cross_entropy_forward(
    p_logits: tl.tensor, p_labels: tl.tensor, p_stats: tl.tensor, p_mean: tl.tensor, p_part: tl.tensor,
    p_cap_slopes: tl.tensor, stride: tl.tensor, width: tl.tensor, count: tl.tensor, first: tl.tensor,
    softcap: tl.tensor, CAPPED: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    p_logits, p_stats, follows = p_logits + row * stride, p_stats + row * 4, first > 0
    label = tl.load(p_labels + row) - first
    inside = (label >= 0) & (label < count)
    top_before, mass_before = tl.where(follows, tl.load(p_stats), _LOWEST), tl.where(follows, tl.load(p_stats + 1), 0.0)
    aimed, total = tl.where(follows, tl.load(p_stats + 2), 0.0), tl.where(follows, tl.load(p_stats + 3), 0.0)
    aimed = tl.where(inside, _capped(tl.load(p_logits + tl.where(inside, label, 0)), softcap, CAPPED), aimed)
    top, mass = top_before, mass_before
    b_total = tl.zeros([_CLASSES], tl.float32)
    for begin in range(0, count, _CLASSES):
        o_col = begin + tl.arange(0, _CLASSES)
        # A mask that ends at the stride, a multiple of 16, keeps the loads wide.
        b_z = _capped(tl.load(p_logits + o_col, o_col < stride, 0.0), softcap, CAPPED)
        b_total += tl.where(o_col < count, b_z, 0.0)
        b_z = tl.where(o_col < count, b_z, float("-inf"))
        higher = tl.maximum(top, tl.max(b_z, 0))
        top, mass = higher, mass * tl.exp(top - higher) + tl.sum(tl.exp(b_z - higher), 0)
    total += tl.sum(b_total, 0)
    tl.debug_barrier()  # every thread has read what is now replaced
    tl.store(p_stats, top)
    tl.store(p_stats + 1, mass)
    tl.store(p_stats + 2, aimed)
    tl.store(p_stats + 3, total)
    if p_mean is not None:
        inverse = 1 / tl.maximum(mass, 1.0)  # the mass is 0 where a bias of -inf hides every class so far
        for begin in range(0, count, _CLASSES):
            o_col = begin + tl.arange(0, _CLASSES)
            b_z = _capped(tl.load(p_logits + o_col, o_col < stride, 0.0), softcap, CAPPED)
            b_p = tl.where(o_col == label.to(tl.int32), 0.0, tl.exp(b_z - top) * (_LIFT * inverse))
            if CAPPED:
                b_p *= _slope(b_z, softcap)
            if p_cap_slopes is not None:
                b_slope = (_slope(b_z, softcap) / _LIFT).to(p_cap_slopes.dtype.element_ty)
                tl.store(p_cap_slopes + row * stride + o_col, b_slope, o_col < stride)
            tl.store(p_logits + o_col, b_p.to(p_logits.dtype.element_ty), o_col < stride)
        earlier = mass_before * tl.exp(top_before - top) * inverse
        for begin in range(0, width, _WIDTH):
            o_in = begin + tl.arange(0, _WIDTH)
            b_mean = _mean(p_mean, p_part, row * width + o_in, o_in < tl.where(follows, width, 0))
            tl.store(p_mean + row * width + o_in, b_mean * earlier, o_in < width)


@triton.jit(do_not_specialize=["classes"])
def cross_entropy_finish(
    p_labels: tl.tensor, p_stats: tl.tensor, p_mean: tl.tensor, p_part: tl.tensor, p_weight: tl.tensor,
    p_summed: tl.tensor, p_losses: tl.tensor, p_lse: tl.tensor, class_stride: tl.tensor, in_stride: tl.tensor,
    width: tl.tensor, classes: tl.tensor, smoothing: tl.tensor, softcap: tl.tensor, CAPPED: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    label, share, p_stats = tl.load(p_labels + row), smoothing / classes, p_stats + row * 4
    counted = (label >= 0) & (label < classes)
    top, mass, aimed = tl.load(p_stats), tl.load(p_stats + 1), tl.load(p_stats + 2)
    target = tl.where(smoothing > 0, (1 - smoothing) * aimed + share * tl.load(p_stats + 3), aimed)
    tl.store(p_losses + row, tl.where(counted, (top - target) + tl.log(mass), 0.0))
    tl.store(p_lse + row, top + tl.log(mass))
    if p_mean is not None:
        d_aimed = tl.exp(aimed - top) / mass - (1 - smoothing)
        if CAPPED:
            d_aimed *= _slope(aimed, softcap)
        for begin in range(0, width, _WIDTH):
            o_in = begin + tl.arange(0, _WIDTH)
            o_at, m_live = row * width + o_in, o_in < width
            b_d = _mean(p_mean, p_part, o_at, m_live) / _LIFT
            o_aimed = label * class_stride + o_in.to(tl.int64) * in_stride
            b_d += d_aimed * tl.load(p_weight + o_aimed, o_in < tl.where(counted, width, 0), 0.0).to(tl.float32)
            if p_summed is not None:
                b_d -= share * tl.load(p_summed + (o_at if CAPPED else o_in), m_live, 0.0)
            tl.store(p_mean + o_at, tl.where(counted, b_d, 0.0), m_live)


@triton.jit(do_not_specialize=["first"])
def cross_entropy_backward(
    p_logits: tl.tensor, p_labels: tl.tensor, p_lse: tl.tensor, p_d_losses: tl.tensor, stride: tl.tensor,
    first: tl.tensor, share: tl.tensor, smoothing: tl.tensor, softcap: tl.tensor, CAPPED: tl.constexpr,
) -> None:  # fmt: skip
    """A program has one block of a row."""
    row, o_col = tl.program_id(0).to(tl.int64), tl.program_id(1) * _CLASSES + tl.arange(0, _CLASSES)
    p_logits, label = p_logits + row * stride + o_col, tl.load(p_labels + row)
    b_z = _capped(tl.load(p_logits, o_col < stride, 0.0), softcap, CAPPED)
    b_d = tl.exp(b_z - tl.load(p_lse + row)) - share - tl.where(o_col == label.to(tl.int32) - first, 1 - smoothing, 0.0)
    b_d *= tl.where(label >= 0, tl.load(p_d_losses + row), 0.0)
    if CAPPED:
        b_d *= _slope(b_z, softcap)
    tl.store(p_logits, b_d.to(p_logits.dtype.element_ty), o_col < stride)


def _options(like: Tensor) -> dict[str, int]:
    return {"num_warps": triton_runtime.warps(256, like), **FP_FUSION}


def forward(call: Call, chunk: Chunk, running: Running, cap_slopes: Tensor | None) -> None:
    """`cap_slopes`, of the logits' shape, gets the cap's slopes over LIFT."""
    (rows, width), (logits, count, first) = call.x.shape, chunk
    with triton_runtime.on_device(logits):
        start(cross_entropy_forward, rows)(
            logits, call.labels, *running, cap_slopes, logits.shape[1], width, count, first, call.softcap,
            call.softcap > 0, **_options(call.x),
        )  # fmt: skip


def finish(call: Call, running: Running, summed: Tensor | None, losses: Tensor, lse: Tensor) -> None:
    """`summed` is the sum of the weight's rows, for smoothing: float32 [in], or under a cap [rows, in]."""
    (rows, width), weight = call.x.shape, call.weight
    with triton_runtime.on_device(losses):
        start(cross_entropy_finish, rows)(
            call.labels, *running, weight, summed, losses, lse, *weight.stride(), width, weight.shape[0],
            call.smoothing, call.softcap, call.softcap > 0, **_options(call.x),
        )  # fmt: skip


def backward(call: Call, chunk: Chunk, lse: Tensor, d_losses: Tensor) -> None:
    (rows, stride), share = chunk.logits.shape, call.smoothing / call.weight.shape[0]
    with triton_runtime.on_device(lse):
        start(cross_entropy_backward, rows, triton_runtime.cdiv(chunk.classes, _CLASSES.value))(
            chunk.logits, call.labels, lse, d_losses, stride, chunk.first, share, call.smoothing, call.softcap,
            call.softcap > 0, **_options(call.x),
        )  # fmt: skip
