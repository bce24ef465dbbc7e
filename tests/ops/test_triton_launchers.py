"""The Triton launchers of LoRA and the bottleneck, called as a fused layer calls them."""

from dataclasses import replace

import pytest
import torch
from harness.judge import assert_passes, name_of
from torch.utils._python_dispatch import TorchDispatchMode

from peft_kernels.backends import rng, tiles, tuning
from peft_kernels.check.compare import evaluate
from peft_kernels.check.problems import Lora, LowRank
from peft_kernels.ops.lora_linear.call import FROZEN_LAYERS, Call, Grads, hidden_width
from peft_kernels.ops.low_rank import call as low_rank
from peft_kernels.ops.registration import launcher

pytestmark = [pytest.mark.on("interpreter", "gpu"), pytest.mark.oldest]
HALVES = [torch.bfloat16, torch.float16]
QKV = Lora("q, k and v", rows=40, outs=(96, 40, 40), ranks=(8, 16, 8), dropouts=(0.1, 0.0, 0.3), float32_update=True)


class Layer:
    """A problem's call with every tensor that the launcher fills."""

    def __init__(self, problem, device, dtype=torch.bfloat16):
        inputs = {name: tensor.detach() for name, tensor in problem.inputs(device, dtype).items()}
        x, projections = inputs["x"], problem.projections(inputs)
        self.call = Call(x, projections, rng.draw_seed(device), problem.route)
        self.outs = [x.new_empty(problem.rows, out) for out in problem.outs]
        self.hidden = projections[0].down.new_empty(problem.rows, sum(map(hidden_width, projections)))
        self.grads = [
            Grads(torch.randn_like(out), *map(torch.empty_like, (p.bias, p.down, p.up)))
            for p, out in zip(projections, self.outs, strict=True)
        ]

    def forward(self):
        launcher("lora_linear", "triton").forward(self.call, self.outs, self.hidden)

    def backward(self, d_x, addend=None):
        launcher("lora_linear", "triton").backward(self.call, self.hidden, self.grads, d_x, addend)
        return d_x


@pytest.fixture
def torch_ops(monkeypatch):
    """A mode that lists PyTorch's ops, with those of the interpreter itself left out."""
    from peft_kernels.backends import handles

    class Listing(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            self.names.append(func.__name__)
            return func(*args, **kwargs or {})

    def launch(*args, original=handles.launch, **constants):
        count = len(mode.names)
        original(*args, **constants)
        del mode.names[count:]

    mode = Listing()
    mode.names = []
    monkeypatch.setattr(handles, "launch", launch)
    return mode


def test_three_projections_take_five_launches_and_three_allocations(target, torch_ops):
    layer = Layer(QKV, target.device)
    d_x = torch.zeros_like(layer.call.x)
    with torch_ops:
        layer.forward()
        layer.backward(d_x, d_x)
    assert target.launched == ["lora_down", "lora_up", "low_rank_up_grad", "lora_down_grad", "low_rank_sum_parts"]
    assert torch_ops.names == ["new_empty.default"] * 3


@pytest.mark.parametrize(
    "problem",
    [
        QKV,
        Lora("single route", rows=40, route="single"),
        Lora("high rank", rows=40, ranks=(72,)),
        Lora("high rank, float32", rows=40, ranks=(72,), float32_update=True),
    ],
    ids=name_of,
)
def test_the_addend_is_added_to_the_gradient_of_x(target, problem, poisoned_memory):
    layer = Layer(problem, target.device)
    layer.forward()
    x, addend = layer.call.x, torch.randn_like(layer.call.x)
    alone, total = layer.backward(torch.empty_like(x)), layer.backward(torch.empty_like(x), addend)
    roundings = torch.finfo(x.dtype).eps / 2 * (alone.float().abs() + total.float().abs())
    assert ((total.float() - alone.float() - addend.float()).abs() <= roundings).all()
    assert torch.equal(layer.backward(in_place := addend.clone(), in_place), total)

    layer.grads = [Grads(None, None, None, None)] * len(layer.grads)
    assert torch.equal(layer.backward(torch.empty_like(x), addend), addend)


@pytest.mark.parametrize("dtype", HALVES, ids=name_of)
@pytest.mark.parametrize("rank", [16, 72])
def test_float32_adapters_get_gradients_as_exact_as_plain_float32s(target, dtype, rank):
    """Two bfloat16 terms in place of three would be off by ten times as much."""
    problem = Lora("", 200, 160, (144,), (rank,), (0.1,), float32_update=True, frozen=FROZEN_LAYERS)
    inputs = problem.inputs(target.device, dtype)
    ours, plain = (evaluate(problem.run, inputs, backend, dtype) for backend in ("triton", "reference"))
    doubles = {name: t.detach().double().requires_grad_(t.requires_grad) for name, t in inputs.items()}
    exact = evaluate(problem.run, doubles, "reference", dtype)
    for name in ("d_down", "d_up"):
        assert (ours[name] - exact[name]).norm() <= (plain[name] - exact[name]).norm(), name


@pytest.mark.parametrize("float32_update", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=name_of)
def test_a_base_of_another_dtype(target, dtype, float32_update):
    problem = Lora("", rows=40, given_base=True, float32_update=float32_update)
    inputs = problem.inputs(target.device, torch.bfloat16)
    inputs["base"] = inputs["base"].detach().to(dtype).requires_grad_()
    assert_passes(problem, target, inputs=inputs)


@pytest.mark.parametrize("float32_update", [False, True])
def test_an_output_of_many_bands_under_the_tiles_of_an_older_tuning_file(target, monkeypatch, float32_update):
    """Each part of hidden's gradient is then a sum over several bands."""
    stored = {tiles.key(name, 1 << n, 2): [16, 32, 2, 1, 16] for name in tiles._TABLE for n in range(9)}
    monkeypatch.setattr(tuning, "table", lambda device: {"tiles": stored, "routes": {}})
    problem = Lora("", 40, 48, (600, 72), (8, 8), (0.1, 0.0), float32_update=float32_update)
    assert_passes(problem, target, torch.bfloat16)


@pytest.mark.parametrize("rank", [16, 72])
def test_the_bottleneck_rounds_float32_weights_and_fills_float32_gradients(target, torch_ops, rank):
    inputs = replace(LowRank("", rows=40), rank=rank).inputs(target.device, torch.float32)
    x, *weights = (inputs[name].detach() for name in low_rank.Grads._fields)
    x, d_out, kernels = x.bfloat16(), torch.randn_like(x).bfloat16(), launcher("low_rank", "triton")

    def run(weights):
        call = low_rank.Call(x, *weights, None, None, True, 2.0, "gelu", 0.0)
        out, saved = torch.empty_like(x), low_rank.Saved(x.new_empty(40, rank), x.new_empty(40, rank))
        grads = low_rank.Grads(*map(torch.empty_like, (x, *weights)))
        with torch_ops:
            kernels.forward(call, out, saved)
            kernels.backward(call, d_out, saved, grads)
        return out, *grads

    weights[2:] = [bias.bfloat16().float() for bias in weights[2:]]  # biases are added as they are
    wide = run(weights)
    assert rank > 64 or set(torch_ops.names) == {"new_empty.default"}
    for ours, rounded in zip(wide, run([weight.bfloat16() for weight in weights]), strict=True):
        assert torch.equal(ours.bfloat16(), rounded)
