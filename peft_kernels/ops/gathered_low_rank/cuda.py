"""Launching the CUDA gathered kernel, for one token in each row."""

from peft_kernels.backends import cuda, native
from peft_kernels.ops.gathered_low_rank.call import Call, Pass


def through(call: Call, p: Pass) -> None:
    tensors = [*map(cuda.dense, (*p[:3], call.up_bias, call.residual, p.to, call.down_bias, call.ids, call.table))]
    sizes = *call.x.shape, call.up.shape[1], call.table.shape[0], call.hidden_width
    cuda.run("gathered_low_rank", call.x, native.DTYPE_CODES[call.x.dtype], *map(cuda.address, tensors), *sizes)
