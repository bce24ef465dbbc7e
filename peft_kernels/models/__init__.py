"""All that knows of transformers and peft: the family table, attention functions, `adapt`, `fuse` and `explain`."""

from peft_kernels.models.adapting import adapt
from peft_kernels.models.explaining import explain
from peft_kernels.models.families import Family, Stack, SubLayer, register_family
from peft_kernels.models.fusing import fuse, unfuse

__all__ = ["Family", "Stack", "SubLayer", "adapt", "explain", "fuse", "register_family", "unfuse"]
