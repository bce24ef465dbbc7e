"""Launching the CUDA kernel that merges the prefix into the vendor's attention, when decoding."""

from torch import Tensor

from peft_kernels.backends import cuda, native
from peft_kernels.ops.prefix_attention.call import Call, aligned


def merge(call: Call, out: Tensor, lse: Tensor) -> None:
    tensors = [*map(aligned, (call.q, call.prefix_k, call.prefix_v)), out]
    (batch, heads, queries, size), (_, kv_heads, length, _) = call.q.shape, call.prefix_k.shape
    sizes = batch, heads, kv_heads, queries, length, size
    cuda.run("merge_prefix", out, *map(native.described, tensors), cuda.address(lse), *sizes, call.scale)
