"""Compiles Triton kernels for a GPU that is not there, through the launch path of a real call."""

import contextlib
import functools
import re
import subprocess
import tempfile
from dataclasses import dataclass
from types import SimpleNamespace
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel

from peft_kernels.backends import choice, triton_runtime

# The target, and the shared memory that one block may have there.
TARGETS = {
    "sm_80": (GPUTarget("cuda", 80, 32), 163 * 1024),
    "sm_89": (GPUTarget("cuda", 89, 32), 99 * 1024),
    "sm_90": (GPUTarget("cuda", 90, 32), 227 * 1024),
    "sm_100": (GPUTarget("cuda", 100, 32), 227 * 1024),
    "gfx942": (GPUTarget("hip", "gfx942", 64), 64 * 1024),
}


class _Driver:
    def __init__(self, name):
        self.name = name
        self.target, shared = TARGETS[name]
        self.utils = SimpleNamespace(
            get_device_properties=lambda device: {"max_shared_mem": shared},
            load_binary=lambda *args: (1, 1, 0, 0, 1024),
            unload_module=lambda module: None,
        )

    def get_current_target(self):
        return self.target

    def get_current_device(self):
        return self.name  # Triton keys its compiled kernels by this

    def get_current_stream(self, device):
        return 0

    def launcher_cls(self, source, metadata):
        return lambda *args: None


@contextlib.contextmanager
def compiling_for(name):
    """Inside, the triton backend takes CPU tensors and runs nothing. Yields the list of kernels launched."""
    launched = []
    describe = CompiledKernel.launch_metadata

    def record(kernel, *args):
        assert kernel.run  # raises where the kernel does not fit
        launched.append(kernel)
        return describe(kernel, *args)

    triton_runtime.architecture.cache_clear()
    with (
        mock.patch.object(triton.runtime.driver, "_active", _Driver(name)),
        mock.patch.object(CompiledKernel, "launch_metadata", record),
        mock.patch.object(choice, "_triton_fault", lambda device: None),
    ):
        yield launched
    triton_runtime.architecture.cache_clear()


@dataclass(frozen=True)
class Code:
    shared: int
    registers: int
    spilled: int
    tensor_cores: set
    wide_loads: bool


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
    return Code(kernel.metadata.shared, registers, spilled, set(re.findall(matrix, text)), bool(re.search(wide, text)))
