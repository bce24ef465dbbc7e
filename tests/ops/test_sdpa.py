"""Where no kernel can run, as on a T4, `auto` takes SDPA and PyTorch's own dropout."""

from dataclasses import replace
from unittest import mock

import pytest
import torch
from harness.families import assert_alike, base, batch, results, stirred
from harness.judge import name_of

import peft_kernels as pk
from peft_kernels.backends import choice, trust
from peft_kernels.bench.timing import saved_for_backward
from peft_kernels.check import cases
from peft_kernels.check.compare import evaluate
from peft_kernels.check.problems import Attention, Lora, LowRank
from peft_kernels.ops.prefix_attention import reference

pytestmark = [
    pytest.mark.on("cpu", "gpu"),
    pytest.mark.may_launch_nothing,
    pytest.mark.filterwarnings("ignore::peft_kernels.FallbackWarning"),
]
EMPTY = Attention("no queries", queries=0, keys=5), Attention("one empty sequence", packed=(0,), packed_keys=(3,))
ATTENTIONS = [replace(p, dropout=0.0, route=None) for p in (*cases.SMALL, *EMPTY) if isinstance(p, Attention)]


@pytest.fixture(params=["an old GPU"])
def no_kernel(request, target, monkeypatch):
    if request.param == "an old GPU":
        monkeypatch.setattr(choice, "_capability_fault", lambda device: "this GPU has 7.5")
    else:
        monkeypatch.setattr(trust, "CHECKED_DEVICES", (target.device.type,))
        monkeypatch.setattr(trust, "verdicts", {})
        monkeypatch.setattr(trust, "probe", lambda kernel, *_: "wrong" if "attention" in kernel else None)
    with pk.use_backend("auto"):
        yield target
    assert not [name for name in target.launched if "attention" in name]


@pytest.mark.parametrize("problem", ATTENTIONS, ids=name_of)
def test_it_computes_what_the_reference_does(no_kernel, problem):
    inputs = problem.inputs(no_kernel.device, torch.float32)
    with mock.patch.object(reference, "prefix_attention", wraps=reference.prefix_attention) as formula:
        found = evaluate(problem.run, inputs, "auto", torch.float32)
    assert formula.called == bool(problem.softcap or 0 in problem.sizes)
    torch.testing.assert_close(found, evaluate(problem.run, inputs, "reference", torch.float32), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("no_kernel", ["an old GPU", "a failed check"], indirect=True)
@pytest.mark.parametrize("shape", [{"packed": (60,) * 16}, {"batch": 1, "queries": 960}], ids=["packed", "one row"])
def test_no_score_is_kept_for_every_pair_of_tokens(no_kernel, shape):
    problem = Attention("", heads=4, kv_heads=2, size=16, causal=True, **shape)
    with saved_for_backward() as saved:
        problem.run(problem.inputs(no_kernel.device, torch.float16), "auto")
    assert sum(saved.values()) < 960 * 960


@pytest.mark.parametrize("no_kernel", ["an old GPU", "a failed check"], indirect=True)
@pytest.mark.parametrize("family", ["roberta", "llama", "t5"])
def test_a_model_trains_on_it(no_kernel, family):
    model = stirred(pk.adapt(base(family), pk.MAM(3, 4, 2.0, 8), pk.LoRA(2))).to(no_kernel.device)
    with mock.patch.object(reference, "prefix_attention", side_effect=AssertionError):
        found = results(model, inputs := batch(family, no_kernel.device))
    assert "sdpa: this GPU has 7.5" in str(pk.explain(model)) or "failed its first check" in str(pk.explain(model))
    with pk.use_backend("reference"):
        assert_alike(found, results(model, inputs))


@pytest.mark.parametrize(
    "problem",
    [Attention("", dropout=0.5), LowRank("", dropout=0.5, residual=None, biases=False), Lora("", dropouts=(0.5,))],
    ids=name_of,
)
def test_dropout_is_pytorchs_own_and_keeps_the_mean(no_kernel, problem):
    inputs = problem.inputs(no_kernel.device, torch.float32)
    still = replace(problem, **{"dropouts": (0.0,)} if isinstance(problem, Lora) else {"dropout": 0.0})
    expected = still.run(inputs, "reference")["out"]
    with mock.patch.object(pk.backends.rng, "draws", side_effect=AssertionError), torch.no_grad():
        errors = torch.stack([problem.run(inputs, "auto")["out"] - expected for _ in range(100)])
    assert 0 < errors.mean(0).norm() < 0.15 * errors[0].norm()  # a tenth is expected


@pytest.mark.on("cpu")
def test_a_t4_gets_no_kernel(target, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 5))
    monkeypatch.setattr(choice, "_capability_fault", choice._capability_fault.__wrapped__)
    for no_cuda in (None, "it is no step of decoding"):
        chosen = choice.choose("auto", torch.device("cuda:0"), torch.float16, None, no_cuda)
        assert chosen == ("reference", "the kernels need compute capability 8.0, and this GPU has 7.5", True)
