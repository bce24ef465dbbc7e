"""The CUDA kernels: on a GPU, and the same sources on the host, a thread for each lane; and nvcc's code."""

import importlib.util
import os
import re
import shutil
import subprocess
import sysconfig
from pathlib import Path

import pybind11
import pytest
import torch
from harness.judge import DTYPES, name_of

import peft_kernels as pk
from peft_kernels.backends import cuda, native
from peft_kernels.check import cases, first_use
from peft_kernels.check.compare import compare
from peft_kernels.check.problems import Gathered, Grid

ROOT = Path(__file__).parents[2]
SOURCES = sorted((ROOT / "csrc" / "cuda").glob("*.cu"))
KERNELS = {"prefix_attention": "merge_prefix"}
pytestmark = [
    pytest.mark.skipif(os.environ.get("TRITON_INTERPRET") == "1", reason="nothing here is Triton's"),
    pytest.mark.sanitizers,
]


@pytest.fixture(scope="module")
def on_host(tmp_path_factory):
    """Under the sanitizers, if the process has them."""
    library = tmp_path_factory.mktemp("cuda") / "_cuda.so"
    folders = ROOT / "tests/harness/cuda_on_host", pybind11.get_include(), sysconfig.get_paths()["include"]
    flags = ["-std=c++17", "-shared", "-fPIC", "-pthread", *(f"-I{folder}" for folder in folders)]
    if os.environ.get("PEFT_KERNELS_SANITIZE") == "1":
        flags += ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    subprocess.run(["c++", *flags, "-x", "c++", *SOURCES, ROOT / "csrc/cuda/bindings.cpp", "-o", library], check=True)
    specification = importlib.util.spec_from_file_location("_cuda", library)
    specification.loader.exec_module(module := importlib.util.module_from_spec(specification))
    return module


@pytest.fixture(params=["host", *([pytest.param("gpu", marks=pytest.mark.gpu)] if torch.cuda.is_available() else [])])
def place(request, monkeypatch):
    """The device, and the names of the kernels that ran."""
    launched, run = [], cuda.run
    if request.param == "host":
        extension = request.getfixturevalue("on_host")
        monkeypatch.setattr(cuda, "DEVICE_TYPE", "cpu")
        monkeypatch.setattr(cuda, "fault", lambda: None)

        def run(kernel, like, *arguments):
            getattr(extension, kernel)(0, 0, arguments)

    monkeypatch.setattr(cuda, "run", lambda kernel, *rest: launched.append(kernel) or run(kernel, *rest))
    return torch.device("cpu" if request.param == "host" else "cuda:0"), launched


@pytest.mark.usefixtures("poisoned_memory")
@pytest.mark.parametrize("dtype", DTYPES, ids=name_of)
@pytest.mark.parametrize("problem", cases.DECODING, ids=name_of)
def test_one_launch_matches_the_reference(place, problem, dtype):
    device, launched = place
    if not cases.can_run(problem, device, dtype):
        pytest.skip("the vendor's attention takes half precision alone")
    compare(problem, "cuda", device, dtype)  # on a GPU, with the check at first use
    launched.clear()
    assert [verdict for verdict in compare(problem, "cuda", device, dtype) if not verdict.passed] == []
    assert launched == [KERNELS.get(problem.op, problem.op)]


@pytest.mark.parametrize("op", ["prefix_attention", "gathered_low_rank", "hypergrid_linear"])
def test_the_cases_of_the_first_use_reach_the_kernels(place, op):
    assert first_use.probe(op, "cuda", place[0], torch.bfloat16) is None
    assert set(place[1]) == {KERNELS.get(op, op)}


def test_auto_takes_them_for_decoding_alone(place):
    device, launched = place
    for problem, wants_gradient, reason in (
        (Grid("", length=1, grid=(1, 1), out=4), True, "have no gradient"),
        (Grid("", length=2), False, "one token in each"),
        (Gathered("", length=1, width=12), False, "multiples of 8"),
        (Gathered("", length=1, dropout=0.1), False, "no dropout"),
    ):
        with torch.set_grad_enabled(wants_gradient):
            problem.run(inputs := problem.inputs(device, torch.float32), "auto")
            with pytest.raises(pk.BackendError, match=reason):
                problem.run(inputs, "cuda")
    assert launched == []
    problem = Gathered("", length=1)
    inputs = problem.inputs(device, torch.float32)
    inputs["x"] = torch.nn.functional.pad(inputs["x"], (1, 0))[..., 1:]  # off its alignment
    with torch.no_grad():
        torch.testing.assert_close(problem.run(inputs, "auto"), problem.run(inputs, "reference"))
    assert launched[-1] == "gathered_low_rank"


def test_a_failed_launch_raises(on_host):
    with pytest.raises(RuntimeError, match="could not be launched: invalid device ordinal"):
        on_host.hypergrid_linear(7, 0, (native.DTYPE_CODES[torch.float32], *[0] * 5, *[8] * 5))


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("problem", cases.DECODING, ids=name_of)
def test_on_a_gpu_they_are_captured_in_a_graph(problem):
    inputs = {name: t.detach() for name, t in problem.inputs(torch.device("cuda:0"), torch.bfloat16).items()}
    problem.run(inputs, "cuda")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = problem.run(inputs, "cuda")
    next(iter(inputs.values())).normal_()
    graph.replay()
    torch.testing.assert_close(captured, problem.run(inputs, "cuda"), rtol=0, atol=0)


@pytest.mark.exhaustive
@pytest.mark.skipif(shutil.which("nvcc") is None or "PEFT_KERNELS_SANITIZE" in os.environ, reason="needs nvcc")
@pytest.mark.parametrize("source", SOURCES, ids=lambda path: path.stem)
def test_nvcc_spills_nothing_and_loads_16_bytes_at_a_time(source, tmp_path):
    codes = [f"-gencode=arch=compute_{n},code=sm_{n}" for n in (80, 90, 100)]
    command = ["nvcc", "-std=c++17", "-O3", "-Xptxas", "-v", "--keep", *codes, "-c", source]
    log = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stderr
    assert re.findall(r"(\d+) bytes stack frame, (\d+) bytes spill stores", log) == [("0", "0")] * 9
    kernels = [kernel for path in tmp_path.glob("*.ptx") for kernel in path.read_text().split(".entry")[1:]]
    assert len(kernels) == 9
    assert all(
        re.search(r"ld\.global\S*\.(v4\.[ubf]32|v2\.[ub]64)", kernel) and "shfl.sync" in kernel for kernel in kernels
    )


@pytest.mark.skipif(shutil.which("nvcc") is None or "PEFT_KERNELS_SANITIZE" in os.environ, reason="needs nvcc")
def test_the_extension_is_built_and_imports_without_a_driver():
    assert {"gathered_low_rank", "merge_prefix", "hypergrid_linear"} <= set(dir(cuda.extension()))
