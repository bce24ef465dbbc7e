"""After any sequence of changes, a model computes what a plain one does with the active LoRA merged in by hand."""

import copy
import itertools
import tempfile
from typing import NamedTuple

import pytest
import torch
from harness import families
from harness.interrupts import ctrl_c, places
from harness.pairs import traces
from harness.state import pickled, trainable
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import peft_kernels as pk

pytestmark = [pytest.mark.on("cpu"), pytest.mark.oldest]
SITES = ("attention", "ffn", "all")


class Adapter(NamedTuple):
    changes: dict  # what it adds to the base's weights
    head: dict


def trained_adapter(model, name, number):
    """Adds one to the model, with weights and a task head of its own."""
    before, scale = set(model.parameters()), 1.0 + number % 2
    pk.adapt(model, pk.LoRA(2 + number % 3, scale, site=SITES[number // 3 % 3]), name=name)
    changes, head = {}, {}
    for key, parameter in trainable(model).items():
        if key.startswith("classifier.") and "spare" not in key:
            head[key] = parameter.data.normal_(0, 0.3).clone()
        elif parameter not in before and f".lora.{name}." in key:
            parameter.data.normal_(0, 0.1)
    for path, module in model.named_modules():
        if path.endswith(f".lora.{name}"):
            changes[path.removesuffix(f"lora.{name}") + "weight"] = scale * (module.up @ module.down).detach()
    return Adapter(changes, head)


class History:
    """Each action does nothing where the model's state does not allow it."""

    def __init__(self, family):
        torch.manual_seed(0)
        self.base, self.inputs = families.base(family).eval(), families.batch(family)
        self.model, self.adapters, self.active, self.fused = copy.deepcopy(self.base), {}, None, False
        self.names = (f"a{index}" for index in itertools.count())

    def plain(self):
        model, adapter = copy.deepcopy(self.base), self.adapters.get(self.active, Adapter({}, {}))
        state = model.state_dict()
        model.load_state_dict(state | {key: state[key] + more for key, more in adapter.changes.items()} | adapter.head)
        return model

    def choose(self, number):
        return list(self.adapters)[number % len(self.adapters)]

    def fuse(self, number):
        pk.fuse(self.model, unpad=number % 4 > 0)
        self.fused = True

    def unfuse(self, number):
        pk.unfuse(self.model)
        self.fused = False

    def adapt(self, number):
        self.active = next(self.names)
        self.adapters[self.active] = trained_adapter(self.model, self.active, number)

    def load(self, number):
        self.active, trained = next(self.names), copy.deepcopy(self.base)
        self.adapters[self.active] = trained_adapter(trained, "saved", number)
        with tempfile.TemporaryDirectory() as folder:
            pk.save(trained, folder)
            pk.load(self.model, folder, self.active, check_base=False)  # a merge by hand rounds differently

    def save_and_load(self, number):
        if self.adapters:
            saved, self.active = self.choose(number), next(self.names)
            with tempfile.TemporaryDirectory() as folder:
                pk.save(self.model, folder, saved)
                pk.load(self.model, folder, self.active)
            self.adapters[self.active] = self.adapters[saved]

    def switch(self, number):
        if self.adapters:
            self.active = self.choose(number)
            pk.set_adapter(self.model, self.active)

    def remove(self, number):
        if self.adapters:
            pk.remove_adapter(self.model, name := self.choose(number))
            del self.adapters[name]
            self.active = self.active if self.active in self.adapters else next(iter(self.adapters), None)
            self.fused = self.fused and bool(self.adapters)

    def merge(self, number):
        if self.adapters:
            for name in set(self.adapters) - {self.active}:
                pk.remove_adapter(self.model, name)
            pk.merge(self.model)
            self.base, self.adapters, self.active, self.fused = self.plain(), {}, None, False

    def copy(self, number):
        self.model = (pickled if number % 2 else copy.deepcopy)(self.model)

    def interrupt(self, number):
        if self.fused or self.adapters:
            found = places(lambda: self.model(**self.inputs))
            ctrl_c(found[number * len(found) // 100], lambda: self.model(**self.inputs))

    def check(self):
        plain = self.plain()
        assert pk.list_adapters(self.model) == list(self.adapters)
        if not (self.fused or self.adapters):
            left = traces(self.model)
            left[""][1][:] = [name for name in left[""][1] if name != "changed_weights"]  # it has a test of its own
            assert left == traces(plain)
            assert list(self.model.state_dict()) == list(plain.state_dict()) == list(trainable(self.model))
        found, expected = (self.results(model) for model in (self.model, plain))
        families.assert_alike(found, expected)

    def results(self, model):
        inputs = dict(self.inputs)
        embeds = model.get_input_embeddings()(inputs.pop("input_ids")).detach().requires_grad_()
        output = model(inputs_embeds=embeds, **inputs)
        [gradient] = torch.autograd.grad(output.loss, embeds)
        return {"loss": output.loss, "logits": families.real(output.logits, inputs), "gradient": gradient}


ACTIONS = ("adapt", "load", "fuse", "switch", "interrupt", "remove", "copy", "merge", "unfuse", "save_and_load")
STEPS = st.lists(st.tuples(st.sampled_from(ACTIONS), st.integers(0, 99)), min_size=6, max_size=12)


@pytest.mark.parametrize("examples", [4, pytest.param(40, marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("family", ["llama", "roberta"])
def test_any_sequence_of_changes(target, family, examples):
    @settings(max_examples=examples, phases=[Phase.generate])  # shrinking takes minutes
    @given(STEPS)
    def run(steps):
        history = History(family)
        for action, number in steps:
            getattr(history, action)(number)
            history.check()

    run()


def test_a_full_merge_leaves_only_the_names_of_the_weights_that_it_changed(target):
    history = History("llama")
    history.adapt(0)
    history.check()
    history.merge(0)
    assert set(vars(history.model)) == {*vars(history.base), "changed_weights"}  # a later adapter saves them
