"""Installed copies work from outside the checkout. They borrow this environment's dependencies."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PIP_INSTALL = [sys.executable, "-m", "pip", "install", "--no-deps"]


def run(*command, cwd, **environment):
    environment["CXXFLAGS"] = "-O0"  # quick to build
    environment.setdefault("NVCC", "none")
    result = subprocess.run(command, cwd=cwd, env=os.environ | environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result


@pytest.fixture
def repository(tmp_path):
    """The working tree's files, committed afresh."""
    copy = tmp_path / "repository"
    shutil.copytree(ROOT, copy, ignore=shutil.ignore_patterns(".*", "build", "*.so", "*.egg-info", "__pycache__"))
    for command in (
        ["init"],
        ["add", "."],
        ["-c", "user.name=test", "-c", "user.email=test@example.com", "commit", "-m", "all"],
    ):
        run("git", *command, cwd=copy)
    return copy


def use(site, code):
    prelude = f"import peft_kernels as pk, torch; assert pk.__file__.startswith({str(site)!r}), pk.__file__\n"
    return run(sys.executable, "-c", prelude + code, cwd=site.parent, PYTHONPATH=str(site))


@pytest.mark.exhaustive
@pytest.mark.parametrize("route", ["wheel", "git"])
def test_installs_with_the_extension(repository, tmp_path, route):
    source, site = f"git+{repository.as_uri()}", tmp_path / "site"
    if route == "wheel":
        run(
            sys.executable, "-m", "build", "--outdir", tmp_path, cwd=repository, NVCC="nvcc"
        )  # by way of the source archive
        [source] = tmp_path.glob("*.whl")
    run(*PIP_INSTALL, "--target", site, source, cwd=tmp_path)
    use(site, "import peft_kernels._C as c; assert c.__file__.startswith(pk.__path__[0])")
    assert any(site.glob("peft_kernels/_cuda.*")) == (route == "wheel" and shutil.which("nvcc") is not None)
    check = ["check", "--device", "cpu", "--backend", "cpu", "--filter", "rank 1"]
    assert " 0 failed" in run(site / "bin" / "peft-kernels", *check, cwd=tmp_path, PYTHONPATH=str(site)).stdout


@pytest.mark.exhaustive
def test_installs_without_a_compiler_and_says_so_at_first_use(repository, tmp_path):
    site = tmp_path / "site"
    run(*PIP_INSTALL, "--target", site, repository, cwd=tmp_path, CXX="no-such-compiler")
    # An editable install's finder would supply the checkout's extension.
    result = use(site, "import sys; sys.meta_path[:] = [f for f in sys.meta_path if 'editable' not in str(f)]\n"
                 "print(pk.ops.low_rank(torch.ones(1, 2), torch.ones(3, 2), torch.ones(1, 3)).item())")  # fmt: skip
    assert result.stdout == "6.0\n"
    assert "install a C++17 compiler" in result.stderr
