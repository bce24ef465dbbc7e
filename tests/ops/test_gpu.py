"""What only a GPU can show: streams, devices, graph capture, and a host that never waits."""

import pytest
import torch
from harness.judge import assert_passes, name_of

from peft_kernels.check.compare import compare_run, evaluate
from peft_kernels.check.problems import Attention, Grid, Lora, LowRank

pytestmark = pytest.mark.on("gpu")

PROBLEMS = [
    Attention("", packed=(70, 9), dropout=0.1),
    LowRank("", dropout=0.1),
    Lora("", dropouts=(0.1,)),
    LowRank("wide", rank=102),
    Grid("", packed=(70, 9)),
]


def step(problem, inputs):
    out = problem.run(inputs, "triton")["out"]
    leaves = [tensor for tensor in inputs.values() if tensor.requires_grad]
    return out.detach(), *torch.autograd.grad(out.square().sum(), leaves)


@pytest.mark.parametrize("problem", PROBLEMS, ids=name_of)
def test_launches_on_the_current_stream(target, problem):
    inputs = problem.inputs(target.device, torch.bfloat16)
    torch.manual_seed(0)
    expected = step(problem, inputs)
    first = next(iter(inputs.values())).detach()
    values = first.clone()
    first.zero_()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)  # a kernel on any other stream would run before the copy, and read zeros
        first.copy_(values)
        torch.manual_seed(0)
        results = step(problem, inputs)
    torch.cuda.synchronize()
    torch.testing.assert_close(results, expected, rtol=0, atol=0)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("problem", PROBLEMS, ids=name_of)
def test_launches_on_the_tensors_device(target, problem):
    assert torch.cuda.current_device() == 0
    assert_passes(problem, target, inputs=problem.inputs(torch.device("cuda:1"), torch.bfloat16))


@pytest.mark.parametrize("problem", PROBLEMS, ids=name_of)
def test_the_host_does_not_wait(target, problem):
    inputs = problem.inputs(target.device, torch.bfloat16)
    step(problem, inputs)  # reads the packing offsets, once
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = step(problem, inputs)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(result.isfinite().all() for result in results)


@pytest.mark.parametrize("problem", PROBLEMS[:3], ids=name_of)
def test_a_captured_graph_replays_with_fresh_dropout(target, problem):
    inputs = problem.inputs(target.device, torch.bfloat16)
    step(problem, inputs)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = step(problem, inputs)
    for seed in (1, 2):
        torch.manual_seed(seed)
        graph.replay()
        torch.manual_seed(seed)
        torch.testing.assert_close(captured, step(problem, inputs), rtol=0, atol=0)


def test_offsets_that_change_are_checked_again(target):
    inputs = PROBLEMS[0].inputs(target.device, torch.bfloat16)
    step(PROBLEMS[0], inputs)
    inputs["cu_seqlens"][-1] += 1
    with pytest.raises(ValueError, match="cu_seqlens runs from 0 to 80"):
        step(PROBLEMS[0], inputs)


@pytest.mark.parametrize("problem", [Attention("", size=64), LowRank("", activation="gelu")], ids=name_of)
def test_float32_follows_torchs_matmul_precision(target, problem):
    inputs = problem.inputs(target.device, torch.float32)
    full = evaluate(problem.run, inputs, "triton", torch.float32)["out"]
    torch.set_float32_matmul_precision("high")
    try:
        rough = evaluate(problem.run, inputs, "triton", torch.float32)["out"]
    finally:
        torch.set_float32_matmul_precision("highest")
    assert all(verdict.passed for verdict in compare_run(problem.run, inputs, "triton"))
    assert 1e-5 < (rough - full).abs().max() / full.abs().max() < 1e-2
