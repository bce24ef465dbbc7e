"""`disable_adapter`: the base model's results under every method, for one thread."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers as hf
from harness import families
from harness.families import batch, real_logits, stirred

import peft_kernels as pk

pytestmark = pytest.mark.oldest
METHODS = {
    "mixable": (pk.MAM(3, 4, 2.0, 8), pk.LoRA(2, site="all"), pk.Houlsby(4, layers=0), pk.Pfeiffer(4, layers=1)),
    "others": (pk.Prompt(2), pk.BitFit(), pk.MultiHeadAdapter(3), pk.LoRA(2, dora=True)),
    "gated": (pk.HyperGrid("L2", 4, 6, tasks=2, train_backbone=False), pk.Prefix(2, None, gated=False)),
}


def assert_logits(model, inputs, expected):
    torch.testing.assert_close(real_logits(model, inputs), expected, rtol=0, atol=2e-5)


@pytest.mark.parametrize("methods", METHODS)
@pytest.mark.parametrize("family", ["bert", "llama", "gpt2", "t5", "vit", "whisper"])
def test_every_method_and_the_head_are_left_out(family, methods):
    base, inputs = families.base(family), batch(family)
    own = inputs | ({"task_ids": torch.tensor([1, 0, 1])} if methods == "gated" else {})
    model = stirred(pk.adapt(copy.deepcopy(base), *METHODS[methods]))
    adapted = real_logits(model, own)
    with pk.disable_adapter(model):
        assert_logits(model, inputs, real_logits(base, inputs))
        with ThreadPoolExecutor(1) as pool:
            assert torch.equal(pool.submit(real_logits, model, own).result(), adapted)
        if family in families.GENERATORS:
            prompt = {"input_ids": inputs["input_ids"][:1], "max_new_tokens": 4}
            assert torch.equal(model.generate(**prompt), base.generate(**prompt))
    assert torch.equal(real_logits(model, own), adapted)


def test_a_head_with_a_norm_is_the_bases():
    base = hf.BertForPreTraining(families.config("bert")).eval()
    model, ids = stirred(pk.adapt(copy.deepcopy(base), pk.LoRA(2))).eval(), torch.tensor([[5, 6, 7]])
    head = hf.BartForSequenceClassification(families.config("bart")).eval()
    head.classification_head.dropout = torch.nn.LayerNorm(32)
    other, ended = stirred(pk.adapt(copy.deepcopy(head), pk.LoRA(2))).eval(), torch.tensor([[5, 6, 2]])
    with pk.disable_adapter(torch.nn.ModuleList([model, other])):
        torch.testing.assert_close(model(ids).to_tuple(), base(ids).to_tuple())
        torch.testing.assert_close(other(ended).logits, head(ended).logits)


def test_blocks_nest_and_end_with_an_error_and_spare_other_models():
    base, inputs = families.base(), batch()
    model = stirred(pk.adapt(copy.deepcopy(base), pk.LoRA(2)))
    plain, adapted = real_logits(base, inputs), real_logits(model, inputs)
    with pytest.raises(ValueError, match="adapter_names is given inside disable_adapter"), pk.disable_adapter(model):
        twin = copy.deepcopy(model)
        with pk.disable_adapter(twin), pk.disable_adapter(model):
            assert_logits(twin, inputs, plain)
        assert_logits(twin, inputs, adapted)
        assert_logits(model, inputs, plain)
        model(**inputs, adapter_names=["default"] * 3)
    assert_logits(model, inputs, adapted)


def test_a_checkpointed_pass_is_replayed_with_its_own_adapter():
    model, inputs = stirred(pk.adapt(families.base(), pk.MAM(3, 4, 2.0, 8))), batch()
    model.gradient_checkpointing_enable()
    expected = families.results(model, inputs)
    model.zero_grad()
    loss = model(**inputs).loss
    with pk.disable_adapter(model):
        loss.backward()
    for name, parameter in families.trainable(model).items():
        assert torch.equal(parameter.grad, expected[name])


def test_a_compiled_model_follows():
    base, inputs = families.base(num_hidden_layers=1), batch()
    model = torch.compile(stirred(pk.adapt(copy.deepcopy(base), pk.LoRA(2))), backend="eager")
    adapted = real_logits(model, inputs)
    with pk.disable_adapter(model):
        assert_logits(model, inputs, real_logits(base, inputs))
    assert_logits(model, inputs, adapted)


def test_a_changed_base_and_a_plain_model_are_refused():
    unfrozen = pk.adapt(families.base(), pk.LoRA(2))
    unfrozen.model.norm.requires_grad_(True)
    for model, message in (
        (unfrozen, "changes model.norm.weight"),
        (pk.adapt(families.base("t5"), pk.HyperGrid("L2", 4, 6)), "changes the whole backbone"),
        (pk.fuse(families.base()), "nothing to disable"),
    ):
        with pytest.raises(ValueError, match=message):
            pk.disable_adapter(model).__enter__()
