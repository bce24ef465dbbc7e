"""Asking for a precision, and seeing which multiplier ran."""

from contextlib import contextmanager

import torch

from peft_kernels.backends import native


@contextmanager
def medium(precision="medium"):
    backends = torch.backends.mkldnn.matmul, torch.backends.cuda.matmul
    before = torch.get_float32_matmul_precision(), [backend.fp32_precision for backend in backends]
    torch.set_float32_matmul_precision(precision)
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before[0])
        for backend, value in zip(backends, before[1], strict=True):
            backend.fp32_precision = value


@contextmanager
def multipliers():
    """A dict that gets the number of our matmuls of each kind, as the extension counted them."""
    counts, before = {}, native.extension().product_counts()
    yield counts
    found = zip(("float32", "bfloat16", "int16", "4-bit"), before, native.extension().product_counts(), strict=True)
    counts.update({name: new - old for name, old, new in found if new > old})
