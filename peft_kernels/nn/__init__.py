"""Modules that own parameters and call the ops. They work alone, in any PyTorch model."""

from peft_kernels.nn.adapter import Adapter
from peft_kernels.nn.head_adapter import HeadAdapter
from peft_kernels.nn.hypergrid import HyperGate
from peft_kernels.nn.lora import LoRAUpdate
from peft_kernels.nn.prefix import PrefixAttention, PrefixNetwork

__all__ = ["Adapter", "HeadAdapter", "HyperGate", "LoRAUpdate", "PrefixAttention", "PrefixNetwork"]
