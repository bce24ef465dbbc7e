"""Seeing through what torch puts around a model, its layers and its tensors."""

from typing import Any

from torch import Tensor


def plain_key(key: str) -> str:
    """Without what `torch.compile` and torch's checkpoint wrapper put into the path of a layer."""
    return ".".join(part for part in key.split(".") if part not in ("_orig_mod", "_checkpoint_wrapped_module"))


def gathered(tensor: Any) -> Tensor:
    """All ranks must call this for a tensor that FSDP2 has sharded."""
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
