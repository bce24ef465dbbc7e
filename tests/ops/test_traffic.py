"""How often the Triton LoRA kernels pass over each wide tensor, counted in the interpreter."""

import pytest
import torch

from peft_kernels.check.problems import Lora

pytestmark = pytest.mark.on("interpreter")


def test_three_projections_read_x_once_each_way_and_write_its_gradient_once(target, monkeypatch):
    from harness.interpreter import Launch

    touched = []

    def live(self, pointers, mask, action, original=Launch.live):
        touched.append((action, addresses := original(self, pointers, mask, action)))
        return addresses

    def passes(wanted, tensor):
        start, end = tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes
        return sum(((at >= start) & (at < end)).sum() for action, at in touched if action == wanted) / tensor.numel()

    monkeypatch.setattr(Launch, "live", live)
    problem = Lora("", outs=(96, 40, 40), ranks=(8, 16, 30), dropouts=(0.1,) * 3)
    inputs = problem.inputs(target.device, torch.bfloat16)
    outs = list(problem.run(inputs, None).values())
    assert passes("load", inputs["x"]) == 1
    assert [passes("store", out) for out in outs] == [1] * 3

    incoming = [torch.randn_like(out) for out in outs]
    touched.clear()
    d_x, *_ = torch.autograd.grad(outs, list(inputs.values()), incoming)
    assert [passes("load", tensor) for tensor in (inputs["x"], *incoming)] == [1] * 4
    assert (passes("store", d_x), passes("load", d_x)) == (1, 0)
