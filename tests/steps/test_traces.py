"""A trace does just what the launchers did, and is used only where it can."""

import copy
import gc
import weakref

import pytest
import torch
from harness.families import base, batch, results, stirred, with_lora

import peft_kernels as pk
from peft_kernels.backends import native, tracing
from peft_kernels.ops import traced
from peft_kernels.ops.blocks import steps

pytestmark = pytest.mark.oldest
ONCE = pytest.mark.on("cpu", "gpu", "interpreter")
HALF = torch.bfloat16


@pytest.fixture(autouse=True)
def _at_the_second_call(monkeypatch):
    monkeypatch.setattr(tracing, "REPEATS", 2)


def assert_traces_repeat(step, monkeypatch):
    """`step(seed)` gives the very same values by its traces, on inputs other than those that they were made with."""

    def seeded(seed):
        torch.manual_seed(seed)
        return step(seed)

    with monkeypatch.context() as patch:
        patch.setattr(tracing.thread, "paused", True)
        expected = [seeded(seed) for seed in (0, 1)][-1]  # the first step finds which norms join a residual add
    for _ in range(3):  # two layers may share a key, and then its count
        seeded(0)
    assert tracing.seen and all(own.traces for own in tracing.seen.values())
    monkeypatch.setattr(steps.Steps, "__init__", None)
    torch.testing.assert_close(seeded(1), expected, rtol=0, atol=0)


METHODS = {
    "LoRA": (pk.LoRA(4, dropout=0.1, site="all"),),
    "MAM": (pk.LoRA(3), pk.MAM(3, 5, 2.0, None, dropout=0.1)),
}


@ONCE
@pytest.mark.sample(8, interpreter=1)
@pytest.mark.usefixtures("poisoned_memory")
@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable`")
@pytest.mark.parametrize("mode", ["float32", "float32 adapters", "autocast", "checkpointing", "no padding"])
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("family", ["bert", "llama", "gemma3_text"])
def test_a_traced_step_gives_the_same_bits(target, monkeypatch, family, method, mode):
    options = {"hidden_dropout_prob": 0.1} if family == "bert" else {}
    options |= (
        {"layer_types": ["sliding_attention", "full_attention", "sliding_attention"]} if "gemma" in family else {}
    )
    model = base(family, num_hidden_layers=3, use_cache=False, **options).to(target.device)
    model = stirred(pk.adapt(model.to(HALF) if mode == "float32 adapters" else model, *METHODS[method])).train()
    if mode == "checkpointing":
        model.gradient_checkpointing_enable()

    def step(seed):
        lengths = (7, 7) if mode == "no padding" else ((9, 4, 6), (5, 9, 5))[seed]
        with torch.autocast(target.device.type, HALF, enabled=mode == "autocast"):
            return results(model, batch(family, target.device, lengths))

    assert_traces_repeat(step, monkeypatch)


@ONCE
@pytest.mark.parametrize("method", [pk.LoRA(4, site="all"), pk.ParallelAdapter(5, 2.0)], ids=str)
def test_a_traced_mixed_batch_follows_its_rows_adapters(target, monkeypatch, method):
    model = base().to(target.device)
    for name in "ab":
        pk.adapt(model, method, name=name)
    model, ids = stirred(model).eval(), torch.randint(3, 50, (3, 2), device=target.device)

    @torch.no_grad()
    def step(seed):
        return model(input_ids=ids, adapter_names=(["a", "b", "a"], ["b", "__base__", "a"])[seed]).logits

    assert_traces_repeat(step, monkeypatch)


@pytest.mark.on("cpu", "gpu")
def test_another_model_of_the_same_shapes_runs_with_its_own_weights(target):
    second, inputs = pk.fuse(with_lora("llama").to(target.device)), batch("llama", target.device)
    first = copy.deepcopy(second)
    for parameter in second.parameters():
        parameter.data.mul_(1.5)
    expected = results(second, inputs)
    for _ in range(3):
        results(first, inputs)
    torch.testing.assert_close(results(second, inputs), expected, rtol=0, atol=0)
    weights = [weakref.ref(parameter) for parameter in first.get_base_model().model.layers.parameters()]
    del first
    gc.collect()
    assert all(weight() is None for weight in weights)


def counted(function, aligned=False):
    """And a list with an item for each call that no trace took."""
    calls = []
    return lambda *tensors: tracing.run("key", lambda *own: calls.append(1) or function(*own), tensors, aligned), calls


def by_layout(a, b, c):
    return (a.sum(0) * a.stride(0) * a.itemsize + (b is a) + (0 if c is None else c.sum()) + b.shape[0],)


X, Y = torch.arange(16.0).view(4, 4), torch.ones(4, 4)
UNLIKE = {
    "a shape": (X, Y[:3], None),
    "strides": (X.T, Y, None),
    "a dtype": (X.double(), Y, None),
    "one tensor twice": (X, X, None),
    "one more tensor": (X, Y, Y + 1),
    "an address": (torch.arange(17.0)[1:].view(4, 4), Y, None),
}


@pytest.mark.parametrize("change", UNLIKE)
@pytest.mark.parametrize("back", [False, True])
def test_other_tensors_do_not_get_a_trace(change, back):
    (run, calls), (first, second) = counted(by_layout, True), ((X, Y, None), UNLIKE[change])[:: -1 if back else 1]
    for _ in range(4):
        run(*first)
    assert len(calls) == (4 if back and change == "an address" else 2)
    calls.clear()
    torch.testing.assert_close(run(*second), by_layout(*second))
    assert calls


@pytest.mark.parametrize(
    "function",
    [lambda x: (x * x.sum().item(),), lambda x: (x + Y,), lambda x: (tracing.give_up() or -x,)],
    ids=["reading a value", "a tensor from outside", "giving up"],
)
def test_what_a_trace_could_not_repeat_is_not_traced(function):
    run, calls = counted(function)
    for factor in range(5):
        torch.testing.assert_close(run(X * factor), function(X * factor))
    assert len(calls) == 5


def test_a_trace_lets_go_of_a_tensor_after_its_last_use():
    alive = []

    def look(tensor):
        alive.append([weakref.ref(tensor), [own[0]() is not None for own in alive[-1:]]])

    def function(x):
        for _ in range(2):
            x = x + 1
            if tracing.thread.recorder is not None:
                with tracing.thread.recorder.launching(look, x):
                    pass
        return (x,)

    run, _ = counted(function)
    for _ in range(3):
        run(X)
    assert alive[1][1] == [False]


@pytest.mark.may_launch_nothing
@pytest.mark.on("cpu")
def test_the_threads_and_the_instruction_set_have_their_own_traces(target, threads, monkeypatch):
    def function(x):
        return (x + torch.get_num_threads() + len(native.instruction_set()),)

    for count, name in ((1, target.name), (2, target.name), (2, "portable")):
        threads(count)
        monkeypatch.setenv(native.ISA_VARIABLE, name)
        for _ in range(3):
            torch.testing.assert_close(traced.run("cpu", "key", function, (X,)), function(X))
