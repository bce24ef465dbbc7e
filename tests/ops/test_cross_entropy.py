"""The loss's kernels: hard logits, what they move on a GPU, and their code for one."""

import os
from dataclasses import replace

import pytest
import torch
from harness.judge import DTYPES, assert_passes, name_of

import peft_kernels as pk
from peft_kernels.check.problems import Loss
from peft_kernels.ops import products
from peft_kernels.ops.linear_cross_entropy import library

CPU = torch.device("cpu")
COMPILES = pytest.mark.skipif(os.environ.get("TRITON_INTERPRET") == "1", reason="the interpreter compiles nothing")
THREE_CHUNKS = Loss("", rows=20, classes=1500)


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(library, "MOST_CLASSES", 512)


@pytest.fixture
def pytorchs_matmul(monkeypatch):
    """As on a GPU, where the logits are in x's dtype."""
    monkeypatch.setattr(products, "may_take", lambda dtype: False)


@pytest.mark.sanitizers
@pytest.mark.usefixtures("small_chunks", "poisoned_memory")
@pytest.mark.parametrize("dtype", DTYPES, ids=name_of)
@pytest.mark.parametrize("matmul", ["our_products", "pytorchs_matmul"])
@pytest.mark.parametrize("options", [{"bias": False}, {"smoothing": 0.1, "softcap": 30.0}], ids=["plain", "capped"])
def test_either_matmul(target, request, matmul, options, dtype):
    if matmul == "our_products" and target.backend != "cpu":
        request.node.add_marker("may_launch_nothing")
        pytest.skip("our matmul is the cpu backend's")
    request.getfixturevalue(matmul)
    assert_passes(replace(THREE_CHUNKS, **options), target, dtype)
    assert [target.launched.count(f"cross_entropy_{way}") for way in ("forward", "backward")] == [3, 3]
    assert ("product" in target.launched) == (matmul == "our_products")


@pytest.mark.usefixtures("small_chunks", "poisoned_memory")
def test_a_bias_may_hide_whole_chunks(target):
    inputs = THREE_CHUNKS.inputs(target.device, torch.float32)
    inputs["bias"].data[:600] = inputs["bias"].data[1400:] = float("-inf")
    inputs["labels"] = inputs["labels"].clamp(600, 1399)
    assert_passes(THREE_CHUNKS, target, inputs=inputs)


@pytest.mark.usefixtures("small_chunks", "poisoned_memory")
def test_nan_reaches_its_own_row_and_no_other_and_none_that_is_ignored(target):
    inputs = replace(THREE_CHUNKS, frozen=("weight", "bias")).inputs(target.device, torch.float32)
    inputs["x"].data[1:3, 0] = float("nan")  # row 1 is ignored
    losses = THREE_CHUNKS.run(inputs, None)["out"]
    (d_x,) = torch.autograd.grad(losses.sum(), inputs["x"])
    assert losses.isnan().nonzero().tolist() == d_x.isnan().any(1).nonzero().tolist() == [[2]]


@pytest.mark.usefixtures("pytorchs_matmul")
@pytest.mark.parametrize("dtype", DTYPES[1:], ids=name_of)
def test_a_confident_row_keeps_its_small_gradient(target, dtype):
    """Every other class has a probability of 1.5e-8, which float16 rounds to 0. Together they make the gradient."""
    x = torch.tensor([[18.0, 0.0]], device=target.device, dtype=dtype, requires_grad=True)
    weight = torch.tensor([[1.0, 0.0]] + [[0.0, 1.0]] * 20_000, device=target.device, dtype=dtype)
    loss = pk.ops.linear_cross_entropy(x, weight, None, x.new_zeros(1, dtype=torch.int64))
    rest = 20_000 * torch.tensor(-18.0).exp().item()
    torch.testing.assert_close(torch.autograd.grad(loss, x)[0].tolist(), [[-rest, rest]], rtol=0.02, atol=0)


@pytest.mark.on("cpu", "gpu")
def test_the_registered_op_without_a_backend_takes_its_devices(target):
    x, weight, bias, labels = (inputs := Loss("").inputs(target.device, torch.float32)).values()
    ours = torch.ops.peft_kernels.linear_cross_entropy(x, weight, bias, labels, 0.0, 0.0, True)[0]
    plain = Loss("").run(inputs, "reference")["out"]
    torch.testing.assert_close(*([y, *torch.autograd.grad(y.mean(), (x, weight))] for y in (ours, plain)))


@COMPILES
@pytest.mark.usefixtures("pytorchs_matmul")
def test_a_frozen_head_moves_under_ten_bytes_a_logit_in_three_launches_a_chunk(monkeypatch):
    """At the sizes of SmolLM2-135M, counting x, the weight and the gradient too."""
    pytest.importorskip("triton")
    from peft_kernels.bench import launches
    from peft_kernels.bench.dry_run import as_on_a_gpu
    from peft_kernels.bench.stub_driver import stub_driver

    monkeypatch.setitem(launches.REWRITTEN, "cross_entropy_forward", 0)
    rows, width, classes, chunks = 4096, 576, 49152, 3
    x, weight = (torch.empty(n, width, dtype=torch.bfloat16) for n in (rows, classes))
    labels, d_losses = torch.randint(classes, (rows,)), torch.ones(rows)
    with as_on_a_gpu(), stub_driver("sm_90"), launches.counting(through_the_driver=False) as counter, counter:
        torch.autograd.grad(pk.ops.linear_cross_entropy(x.requires_grad_(), weight, None, labels), x, d_losses)
    names = [name.partition(".")[0] for name, _ in counter.launches]
    begin = names.index("mm")
    assert names[begin:][: 3 * chunks + 1] == ["mm", "cross_entropy_forward", "mm"] * chunks + ["cross_entropy_finish"]
    assert len(names) <= 3 * chunks + 9
    assert 8 < sum(size for _, size in counter.launches) / (rows * classes) < 10


def compiled(problem, gpu):
    pytest.importorskip("triton")
    from harness.compiler import compiling_for

    with compiling_for(gpu) as kernels:
        losses = problem.run(problem.inputs(CPU, torch.bfloat16), "triton")["out"]
        losses.backward(torch.ones_like(losses))
    return kernels


@COMPILES
@pytest.mark.oldest
@pytest.mark.usefixtures("pytorchs_matmul")
@pytest.mark.parametrize(
    "gpu", ["sm_90", *(pytest.param(n, marks=pytest.mark.exhaustive) for n in ("sm_80", "sm_89", "sm_100", "gfx942"))]
)
@pytest.mark.parametrize("options", [{}, {"smoothing": 0.1, "softcap": 30.0}], ids=["plain", "capped"])
def test_the_gpu_code_has_wide_loads_and_no_spills(options, gpu):
    kernels = compiled(Loss("", width=64, classes=257, **options), gpu)
    from harness.compiler import inspect_code

    assert [kernel.name.removeprefix("cross_entropy_") for kernel in kernels] == ["forward", "finish", "backward"]
    assert [(code.spilled, code.wide_loads) for code in map(inspect_code, kernels)] == [(0, True)] * 3


@COMPILES
@pytest.mark.usefixtures("pytorchs_matmul", "small_chunks")
def test_no_count_of_rows_or_classes_causes_a_compilation():
    problems = [Loss("", rows=rows, width=64, classes=classes) for rows in (1, 16, 37) for classes in (1, 64, 1501)]
    assert len({kernel.hash for problem in problems for kernel in compiled(problem, "sm_90")}) == 3
