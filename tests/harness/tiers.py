"""Choosing what `make test` runs, and the kernels that it has to meet."""

import re
from pathlib import Path

import pytest

import peft_kernels

_SOURCES = (path.read_text(encoding="utf-8") for path in Path(peft_kernels.__file__).parent.glob("ops/*/triton_*.py"))
# A kernel takes a length, which must cause no compilation, and a function that kernels call has no such option.
TRITON_KERNELS = {name for text in _SOURCES for name in re.findall(r"@triton\.jit\(do_not_spec.*\ndef (\w+)", text)}


def quick(chosen, values):
    """For `parametrize`: the values that are not chosen are exhaustive."""
    assert set(chosen) <= set(values)
    return [pytest.param(value, marks=() if value in chosen else pytest.mark.exhaustive) for value in values]
