"""No state outlives its pass or leaks between threads, and no cost grows with a model's history."""

import contextlib
import copy
import gc
import os
import signal
import sys
import threading
import weakref
from concurrent.futures import Future, wait

import pytest
import torch
from harness import families
from harness.families import base, batch, stirred
from harness.interrupts import at_place, ctrl_c, places

import peft_kernels as pk

pytestmark = pytest.mark.oldest
DEADLOCK = 10  # seconds, after which a thread will never end
CHANCE = 0.05  # for a thread to run into another's work; if it is too slow for that, the test passes all the same
CLOSE = {"rtol": 0, "atol": 3e-5}


def started(function, *args):
    """In a daemon, so that a deadlock fails its test and does not hang the run."""
    future = Future()

    def run():
        try:
            future.set_result(function(*args))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


class Gate:
    """Holds the first thread that calls it."""

    def __init__(self):
        self.reached, self.opened = threading.Event(), threading.Event()

    def __call__(self, *_):
        if not self.reached.is_set():
            self.reached.set()
            assert self.opened.wait(DEADLOCK)


def serving(family="llama", **adapters):
    """The last adapter is the active one."""
    torch.manual_seed(0)
    model = base(family, num_hidden_layers=1) if family in ("llama", "bert") else base(family)
    for name, method in adapters.items():
        stirred(pk.adapt(model, method, name=name), 0.3)
    return model.eval()


def logits(model):
    ids = torch.arange(3, 15).view(2, 6)
    mask = torch.tensor([[1] * 6, [1] * 4 + [0] * 2])
    return families.real_logits(model, {"input_ids": ids, "attention_mask": mask}).detach()


def generated(model, between=lambda: None):
    def processor(ids, scores):
        between()
        return scores

    options = {"max_new_tokens": 3, "min_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    return torch.stack(model.generate(torch.tensor([[5, 9, 7]]), logits_processor=[processor], **options).logits)


def trained(model):
    model.train()(**batch(model.config.model_type)).loss.backward()


def alike(found, expected):
    return found.shape == expected.shape and torch.allclose(found, expected, **CLOSE)


LORA, MAM = pk.LoRA(2), pk.MAM(3, 4, 2.0, 8)
CALLS = {"forward": logits, "generate": generated, "checkpointed step": trained}


def assert_no_fault(fault_at, found):
    """Each place gets a thread of its own, so that what it leaves there reaches no other test."""
    faults = {}
    for place in found:
        future = started(fault_at, place)
        faults[place] = future.result() if wait([future], DEADLOCK).done else "a deadlock"
    report = "\n".join(f"{place}: {fault}" for place, fault in faults.items() if fault)
    assert not report, report


def spread(found, count):
    return found[:: -(-len(found) // count)]


CHOICES = {
    "here and there": lambda found: spread(found, 8),
    "as it begins and ends": lambda found: found[:16] + found[-16:],  # where it takes and gives back what it holds
    "at many places": lambda found: spread(found, 60),
}


@pytest.mark.parametrize(
    "choice", [pytest.param(name, marks=[pytest.mark.exhaustive] * (name != "here and there")) for name in CHOICES]
)
@pytest.mark.parametrize("call", CALLS)
def test_ctrl_c_in_a_call_changes_no_later_call(call, choice):
    original, other = serving(a=LORA, b=MAM), serving("bert", c=pk.Pfeiffer(4))
    if call == "checkpointed step":
        original.gradient_checkpointing_enable()
    expected = {name: logits(pk.set_adapter(original, name)) for name in "ab"}
    others = logits(other)

    def fault_at(place):
        model = copy.deepcopy(original)
        logits(model)
        kept = ctrl_c(place, CALLS[call], model)  # a notebook keeps the traceback, and all its frames
        if not (alike(logits(model), expected["b"]) and alike(logits(other), others)):
            return "other results"
        if not wait([started(pk.set_adapter, model, "a")], DEADLOCK / 5).done:
            return "the lock is still held"
        return None if alike(logits(model), expected["a"]) else f"the old adapter stays, after {kept!r}"

    found = CHOICES[choice](places(CALLS[call], original))
    assert len(found) > 4
    assert_no_fault(fault_at, found)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    pk.save(serving(new=pk.Houlsby(4)), folder := tmp_path_factory.mktemp("adapter"))
    return folder


CHANGES = {  # the adapters that the model has, and the change
    "save": ({"a": LORA}, lambda model, folder: pk.save(model, folder / "copy")),
    "save another": ({"a": MAM, "b": LORA}, lambda model, folder: pk.save(model, folder / "copy", "a")),
    "load": ({"a": LORA}, lambda model, folder: pk.load(model, folder, "new")),
    "switch": ({"a": LORA, "b": LORA}, lambda model, folder: pk.set_adapter(model, "a")),
    "switch to a prompt": ({"a": pk.Prompt(2), "b": MAM}, lambda model, folder: pk.set_adapter(model, "a")),
    "remove the active": ({"a": LORA, "b": MAM}, lambda model, folder: pk.remove_adapter(model, "b")),
    "remove the last": ({"a": MAM}, lambda model, folder: pk.remove_adapter(model, "a")),
    "merge": ({"a": LORA}, lambda model, folder: pk.merge(model)),
    "load the first": ({}, lambda model, folder: pk.load(model, folder, "new")),
}


def before_and_after(change, folder, request):
    """A model, the places in its change, and the request's answers on either side of that."""
    original = serving(**CHANGES[change][0]) if CHANGES[change][0] else pk.fuse(serving())
    found = places(CHANGES[change][1], changed := copy.deepcopy(original), folder)
    return original, found, (request(original), request(changed))


@pytest.mark.sample(1)
@pytest.mark.parametrize("change", CHANGES)
def test_ctrl_c_in_a_change_leaves_the_old_model_or_the_new(change, folder, request):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a job in the background ignores it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    original, found, answers = before_and_after(change, folder, logits)

    def fault_at(place):
        pressed.append(ctrl_c(place, CHANGES[change][1], model := copy.deepcopy(original), folder))
        try:
            answer = logits(model)
        except Exception as error:
            return repr(error)
        return None if any(alike(answer, each) for each in answers) else "other results"

    pressed = []
    assert not {place: fault for place in spread(found, 16) if (fault := fault_at(place))}
    assert any(pressed)


@pytest.mark.sample(3)
@pytest.mark.parametrize("request_", ["forward", "generate"])
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_alters_no_running_request(change, request_, folder):
    model, _, (before, after) = before_and_after(change, folder, CALLS[request_])
    gate = Gate()
    if request_ == "forward":
        model.get_input_embeddings().register_forward_hook(gate)
    running = started(logits, model) if request_ == "forward" else started(generated, model, gate)
    assert gate.reached.wait(DEADLOCK)
    wait([changing := started(CHANGES[change][1], model, folder)], CHANCE)
    gate.opened.set()
    torch.testing.assert_close(running.result(DEADLOCK), before, **CLOSE)
    changing.result(DEADLOCK)
    torch.testing.assert_close(CALLS[request_](model), after, **CLOSE)


@pytest.mark.sample(1)
@pytest.mark.parametrize("request_", ["forward", "generate"])
@pytest.mark.parametrize("change", CHANGES)
def test_a_request_that_arrives_during_a_change_gets_the_old_model_or_the_new(change, request_, folder):
    original, found, answers = before_and_after(change, folder, CALLS[request_])

    def fault_at(place):
        model, gate = copy.deepcopy(original), Gate()
        changing = started(at_place, place, gate, CHANGES[change][1], model, folder)
        changing.add_done_callback(lambda _, gate=gate: gate.reached.set())  # a cache can spare it that place
        assert gate.reached.wait(DEADLOCK)
        wait([request := started(CALLS[request_], model)], CHANCE)
        gate.opened.set()
        changing.result(DEADLOCK)
        if error := request.exception(DEADLOCK):
            return repr(error)
        return None if any(alike(request.result(), each) for each in answers) else "other results"

    assert_no_fault(fault_at, spread(found, 12))


def test_a_request_does_not_wait_for_another_or_for_the_disk(folder, monkeypatch):
    model, gate, disk = serving(a=MAM, b=LORA), Gate(), Gate()
    expected, replace = logits(model), os.replace
    monkeypatch.setattr(os, "replace", lambda *args: (disk(), replace(*args))[1])
    saving = started(pk.save, model, folder / "slow", "a")
    assert disk.reached.wait(DEADLOCK)
    running = started(generated, model, gate)
    assert gate.reached.wait(DEADLOCK)
    torch.testing.assert_close(started(logits, model).result(DEADLOCK / 2), expected, **CLOSE)
    gate.opened.set(), disk.opened.set()
    running.result(DEADLOCK), saving.result(DEADLOCK)


def test_two_requests_that_both_save_from_a_callback_end_unchanged(tmp_path):
    model, barrier = serving(a=MAM, b=LORA), threading.Barrier(2, timeout=DEADLOCK)
    expected = generated(model)

    def request(name):
        once = [lambda: (barrier.wait(), pk.save(model, tmp_path / name, "a"))]
        return generated(model, lambda: once and once.pop()())

    for running in [started(request, name) for name in "xy"]:
        torch.testing.assert_close(running.result(DEADLOCK), expected, **CLOSE)


def test_a_request_that_saves_is_not_overtaken_by_a_waiting_switch(tmp_path):
    model, gate = serving(a=LORA, b=LORA), Gate()
    expected = generated(model)
    running = started(generated, model, lambda: (gate(), pk.save(model, tmp_path, "a")))
    assert gate.reached.wait(DEADLOCK)
    wait([switching := started(pk.set_adapter, model, "a")], CHANCE)
    gate.opened.set()
    switching.result(DEADLOCK)
    torch.testing.assert_close(running.result(DEADLOCK), expected, **CLOSE)


def test_a_switch_between_forward_and_backward_changes_no_gradient():
    original, inputs = serving(a=pk.Prompt(2), b=MAM).train(), batch()
    original.gradient_checkpointing_enable()
    model, expected = copy.deepcopy(original), families.results(original, inputs)
    loss = model(**inputs).loss
    started(pk.set_adapter, model, "a").result(DEADLOCK)
    loss.backward()
    found = {name: model.get_parameter(name).grad for name in expected if name != "loss"}
    families.assert_alike({"loss": loss.detach()} | found, expected)


METHODS = {
    "LoRA": LORA,
    "MAM": MAM,
    "prefix": pk.Prefix(3, hidden=None),
    "prompt": pk.Prompt(2),
    "Houlsby": pk.Houlsby(4),
    "Pfeiffer": pk.Pfeiffer(4),
    "parallel": pk.ParallelAdapter(4),
    "sequential": pk.SequentialAdapter(4),
    "head adapter": pk.MultiHeadAdapter(3),
    "BitFit": pk.BitFit(),
    "HyperGrid": pk.HyperGrid("L2", 4, 6),
}
MAKERS = {name: lambda family, method=method: pk.adapt(base(family), method) for name, method in METHODS.items()}
MAKERS |= {
    "fuse": lambda family: pk.fuse(base(family)),
    "fuse peft": lambda family: pk.fuse(families.with_lora(family)),
    "fuse peft's prefix": lambda family: pk.fuse(families.with_prefix(family)),
    "fused loss": lambda family: pk.adapt(base(family), LORA, fused_loss=family != "bert"),
    "two adapters": lambda family: pk.set_adapter(serving(family, a=LORA, b=MAM), "a"),
    "a copy": lambda family: copy.deepcopy(pk.adapt(base(family), MAM)),
}


@contextlib.contextmanager
def no_collection():
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def weights_left_by(kind, family, use):
    model = MAKERS[kind](family)
    if use == "checkpointing":
        model.gradient_checkpointing_enable()
    for _ in range(0 if use == "none" else 2):
        model.train()(**batch(family)).loss.backward()
    weights = {name: weakref.ref(parameter) for name, parameter in model.named_parameters()}
    del model
    return [name for name, weight in weights.items() if weight() is not None]


@pytest.mark.sample(3)
@pytest.mark.parametrize(
    ("kind", "family", "use"),
    [
        (kind, family, use)
        for kind in MAKERS
        for family, use in [("bert", "none"), ("bert", "steps"), ("t5", "steps"), ("t5", "checkpointing")]
        if (kind, use) != ("fuse peft's prefix", "checkpointing")  # peft has no such training
    ],
)
def test_del_frees_the_weights_at_once(kind, family, use):
    weights_left_by(kind, family, use)  # torch's lazy imports leave cycles that hold the frames of a first call
    with no_collection():
        assert weights_left_by(kind, family, use) == []


@pytest.mark.sample(1)
@pytest.mark.parametrize("method", ["LoRA", "MAM", "prompt"])
def test_methods_of_a_temporary_model_work(method, tmp_path):
    def model():
        return serving(a=METHODS[method])

    ids, kept = torch.tensor([[5, 9, 7]]), model()
    with no_collection():
        tokens = model().generate(ids, max_new_tokens=4)
        found = model()(ids).logits
        model().save_pretrained(tmp_path)
    assert torch.equal(tokens, kept.generate(ids, max_new_tokens=4))
    torch.testing.assert_close(found, kept(ids).logits, **CLOSE)
    torch.testing.assert_close(logits(pk.load(serving(), tmp_path)), logits(kept), **CLOSE)


def calls_in(function, *args):
    count = 0

    def counter(frame, event, _):
        nonlocal count
        count += event == "call"

    with no_collection():
        sys.setprofile(counter)
        try:
            function(*args)
        finally:
            sys.setprofile(None)
    return count


@pytest.mark.sample(1)
@pytest.mark.parametrize("method", ["LoRA", "MAM", "prompt", "Houlsby"])
@pytest.mark.parametrize("family", ["bert", "llama"])
def test_work_does_not_grow_with_the_number_of_adapters(family, method, tmp_path):
    pk.save(serving(family, a=METHODS[method]), tmp_path)
    model, inputs, counts = serving(family), batch(family), []
    for index in range(24):
        work = {"load": calls_in(pk.load, model, tmp_path, f"a{index}")}
        model(**inputs)
        work["set_adapter"] = calls_in(pk.set_adapter, model, "a0")
        model(**inputs)
        counts.append(work | {"forward": calls_in(lambda: model(**inputs))})
    grown = {name: (few, counts[-1][name]) for name, few in counts[3].items() if counts[-1][name] > 1.05 * few}
    assert grown == {}
