"""Saving, loading and merging adapters, and reading those of peft and of the adapters library."""

from peft_kernels.checkpoint.files import CheckpointError
from peft_kernels.checkpoint.loading import load
from peft_kernels.checkpoint.merging import merge
from peft_kernels.checkpoint.saving import save

__all__ = ["CheckpointError", "load", "merge", "save"]
