"""The cases of `peft-kernels bench ops` under pytest-benchmark, a group for each shape.

    pytest benchmarks --benchmark-json results.json

pytest-benchmark times a group's contenders one after another; the command interleaves them, so quote that.
"""

import os

import pytest
import torch

from peft_kernels.bench import cases, limits, peers, timing
from peft_kernels.bench.ops import training_step

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
DTYPE = cases.default_dtype(DEVICE)
SUITE = cases.SUITES[os.environ.get("PEFT_KERNELS_BENCH_SUITE") or cases.default_suite(DEVICE)]


@pytest.fixture(scope="module")
def ceilings():
    return limits.measure_ceilings(DEVICE, DTYPE)


@pytest.mark.parametrize("contender", [peers.OURS, "eager", "compiled"])
@pytest.mark.parametrize("case", SUITE, ids=lambda case: case.name)
def test_forward_and_backward(benchmark, ceilings, case, contender):
    problem, inputs = case.problem, case.problem.inputs(DEVICE, DTYPE)
    found = {"eager": peers.plain(problem)} | peers.contenders(problem, DEVICE, None, contender == "compiled")
    step = training_step(found[contender], inputs)
    with timing.saved_for_backward() as saved:
        found[contender](inputs)
    limit = ceilings.seconds(limits.necessary_flops(problem, inputs), limits.necessary_bytes(problem, inputs), DEVICE)
    benchmark.group = case.name
    benchmark.extra_info.update(
        limit_ms=1e3 * limit,
        target=case.target,
        saved_bytes=sum(saved.values()),
        peak_bytes=timing.peak_bytes(step, DEVICE),
    )
    benchmark.pedantic(timing.wall_seconds, (step, DEVICE), rounds=15, warmup_rounds=1)
    assert all(grad.isfinite().all() for grad in step())
