"""All that knows of transformers: the family table, the attention function, `adapt` and `explain`."""

from peft_kernels.models.adapting import adapt
from peft_kernels.models.explaining import explain

__all__ = ["adapt", "explain"]
