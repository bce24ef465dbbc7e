"""Liger-Kernel under peft, as a peer for Llama's steps. It has nothing for RoBERTa."""

import contextlib
import importlib
import importlib.util
from collections.abc import Iterator
from typing import Any
from unittest import mock

NAME = "peft + Liger"
_LLAMA = "transformers.models.llama.modeling_llama"


def absence(model_type: str) -> str | None:
    """Why it is no contender, or None."""
    if model_type != "llama":
        return f"Liger-Kernel has nothing for {model_type}"
    return None if importlib.util.find_spec("liger_kernel") else "liger-kernel is not installed"


@contextlib.contextmanager
def _as_it_was(module: Any) -> Iterator[None]:
    before = dict(vars(module))
    try:
        yield
    finally:
        vars(module).update(before)


def apply(model: Any) -> Any:
    """Its RMSNorm, RoPE, SwiGLU and fused loss, in this model alone.

    Liger replaces names in transformers' Llama module, which every other contender reads too. Those are put back, and
    its RoPE, which is found by such a name, is in place only during this model's forward pass.
    """
    llama = importlib.import_module(_LLAMA)
    with _as_it_was(llama):
        importlib.import_module("liger_kernel.transformers").apply_liger_kernel_to_llama(model=model)
        rope = llama.apply_rotary_pos_emb
    model.model.forward = mock.patch.object(llama, "apply_rotary_pos_emb", rope)(model.model.forward)
    return model
