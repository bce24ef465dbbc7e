"""RoPE: against transformers' formulas, in place, its refusals, and its code for GPUs."""

import os
from dataclasses import replace

import pytest
import torch
from harness.judge import DTYPES, assert_passes, name_of
from transformers.models.gemma3.modeling_gemma3 import Gemma3RMSNorm
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb
from transformers.models.qwen3.modeling_qwen3 import Qwen3RMSNorm

import peft_kernels as pk
from peft_kernels.backends import trust
from peft_kernels.bench.timing import saved_for_backward
from peft_kernels.check import first_use
from peft_kernels.check.problems import Rope
from peft_kernels.ops.registration import launcher
from peft_kernels.ops.rope import reference
from peft_kernels.ops.rope.call import Call

pytestmark = [pytest.mark.usefixtures("poisoned_memory")]
CPU = torch.device("cpu")
COMPILES = pytest.mark.skipif(os.environ.get("TRITON_INTERPRET") == "1", reason="the interpreter compiles nothing")


@pytest.mark.parametrize(("kind", "shift"), [(None, 0.0), (Qwen3RMSNorm, 0.0), (Gemma3RMSNorm, 1.0)])
def test_the_reference_is_what_transformers_computes(kind, shift):
    problem = Rope("", norm=kind is not None, shift=shift, own_positions=not shift)
    inputs = problem.inputs(CPU, torch.float32)
    heads = {name: inputs[name] for name in "qk"}
    for name in heads if kind else ():
        heads[name] = torch.func.functional_call(kind(64), {"weight": inputs[f"{name}_weight"]}, heads[name])
    expected = apply_rotary_pos_emb(*heads.values(), inputs["cos"], inputs["sin"])
    torch.testing.assert_close(tuple(problem.run(inputs, "reference").values()), expected)


@pytest.mark.sanitizers
@pytest.mark.parametrize("norm", [False, True])
def test_the_launchers_work_in_place(target, norm):
    q, k, d_q, d_k = (target.randn(15, heads * 40) for heads in (3, 2, 3, 2))
    weights = torch.randn(2, 40, device=target.device) if norm else (None, None)
    call = Call(q, k, *torch.randn(2, 5, 40, device=target.device), *weights, 40, 1e-6, 0.0)
    outs = reference.rope(call)
    grads, kernels = torch.autograd.grad(outs, (q, k), (d_q, d_k)), launcher("rope", target.backend)
    kernels.backward(call if norm else call._replace(q=d_q, k=d_k), d_q, d_k, d_q, d_k)
    kernels.forward(call, q, k)
    torch.testing.assert_close((q, k, d_q, d_k), (*outs, *grads))
    assert target.launched == ["rope_backward", "rope_forward"]


@pytest.mark.parametrize("frozen", ["q", "k"])
def test_each_gradient_alone(target, frozen):
    assert_passes(Rope("", length=5, frozen=(frozen,)), target)


@pytest.mark.on("cpu", "gpu", "interpreter")
def test_a_rotation_alone_saves_only_its_tables(target):
    inputs = Rope("").inputs(target.device, torch.float32)
    with saved_for_backward() as saved:
        Rope("").run(inputs, None)
    assert set(saved) == {inputs[name].untyped_storage().data_ptr() for name in ("cos", "sin")}


@pytest.mark.sample(interpreter=0)
@pytest.mark.on("cpu", "gpu", "interpreter")
@pytest.mark.parametrize("norm", [False, True])
def test_opcheck(target, norm):
    weights = torch.randn(2, 8, device=target.device) if norm else (None, None)
    tensors = target.randn(6, 24), target.randn(6, 8), *torch.randn(2, 3, 8, device=target.device), *weights
    torch.library.opcheck(torch.ops.peft_kernels.rope.default, (*tensors, 8, 1e-6, 0.0, target.backend))


@pytest.mark.on("cpu", "gpu")
def test_the_first_use_checks_the_calls_own_heads_and_dtypes_once(target, monkeypatch):
    seen, compare = [], first_use.compare
    monkeypatch.setattr(trust, "CHECKED_DEVICES", (target.device.type,))
    monkeypatch.setattr(trust, "verdicts", {})
    monkeypatch.setattr(first_use, "compare", lambda problem, *rest: seen.append(problem) or compare(problem, *rest))
    problem = Rope("", heads=6, kv_heads=2, size=32, norm=True, table_dtype=torch.float32, weight_dtype=torch.float16)
    for length in (3, 50):
        problem.run(replace(problem, length=length).inputs(target.device, torch.bfloat16), None)
    assert seen == [problem]


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"cos": torch.ones(5, 8, requires_grad=True)}, "^cos requires a gradient"),
        ({"sin": torch.ones(5, 8, requires_grad=True)}, "^sin requires a gradient"),
        ({"q_weight": torch.ones(8), "k_weight": torch.ones(8, requires_grad=True)}, "^k_weight requires a gradient"),
        ({"q_weight": torch.ones(8)}, "only one of q_weight and k_weight"),
        ({"q_weight": torch.ones(24), "k_weight": torch.ones(8)}, "^q_weight has shape"),
        ({"shift": 1.0}, "^shift is 1.0, but there is no norm"),
        ({"eps": -1.0}, "^eps is -1.0"),
        ({"cos": torch.ones(5, 4)}, "^cos has shape"),
        ({"cos": torch.ones(3, 5, 8)}, "^cos has shape"),
        ({"sin": torch.ones(2, 5, 8)}, "^sin has shape"),
        ({"k": torch.ones(2, 1, 6, 8)}, "^k has shape"),
        ({"k": torch.ones(2, 0, 5, 8)}, "^k has shape .* at least one head"),
        ({"k": torch.ones(2, 1, 5, 8).half()}, "^k has dtype"),
        ({"q": torch.ones(2, 3, 5, 7), "k": torch.ones(2, 1, 5, 7)}, "^q has a head size of 7"),
    ],
)
def test_bad_arguments_are_named(changes, words):
    good = {"q": torch.ones(2, 3, 5, 8), "k": torch.ones(2, 1, 5, 8), "cos": torch.ones(5, 8), "sin": torch.ones(5, 8)}
    with pytest.raises((ValueError, TypeError), match=words):
        pk.ops.rope(**good | changes)


def compiled(problem, gpu, dtype=DTYPES[1]):
    pytest.importorskip("triton")
    from harness.compiler import compiling_for

    with compiling_for(gpu) as kernels:
        outputs = list(problem.run(problem.inputs(CPU, dtype), "triton").values())
        torch.autograd.backward(outputs, [torch.empty_like(out) for out in outputs])
    return kernels


@COMPILES
@pytest.mark.oldest
@pytest.mark.parametrize(
    "gpu", ["sm_90", *(pytest.param(n, marks=pytest.mark.exhaustive) for n in ("sm_80", "sm_89", "sm_100", "gfx942"))]
)
@pytest.mark.parametrize(
    "problem",
    [
        Rope("Llama", heads=32, kv_heads=8),
        Rope("Qwen3", heads=16, kv_heads=8, size=128, norm=True, table_dtype=torch.float32),
        Rope("Gemma 3", heads=4, size=256, norm=True, shift=1.0),
    ],
    ids=name_of,
)
def test_the_gpu_code_has_wide_loads_and_no_spills(problem, gpu):
    kernels = compiled(problem, gpu)
    from harness.compiler import inspect_code

    assert [kernel.name for kernel in kernels] == ["rope_forward", "rope_backward"]
    assert [(code.spilled, code.wide_loads) for code in map(inspect_code, kernels)] == [(0, True)] * 2


@COMPILES
def test_no_length_and_no_frozen_input_causes_a_compilation():
    problems = [Rope("", batch=b, length=n, own_positions=b == 3) for b in (1, 3) for n in (1, 16, 37)]
    assert len({kernel.hash for p in (*problems, Rope("", frozen=("k",))) for kernel in compiled(p, "sm_90")}) == 2
