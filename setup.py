"""Builds the C++ extension with ninja, once for each instruction set, and the CUDA one where there is nvcc.

Metadata is in pyproject.toml. PEFT_KERNELS_SANITIZE=1 builds under AddressSanitizer and UBSan.
"""

import os
import platform
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import ninja
import pybind11
from ninja import ninja_syntax
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

CSRC = Path("csrc")
BINDINGS, SYSTEM = CSRC / "bindings.cpp", CSRC / "cpu" / "system.cpp"
KERNELS = sorted(set((CSRC / "cpu").glob("*.cpp")) - {SYSTEM})
INCLUDES = shlex.join([f"-I{pybind11.get_include()}", f"-I{sysconfig.get_paths()['include']}"])
NVCC, ARCHITECTURES = shutil.which(os.environ.get("NVCC", "nvcc")) or "", (80, 90, 100)

INSTRUCTION_SETS = {"portable": ""}
if platform.machine().lower() in ("x86_64", "amd64"):
    INSTRUCTION_SETS["avx2"] = "-mavx2 -mfma -mf16c"
    INSTRUCTION_SETS["avx512"] = "-mavx512f -mavx512dq -mavx512bw -mavx512vl -mfma -mf16c"
elif platform.machine().lower() in ("aarch64", "arm64"):
    INSTRUCTION_SETS["neon"] = "-DPK_NEON"


def compiles(compiler: list[str], *flags: str) -> bool:
    command = [*compiler, "-std=c++17", *flags, "-x", "c++", "-", "-o", os.devnull]
    try:
        result = subprocess.run(command, input=b"#include <new>\nint main() {}", capture_output=True, check=False)
    except OSError:
        return False
    return result.returncode == 0


class NinjaBuild(build_ext):
    def build_extension(self, ext: Extension) -> None:
        compiler = shlex.split(os.environ.get("CXX", "c++"))
        if not compiles(compiler):  # a missing compiler is no error; a failing build, below, is one
            self.warn(f"{compiler[0]} is no working C++17 compiler: installing without the cpu backend")
            return
        (self.build_cuda if ext.name.endswith("_cuda") else self.build_cpu)(ext, compiler)

    def run_ninja(self, ext: Extension, folder: Path) -> None:
        quiet = [] if self.distribution.verbose else ["--quiet"]  # the compiler's warnings and errors still show
        subprocess.run([shutil.which("ninja") or Path(ninja.BIN_DIR) / "ninja", *quiet], cwd=folder, check=True)
        target = Path(self.get_ext_fullpath(ext.name))
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy2(folder / "extension.so", target)

    def build_cuda(self, ext: Extension, compiler: list[str]) -> None:
        """Nothing else needs these kernels, so an nvcc that cannot build them is no reason to install nothing."""
        folder = Path(self.build_temp) / "cuda"
        folder.mkdir(parents=True, exist_ok=True)
        try:
            known = subprocess.run([NVCC, "--list-gpu-code"], capture_output=True, text=True, check=True).stdout.split()
            numbers = [number for number in ARCHITECTURES if f"sm_{number}" in known]
            codes = [f"-gencode=arch=compute_{n},code=sm_{n}" for n in numbers]
            codes += [f"-gencode=arch=compute_{n},code=compute_{n}" for n in numbers[-1:]]  # for later GPUs
            nvcc = shlex.join(
                [NVCC, "-ccbin", compiler[-1], "-std=c++17", "-O3", "-Xcompiler", "-fPIC,-fvisibility=hidden"]
            )
            with (folder / "build.ninja").open("w") as file:
                writer, tracked = ninja_syntax.Writer(file), {"depfile": "$out.d", "deps": "gcc"}
                writer.rule("device", f"{nvcc} {shlex.join(codes)} -MMD -MF $out.d -c $in -o $out", **tracked)
                host = shlex.join([*compiler, "-std=c++17", "-fPIC", "-fvisibility=hidden", "-O1"])
                writer.rule("host", f"{host} {INCLUDES} -MMD -MF $out.d -c $in -o $out", **tracked)
                writer.rule("link", f"{nvcc} -shared -cudart static -Xlinker --exclude-libs,ALL $in -o $out")
                units = sorted(CSRC.glob("cuda/*.cpp")) + sorted(CSRC.glob("cuda/*.cu"))
                for source in units:
                    writer.build(
                        f"{source.stem}.o", "device" if source.suffix == ".cu" else "host", str(source.resolve())
                    )
                writer.build("extension.so", "link", [f"{source.stem}.o" for source in units])
            self.run_ninja(ext, folder)
        except (OSError, subprocess.CalledProcessError) as error:
            self.warn(f"{NVCC} failed ({error}): installing without the cuda backend")

    def build_cpu(self, ext: Extension, compiler: list[str]) -> None:
        common = ["-fopenmp"] if sys.platform == "linux" and compiles(compiler, "-fopenmp") else ["-pthread"]
        optimise, for_bindings = "-O3", "-O2"
        if os.environ.get("PEFT_KERNELS_SANITIZE") == "1":
            common += ["-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-g1"]
            optimise, for_bindings = "-O1", "-O0"
        flags = ["-std=c++17", "-fPIC", "-fvisibility=hidden", "-ffp-contract=fast", "-Wall", "-Wextra", optimise]
        units = [(BINDINGS, "shared", f"{INCLUDES} {for_bindings}"), (SYSTEM, "shared", "")]
        for name, machine in INSTRUCTION_SETS.items():
            units += [(source, name, f"-DPK_ISA={name} {machine}") for source in KERNELS]

        folder = Path(self.build_temp)
        folder.mkdir(parents=True, exist_ok=True)
        with (folder / "build.ninja").open("w") as file:
            writer = ninja_syntax.Writer(file)
            compile_ = shlex.join([*compiler, *flags, *common, *shlex.split(os.environ.get("CXXFLAGS", ""))])
            writer.rule("compile", f"{compile_} $own -MMD -MF $out.d -c $in -o $out", depfile="$out.d", deps="gcc")
            lazy = ["-undefined", "dynamic_lookup"] if sys.platform == "darwin" else []
            link = shlex.join([*compiler, "-shared", *common, *lazy, *shlex.split(os.environ.get("LDFLAGS", ""))])
            writer.rule("link", f"{link} $in -o $out")
            objects = [f"{name}/{source.stem}.o" for source, name, _ in units]
            for target, (source, _, own) in zip(objects, units, strict=True):
                writer.build(target, "compile", str(source.resolve()), variables={"own": own})
            writer.build("extension.so", "link", objects)
        self.run_ninja(ext, folder)


sources = sorted(str(path) for path in CSRC.rglob("*") if path.suffix in (".cpp", ".h", ".cu", ".cuh"))
extensions = [Extension(f"peft_kernels.{name}", sources, optional=True) for name in ("_C", "_cuda")[: 1 + bool(NVCC)]]
setup(ext_modules=extensions, cmdclass={"build_ext": NinjaBuild})
