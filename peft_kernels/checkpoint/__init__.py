"""Saving, loading and merging adapters, and reading those of peft and of the adapters library."""

from peft_kernels.checkpoint.converting import to_peft
from peft_kernels.checkpoint.files import CheckpointError
from peft_kernels.checkpoint.loading import load
from peft_kernels.checkpoint.merging import merge
from peft_kernels.checkpoint.pretrained import from_pretrained
from peft_kernels.checkpoint.saving import save

__all__ = ["CheckpointError", "from_pretrained", "load", "merge", "save", "to_peft"]
