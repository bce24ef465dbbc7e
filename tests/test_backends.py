"""Choosing a backend, and living without one."""

import os
import subprocess
import sys
import threading

import pytest
import torch

import peft_kernels as pk
from peft_kernels.backends import choice, native


def call(dtype=torch.float32, rank=2, device="cpu", **options):
    x, down, up = (torch.ones(shape, dtype=dtype, device=device) for shape in ((3, 4), (rank, 4), (4, rank)))
    return pk.ops.low_rank(x.requires_grad_(), down, up, **options)


def ran_a_kernel(out):
    return "low_rank" in out.grad_fn.name()


def test_the_argument_beats_the_block_which_beats_the_variable(monkeypatch):
    assert ran_a_kernel(call())
    monkeypatch.setenv("PEFT_KERNELS_BACKEND", "reference")
    assert not ran_a_kernel(call())
    with pk.use_backend("cpu"):
        assert ran_a_kernel(call())
        assert not ran_a_kernel(call(backend="reference"))
    assert not ran_a_kernel(call())


def test_a_block_ends_on_an_error_and_is_this_threads_alone():
    seen = []
    with pytest.raises(KeyError), pk.use_backend("reference"):
        thread = threading.Thread(target=lambda: seen.append(ran_a_kernel(call())))
        thread.start()
        thread.join()
        raise KeyError
    assert seen == [True]
    assert ran_a_kernel(call())


@pytest.mark.parametrize(("variable", "value"), [("PEFT_KERNELS_BACKEND", "fast"), (native.ISA_VARIABLE, "neon")])
def test_a_wrong_variable_is_named(monkeypatch, variable, value):
    monkeypatch.setenv(variable, value)
    with pytest.raises(ValueError, match=f"{variable} is '{value}'"):
        call()


@pytest.mark.parametrize(
    ("backend", "options", "reason"),
    [
        ("cpu", {"dtype": torch.float64}, "not torch.float64"),
        ("cpu", {"rank": 1025}, "ranks up to 1024"),
        ("cpu", {"device": "meta"}, "on meta"),
        ("triton", {}, "TRITON_INTERPRET=1|cannot be imported"),
        ("cuda", {}, "no kernel for this op"),
    ],
)
def test_a_named_backend_raises_where_auto_finds_another(backend, options, reason):
    with pytest.raises(pk.BackendError, match=f"'{backend}' cannot run this call: .*({reason})"):
        call(backend=backend, **options)
    assert call(**options).shape == (3, 4)


def test_auto_names_the_reason_on_other_devices():
    assert choice.choose("auto", torch.device("mps"), torch.float32)[:2] == (
        "reference",
        "there are no kernels for the mps device",
    )


TRAIN_WITHOUT = """
import sys, warnings
sys.modules[sys.argv[1]] = None  # importing it now fails
import torch, peft_kernels as pk
assert "transformers" not in sys.modules
from harness.models import MAM, batch, gradients, tiny
from harness.state import trainable
model, inputs = pk.adapt(tiny(), MAM), batch()
optimizer, before = torch.optim.SGD(trainable(model).values(), lr=0.05), model(**inputs).loss
for _ in range(5):
    gradients(model, inputs)
    optimizer.step()
assert model(**inputs).loss < before
print(pk.explain(model))
"""


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("missing", "backend", "warnings"),
    [("triton", "  cpu", 0), ("peft_kernels._C", "reference: the C++ extension is missing", 1)],
)
def test_training_works_without(missing, backend, warnings):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    result = subprocess.run(
        [sys.executable, "-c", TRAIN_WITHOUT, missing], capture_output=True, text=True, env=environment
    )
    assert result.returncode == 0, result.stderr
    assert backend in result.stdout
    assert result.stderr.count("FallbackWarning: peft_kernels runs plain PyTorch") == warnings
