"""What `merge` folds, what it leaves, and what it refuses."""

import copy

import pytest
import torch
import transformers as hf
from harness import families
from harness.families import FAMILIES, batch, real_logits, stirred
from harness.state import snapshot, trainable

import peft_kernels as pk

pytestmark = pytest.mark.oldest


def close(model, inputs, expected):
    torch.testing.assert_close(real_logits(model, inputs), expected, rtol=0, atol=3e-5)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("family", FAMILIES)
def test_lora_and_bitfit_leave_a_plain_model(family, tmp_path):
    """GPT-2 has square and oblong Conv1D matrices."""
    base, inputs = families.base(family).eval(), batch(family)
    biases = [pk.BitFit()] if any(name.endswith(".bias") for name, _ in base.named_parameters()) else []
    model = pk.adapt(copy.deepcopy(base), pk.LoRA(2), pk.LoRA(3, "learned", site="ffn"), *biases)
    expected = real_logits(stirred(model), inputs)
    assert pk.merge(model) is model
    base.changed_weights = model.changed_weights
    assert (snapshot(model), repr(model)) == (snapshot(base), repr(base))
    model.save_pretrained(tmp_path)
    close(type(model).from_pretrained(tmp_path, attn_implementation=base.config._attn_implementation), inputs, expected)


@pytest.mark.parametrize("family", ["bart", "t5", "roberta"])
def test_a_prefixs_network_becomes_vectors_and_the_rest_is_named(family, tmp_path):
    base, inputs = families.base(family), batch(family)
    grid = pk.HyperGrid("LG", 4, 6, train_backbone=False)
    model = stirred(pk.adapt(copy.deepcopy(base), pk.MAM(3, 4, 2.0, 8), pk.LoRA(2, site="all"), grid)).eval()
    expected = model(**inputs).logits
    with pytest.warns(
        UserWarning, match=r"prefix l=3 .*parallel adapter r=4.*LoRA r=2 s=2.0 \(HyperGrid would gate it"
    ):
        pk.merge(model)
    close(model, inputs, expected)
    assert not any(".mlp." in name for name in trainable(model))
    assert all(hasattr(module, "lora") == hasattr(module, "hypergrid") for module in model.modules())
    pk.save(model, tmp_path)
    close(pk.load(base, tmp_path), inputs, expected)


def test_an_adapter_on_a_merged_model_saves_the_folded_weights(tmp_path):
    base, inputs = families.base(), batch()
    model = pk.merge(stirred(pk.adapt(copy.deepcopy(base), pk.LoRA(2))))
    pk.save(stirred(pk.adapt(model, pk.LoRA(2, site="ffn"))), tmp_path)
    assert not (tmp_path / "adapter_config.json").exists()
    close(pk.load(base, tmp_path), inputs, real_logits(model, inputs))


def test_a_tied_weight_and_a_bias_that_the_model_lacks_stay():
    model = pk.adapt(families.base(tie_word_embeddings=True), pk.LoRA(2, targets=["lm_head", "o_proj"]), pk.BitFit())
    expected = real_logits(stirred(model), inputs := batch())
    with pytest.warns(UserWarning, match=r"tied to another, at lm_head\); BitFit \(the model has no biases"):
        pk.merge(model)
    close(model, inputs, expected)


def test_a_half_precision_model_is_all_half_again():
    model = pk.merge(stirred(pk.adapt(families.base("bert").bfloat16(), pk.LoRA(2))))
    assert (
        {parameter.dtype for parameter in model.parameters()}
        == {model(**batch("bert")).logits.dtype}
        == {torch.bfloat16}
    )


def test_a_quantised_base_trains_saves_and_is_not_rounded_into(tmp_path):
    families.base(hidden_size=64, intermediate_size=64).save_pretrained(tmp_path / "base")
    four_bits = hf.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "base", quantization_config=four_bits, device_map="cpu")
    inputs = batch()
    pk.adapt(model.train(), pk.LoRA(2, site="all"), pk.MAM(3, 4, 2.0, 8))
    arguments = hf.TrainingArguments(tmp_path, learning_rate=0.01, max_steps=2, use_cpu=True, save_strategy="no")
    hf.Trainer(model, arguments, train_dataset=[{name: t[0] for name, t in inputs.items()}]).train()
    assert all(parameter.any() for parameter in trainable(model).values())
    before = snapshot(model)
    with pytest.raises(ValueError, match=r"q_proj is quantised.*merge it into the model in full precision"):
        pk.merge(model)
    assert snapshot(model) == before
    pk.save(model, tmp_path / "adapter")
    assert pk.explain(pk.load(hf.AutoModelForCausalLM.from_pretrained(tmp_path / "base"), tmp_path / "adapter")).adapter
