"""`export`: a run as a folder that another tool opens alone. Each format's file has `refusal`, `write` and `opened`."""

from peft_kernels.training.exporting.command import FORMATS, Exported, export, formats

__all__ = ["FORMATS", "Exported", "export", "formats"]
