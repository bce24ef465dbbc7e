"""Fused ops. Weights are in `nn.Linear` layout, `[out, in]`, and any strides are accepted."""

from peft_kernels.ops.activate.api import activate
from peft_kernels.ops.add_norm.api import add_norm
from peft_kernels.ops.gathered_low_rank.api import gathered_low_rank
from peft_kernels.ops.gathered_low_rank.bank import Bank, Update
from peft_kernels.ops.hypergrid_linear.api import hypergrid_linear
from peft_kernels.ops.linear_cross_entropy.api import linear_cross_entropy
from peft_kernels.ops.lora_linear.api import lora_linear, lora_linears
from peft_kernels.ops.lora_linear.call import Projection
from peft_kernels.ops.low_rank.api import low_rank
from peft_kernels.ops.prefix_attention.api import prefix_attention
from peft_kernels.ops.rope.api import rope

__all__ = [
    "Bank",
    "Projection",
    "Update",
    "activate",
    "add_norm",
    "gathered_low_rank",
    "hypergrid_linear",
    "linear_cross_entropy",
    "lora_linear",
    "lora_linears",
    "low_rank",
    "prefix_attention",
    "rope",
]
