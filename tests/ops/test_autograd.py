"""How the ops live with autograd, autocast, checkpointing and the compiler."""

import importlib
from dataclasses import replace

import pytest
import torch
from harness.judge import assert_passes, name_of
from torch.utils.checkpoint import checkpoint

import peft_kernels as pk
from peft_kernels.backends import rng
from peft_kernels.bench import peers
from peft_kernels.bench.ops import training_step
from peft_kernels.bench.timing import peak_bytes, saved_for_backward
from peft_kernels.check import cases
from peft_kernels.check.compare import evaluate
from peft_kernels.check.problems import Activate, AddNorm, Attention, Gathered, Grid, Lora, Loss, LowRank, Rope
from peft_kernels.ops.lora_linear import library as lora_library
from peft_kernels.ops.lora_linear.call import Call

ATTENTION = Attention("", queries=20, size=16, mask="right", bias="hqk", dropout=0.2, return_gate=True)
LOW_RANK = LowRank("", rows=20, width=32, activation="gelu", dropout=0.2)
LORA = Lora("", rows=20, width=32, outs=(24, 16), ranks=(8, 16), dropouts=(0.2, 0.1), given_base=True)
GRID = Grid("", batch=2, length=20, width=32, out=24, grid=(3, 4))
ACTIVATE = Activate("", rows=20, width=32, dropout=0.2)
NORM = AddNorm("", rows=20, width=32, dropout=0.2)
GATHERED = Gathered("", length=7, width=32, out=24, dropout=0.2)
ROPE = Rope("", length=7, size=16, norm=True)
LOSS = Loss("", rows=7, smoothing=0.1)
PROBLEMS = [
    ATTENTION,
    replace(ATTENTION, name="ungated", gated=False),
    LOW_RANK,
    replace(LOW_RANK, name="wide", rank=72),
    LORA,
    GRID,
]
ONCE = pytest.mark.on("cpu", "gpu", "interpreter")


def leaves_of(inputs):
    return [tensor for tensor in inputs.values() if tensor.requires_grad]


@pytest.mark.parametrize("problem", [*PROBLEMS, ACTIVATE, NORM, GATHERED, ROPE, LOSS], ids=name_of)
def test_inputs_and_incoming_gradients_are_not_written(target, problem):
    inputs = problem.inputs(target.device, torch.float32)
    before = {name: tensor.clone() for name, tensor in inputs.items()}
    outputs = list(problem.run(inputs, None).values())
    incoming = [torch.randn_like(out) for out in outputs]
    copies = [grad.clone() for grad in incoming]
    torch.autograd.grad(outputs, leaves_of(inputs), incoming)
    assert all(torch.equal(inputs[name], before[name]) for name in inputs)
    assert all(map(torch.equal, incoming, copies))


@ONCE
@pytest.mark.parametrize("problem", PROBLEMS, ids=name_of)
def test_each_gradient_alone_is_right_and_the_only_one_computed(target, problem, monkeypatch):
    library = importlib.import_module(f"peft_kernels.ops.{problem.op}.library")
    counts = []

    def backward(*args, original=library.backward):
        counts.append(len(grads := original(*args)))
        return grads

    monkeypatch.setattr(library, "backward", backward)
    names = [name for name, tensor in problem.inputs(target.device, torch.float32).items() if tensor.requires_grad]
    for name in names:
        assert_passes(replace(problem, frozen=tuple(set(names) - {name})), target)
    without_kernel = {"bias"} if isinstance(problem, Grid) else {"residual", "base"}
    assert counts == [1] * len(set(names) - without_kernel)


@ONCE
@pytest.mark.parametrize("problem", PROBLEMS, ids=name_of)
def test_saves_only_inputs_outputs_and_small_tensors(target, problem):
    inputs = problem.inputs(target.device, torch.float32)
    with saved_for_backward() as saved:
        outputs = problem.run(inputs, None)
    for tensor in (*inputs.values(), *outputs.values()):
        saved.pop(tensor.untyped_storage().data_ptr(), None)
    if isinstance(problem, Grid):
        assert not saved
        return
    if isinstance(problem, Attention):
        small = inputs["q"].shape[:3].numel()
    else:
        small = problem.rows * (sum(problem.ranks) if isinstance(problem, Lora) else 2 * problem.rank)
    assert 0 < sum(saved.values()) <= 4 * small + 8  # and the seed


@ONCE
def test_gradient_of_the_gate_alone(target):
    inputs = ATTENTION.inputs(target.device, torch.float32)
    wanted = [inputs[name] for name in ("q", "k", "prefix_k", "position_bias")]
    ours, plain = (
        torch.autograd.grad(ATTENTION.run(inputs, backend)["gate"].square().sum(), wanted)
        for backend in (target.backend, "reference")
    )
    torch.testing.assert_close(ours, plain)


@ONCE
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize(
    "problem",
    [ATTENTION, LOW_RANK, ACTIVATE, NORM, replace(LORA, outs=(24,), ranks=(8,), dropouts=(0.2,))],
    ids=name_of,
)
def test_checkpointing_replays_the_same_dropout(target, problem, reentrant):
    def gradients(wrap):
        inputs = problem.inputs(target.device, torch.float32)
        torch.manual_seed(3)
        out = wrap(
            lambda *values: problem.run(dict(zip(inputs, values, strict=True)), target.backend)["out"], *inputs.values()
        )
        torch.rand(5, device=target.device)
        out.square().sum().backward()
        return [leaf.grad for leaf in leaves_of(inputs)]

    replayed = gradients(lambda function, *args: checkpoint(function, *args, use_reentrant=reentrant))
    torch.testing.assert_close(replayed, gradients(lambda function, *args: function(*args)), rtol=0, atol=1e-6)


@ONCE
@pytest.mark.parametrize("problem", [ATTENTION, LOW_RANK, LORA, ACTIVATE, NORM], ids=name_of)
def test_each_call_draws_a_new_mask(target, problem):
    inputs = problem.inputs(target.device, torch.float32)
    assert not torch.allclose(problem.run(inputs, None)["out"], problem.run(inputs, None)["out"])


@ONCE
@pytest.mark.parametrize("problem", [ATTENTION, LOW_RANK, GRID, NORM], ids=name_of)
def test_second_derivative_is_refused(target, problem):
    inputs = problem.inputs(target.device, torch.float32)
    for name in set(inputs) - {"mask", "residual", "up_bias", "bias"}:  # no gradient depends on those
        alone = {key: tensor.detach().requires_grad_(key == name) for key, tensor in inputs.items()}
        (grad,) = torch.autograd.grad(problem.run(alone, None)["out"].sum(), alone[name], create_graph=True)
        with pytest.raises(RuntimeError, match="no second derivative"):
            (grad.square().sum() + alone[name].sum()).backward()


@ONCE
@pytest.mark.may_launch_nothing
@pytest.mark.parametrize("transform", [torch.func.jacfwd, torch.func.jacrev])
def test_torch_func_derivatives_are_refused(target, transform):
    down, up = target.randn(2, 4), target.randn(4, 2)
    jacobian = transform(lambda x: pk.ops.low_rank(x, down, up))
    with pytest.raises(RuntimeError, match=r"cannot be differentiated by torch\.func"):
        jacobian(target.randn(4))
    with pk.use_backend("reference"):
        torch.testing.assert_close(jacobian(target.randn(4)), up @ down)


@ONCE
def test_forward_mode_is_refused_with_gradients_off_too(target):
    x, down, up = target.randn(3, 4), target.randn(2, 4), target.randn(4, 2)
    with torch.no_grad(), torch.autograd.forward_ad.dual_level(), pytest.raises(NotImplementedError, match="jvp"):
        pk.ops.low_rank(torch.autograd.forward_ad.make_dual(x, x.clone()), down, up)


@ONCE
@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16], ids=name_of)
@pytest.mark.parametrize("stream", ["half", "float32"])
def test_autocast_gives_plain_pytorchs_dtypes(target, half, stream):
    x = target.randn(2, 2, 9, 16, dtype=half if stream == "half" else torch.float32)
    down, up, bias, prefix = target.randn(4, 16), target.randn(16, 4), target.randn(16), target.randn(2, 3, 16)
    with torch.autocast(target.device.type, half):
        adapted = pk.ops.low_rank(x, down, up, residual=x, up_bias=bias)
        attended = pk.ops.prefix_attention(x, x, x, prefix, prefix)
        plain_adapted = x + torch.nn.functional.linear(torch.nn.functional.linear(x, down), up, bias)
        keys = torch.cat([prefix.expand(2, -1, -1, -1), x.float()], dim=2)
        plain_attended = torch.nn.functional.scaled_dot_product_attention(x, keys, keys)
    for ours, plain, leaves in ((adapted, plain_adapted, [x, down, up, bias]), (attended, plain_attended, [x, prefix])):
        ours_all, plain_all = ([y, *torch.autograd.grad(y.sum(), leaves)] for y in (ours, plain))
        for a, b in zip(ours_all, plain_all, strict=True):
            torch.testing.assert_close(a, b, rtol=0, atol=3 * torch.finfo(half).eps * b.abs().max().item())


@pytest.mark.parametrize(
    "problem",
    [
        replace(ATTENTION, dropout=0.0),
        LOW_RANK,
        replace(LOW_RANK, activation="relu"),
        replace(LORA, given_base=False),
        GRID,
    ],
    ids=name_of,
)
def test_nan_reaches_its_own_row_and_no_other(target, problem):
    inputs = problem.inputs(target.device, torch.bfloat16)
    with torch.no_grad():
        next(iter(inputs.values()))[..., 3, 0] = float("nan")
        spoiled = problem.run(inputs, None)["out"].isnan()
    assert spoiled[..., 3, :].all()
    assert spoiled.sum() == spoiled[..., 3, :].sum()


@pytest.mark.sample(interpreter=0)
@ONCE
@pytest.mark.parametrize("gated", [True, False])
def test_attention_opcheck(target, gated):
    t = ATTENTION.inputs(target.device, torch.float32)
    prefixes = (t[name].detach()[None].requires_grad_() for name in ("prefix_k", "prefix_v"))
    tensors = (
        t["q"],
        t["k"],
        t["v"],
        *prefixes,
        t["mask"],
        t["position_bias"],
        None,
        None,
        None,
        rng.draw_seed(target.device),
    )
    torch.library.opcheck(
        torch.ops.peft_kernels.prefix_attention.default, (*tensors, True, 7, 0.3, 0.0, 0.2, gated, True, target.backend)
    )


@ONCE
@pytest.mark.parametrize("activation", ["relu", "gelu"])
def test_low_rank_opcheck(target, activation):
    tensors = (*LOW_RANK.inputs(target.device, torch.float32).values(), rng.draw_seed(target.device))
    torch.library.opcheck(
        torch.ops.peft_kernels.low_rank.default, (*tensors, False, 2.0, activation, 0.2, target.backend)
    )


@ONCE
def test_lora_opcheck(target):
    inputs = LORA.inputs(target.device, torch.float32)
    call = Call(inputs["x"], LORA.projections(inputs), rng.draw_seed(target.device), "vendor")
    torch.library.opcheck(
        torch.ops.peft_kernels.lora_linears.default, tuple(lora_library.flattened(call, target.backend))
    )


@ONCE
@pytest.mark.parametrize("packed", [None, (5, 0, 9)])
def test_hypergrid_opcheck(target, packed):
    t = replace(GRID, packed=packed, float32_gate=True).inputs(target.device, torch.float32)
    x = t["x"].detach().flatten(0, 1).requires_grad_()
    arguments = (x, t["weight"], t["bias"], t["gate"], t.get("cu_seqlens"), target.backend)
    torch.library.opcheck(torch.ops.peft_kernels.hypergrid_linear.default, arguments)


@pytest.mark.sample(interpreter=0)
@ONCE
def test_opcheck_of_the_other_ops(target):
    seed, ops = rng.draw_seed(target.device), torch.ops.peft_kernels
    x, up = ACTIVATE.inputs(target.device, torch.float32).values()
    torch.library.opcheck(ops.activate.default, (x, up, seed, "silu", 0.2, target.backend))
    x, weight, bias, residual = NORM.inputs(target.device, torch.float32).values()
    torch.library.opcheck(ops.add_norm.default, (x, residual, bias, weight, seed, 0.2, 1e-5, False, target.backend))
    inputs = GATHERED.inputs(target.device, torch.float32)
    bank = pk.ops.Bank([GATHERED.update(inputs, i) for i in range(4)], torch.float32)
    tensors = (inputs["x"].flatten(0, 1), bank.down, bank.up, bank.down_bias, bank.up_bias)
    arguments = (
        *(t.detach().requires_grad_() for t in tensors),
        None,
        inputs["ids"],
        bank.table,
        seed,
        32,
        target.backend,
    )
    torch.library.opcheck(ops.gathered_low_rank.default, arguments)
    x, weight, bias, labels = Loss("").inputs(target.device, torch.float32).values()
    torch.library.opcheck(ops.linear_cross_entropy.default, (x, weight, bias, labels, 0.1, 4.0, True, target.backend))
    torch.library.opcheck(ops.linear.default, tuple(t.detach().cpu().requires_grad_() for t in (x, weight, bias)))


@ONCE
def test_hypergrid_under_autocast(target):
    inputs = GRID.inputs(target.device, torch.float32)

    def run(inputs, backend):
        with torch.autocast(target.device.type, torch.bfloat16):
            return GRID.run(inputs, backend)

    ours, plain = (evaluate(run, inputs, backend, torch.bfloat16) for backend in (target.backend, "reference"))
    assert ours["out"].dtype == torch.bfloat16
    for name, expected in plain.items():
        torch.testing.assert_close(ours[name], expected, rtol=0, atol=3 * 2**-7 * expected.abs().max().item())


@pytest.mark.on("cpu", "gpu")
def test_hypergrid_makes_no_weight_for_each_sequence(target):
    problem = Grid("", batch=32, length=2, width=384, out=240, grid=(10, 16))
    inputs = problem.inputs(target.device, torch.float32)
    steps = (training_step(peers.ours(problem, backend), inputs) for backend in (target.backend, "reference"))
    fused, plain = (peak_bytes(step, target.device) / inputs["weight"].nbytes for step in steps)
    assert fused < 2 < problem.batch < plain


@ONCE
@pytest.mark.parametrize("used", ["out", "out1"])
def test_a_projection_whose_result_goes_unused_gets_no_gradient(target, used):
    inputs = LORA.inputs(target.device, torch.float32)

    def gradients(backend):
        torch.manual_seed(1)
        return torch.autograd.grad(LORA.run(inputs, backend)[used].sin().sum(), leaves_of(inputs), allow_unused=True)

    ours = gradients(target.backend)
    assert sum(grad is None for grad in ours) == 4
    torch.testing.assert_close(ours, gradients("reference"), rtol=1e-5, atol=2e-5)


@pytest.mark.sample(2, interpreter=0)
@ONCE
@pytest.mark.parametrize(
    "problem",
    [
        ATTENTION,
        Attention("packed", packed=(5, 9), size=16, causal=True),
        LOW_RANK,
        LowRank("x", residual="x", scale=None),
        LORA,
        GRID,
        replace(GRID, name="packed", packed=(5, 9)),
        ACTIVATE,
        NORM,
        GATHERED,
        ROPE,
        LOSS,
        Attention("vendor", queries=20, size=16, causal=True, route="vendor"),
    ],
    ids=name_of,
)
def test_compiles_to_one_graph(target, problem):
    torch.compiler.reset()
    problem = problem if cases.can_run(problem, target.device, torch.float32) else replace(problem, route=None)
    inputs = problem.inputs(target.device, torch.float32)
    compiled = torch.compile(lambda inputs, _: problem.run(inputs, None), fullgraph=True)
    with torch._inductor.config.patch(fallback_random=True):  # the same seed as in eager mode
        ours = evaluate(compiled, inputs, target.backend, torch.float32)
    assert len(target.launched) >= 2
    torch.testing.assert_close(ours, evaluate(problem.run, inputs, target.backend, torch.float32), rtol=1e-5, atol=1e-5)


@pytest.mark.on("cpu", "gpu")
def test_one_compiled_graph_serves_every_length(target):
    torch.compiler.reset()
    prefix, down, up = target.randn(2, 3, 16), target.randn(4, 16), target.randn(16, 4)

    def layer(x):
        return pk.ops.low_rank(pk.ops.prefix_attention(x, x, x, prefix, prefix, causal=True), down, up, residual=x)

    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    compiled(target.randn(3, 2, 9, 16))
    with torch.compiler.set_stance("fail_on_recompile"):
        for length in (5, 17, 40):
            x = target.randn(3, 2, length, 16)
            torch.testing.assert_close(compiled(x), layer(x))


@pytest.mark.on("cpu", "gpu")
def test_compiled_code_follows_use_backend(target):
    torch.compiler.reset()
    compiled = torch.compile(pk.ops.low_rank, fullgraph=True, backend="aot_eager")
    arguments = target.randn(9, 16), target.randn(4, 16), target.randn(16, 4)
    compiled(*arguments)
    with pk.use_backend("reference"):
        compiled(*arguments)
    assert target.launched == ["low_rank_forward"]
