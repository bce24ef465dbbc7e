"""Launching the CUDA HyperGrid kernel, for one token in each row."""

from torch import Tensor

from peft_kernels.backends import cuda, native
from peft_kernels.ops.hypergrid_linear.call import Call


def forward(call: Call, y: Tensor) -> None:
    tensors = [*map(cuda.dense, (call.x, call.weight, call.bias, y, call.gate.float()))]
    sizes = *call.x.shape, y.shape[1], *call.gate.shape[1:]
    cuda.run("hypergrid_linear", y, native.DTYPE_CODES[y.dtype], *map(cuda.address, tensors), *sizes)
