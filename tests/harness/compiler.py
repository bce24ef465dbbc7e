"""Compiles Triton kernels for a GPU that is not there, through the launch path of a real call."""

import contextlib
import functools
import re
import subprocess
import tempfile
from dataclasses import dataclass
from unittest import mock

import triton
from triton.compiler import CompiledKernel

from harness.sass import races
from peft_kernels.bench.stub_driver import stub_driver


@contextlib.contextmanager
def compiling_for(name, fresh=False):
    """Inside, the triton backend takes CPU tensors and runs nothing. Yields the list of kernels launched."""
    launched = []
    describe = CompiledKernel.launch_metadata

    def record(kernel, *args):
        assert kernel.run  # raises where the kernel does not fit
        launched.append(kernel)
        return describe(kernel, *args)

    with (
        stub_driver(name, fresh),
        mock.patch.object(CompiledKernel, "launch_metadata", record),
        mock.patch.object(triton.knobs.runtime, "launch_enter_hook", lambda metadata: None),  # which asks for it
    ):
        yield launched


@dataclass(frozen=True)
class Code:
    shared: int
    registers: int
    spilled: int
    tensor_cores: set
    wide_loads: bool
    races: list  # instructions that overwrite an operand of a product that may still be running


@functools.cache
def inspect_code(kernel):
    if "amdgcn" in kernel.asm:
        text = kernel.asm["amdgcn"]
        registers, spilled = (
            int(re.search(rf"\.{key}:\s+(\d+)", text)[1]) for key in ("vgpr_count", "vgpr_spill_count")
        )
        matrix, wide = r"v_mfma", r"(global|buffer)_load_dwordx4"
    else:
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            file.write(kernel.asm["cubin"])
            file.flush()
            command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", "-sass", file.name]
            text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        registers, spilled = (int(re.search(rf"{key}:(\d+)", text)[1]) for key in ("REG", "STACK"))
        matrix, wide = r"\b(?:HMMA|HGMMA|UTCHMMA)", r"LDG(STS)?\S*\.128|UTMALDG"
    found = set(re.findall(matrix, text)), bool(re.search(wide, text)), races(text)
    return Code(kernel.metadata.shared, registers, spilled, *found)
