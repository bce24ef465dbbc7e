import torch

from peft_kernels.check.compare import compare_run

DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def name_of(value):
    return f"{value.op}-{value.name}" if hasattr(value, "op") else str(value).removeprefix("torch.")


def assert_passes(problem, target, dtype=torch.float32, inputs=None):
    """Every output and gradient meets the tolerance rule."""
    inputs = problem.inputs(target.device, dtype) if inputs is None else inputs
    assert [verdict for verdict in compare_run(problem.run, inputs, target.backend) if not verdict.passed] == []
