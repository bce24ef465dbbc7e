"""Work on transformers and peft models: the family table, attention functions, adapting and fusing."""

from peft_kernels.models.budget import for_budget
from peft_kernels.models.explaining import explain
from peft_kernels.models.families import Family, Stack, SubLayer, register_family
from peft_kernels.models.fusing import fuse, unfuse
from peft_kernels.models.watching import prefix_gates

__all__ = ["Family", "Stack", "SubLayer", "explain", "for_budget", "fuse", "prefix_gates", "register_family", "unfuse"]
