"""Seeing through what torch puts around a model, its layers and its tensors."""

from typing import Any

from torch import Tensor


def plain_key(key: str) -> str:
    """Without what `torch.compile` and torch's checkpoint wrapper put into the path of a layer."""
    return ".".join(part for part in key.split(".") if part not in ("_orig_mod", "_checkpoint_wrapped_module"))


def gathered(tensor: Any) -> Tensor:
    """All ranks must call this for a tensor that FSDP2 has sharded."""
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def shared_out(whole: Tensor, like: Any) -> Tensor:
    """On the device of `like`, and sharded as it is. Every rank has the whole, so none waits for another."""
    if not hasattr(like, "full_tensor"):
        return whole.to(like.device)
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(whole.to(like.device), like.device_mesh, like.placements, src_data_rank=None)
