"""Files of peft, in both directions, and of the adapters library."""

import copy
import json
import os
import shutil
from pathlib import Path

import peft
import pytest
import safetensors.torch
import torch
import transformers as hf
from harness import families
from harness.families import FAMILIES, batch, real_logits, stirred, with_lora
from harness.state import snapshot, trainable

import peft_kernels as pk

pytestmark = pytest.mark.oldest
ADAPTERS = Path(__file__).parent / "saved" / "adapters"


def assert_same_logits(first, second, inputs):
    torch.testing.assert_close(real_logits(first, inputs), real_logits(second, inputs), rtol=0, atol=2e-5)


def with_another_head(base):
    other = copy.deepcopy(base)
    for name, parameter in other.named_parameters():
        if "classifier" in name:
            parameter.data.normal_()
    return other


@pytest.mark.sample(4)
@pytest.mark.parametrize("family", FAMILIES)
def test_peft_loads_our_lora_and_we_load_pefts(family, tmp_path):
    base, inputs = families.base(family), batch(family)
    ours = stirred(pk.adapt(copy.deepcopy(base), pk.LoRA(4, dropout=0.1), pk.LoRA(2, 0.75, site="ffn", layers=0)))
    pk.save(ours, tmp_path / "ours")
    assert not (tmp_path / "ours" / "model.safetensors").exists()
    assert_same_logits(peft.PeftModel.from_pretrained(with_another_head(base), tmp_path / "ours"), ours, inputs)
    assert_same_logits(pk.load(with_another_head(base), tmp_path / "ours"), ours, inputs)

    theirs = with_lora(family, copy.deepcopy(base), modules_to_save=["classifier"] if family == "vit" else None)
    theirs.save_pretrained(tmp_path / "theirs")
    assert_same_logits(pk.load(with_another_head(base), tmp_path / "theirs"), theirs, inputs)


@pytest.mark.parametrize(
    "options",
    [
        {"use_rslora": True, "rank_pattern": {"q_proj": 3}, "alpha_pattern": {r"layers\.1\..*": 5}},
        {"target_modules": r".*\.[qv]_proj", "bias": "all"},
        {"target_modules": ["up_proj"], "layers_to_transform": 1, "modules_to_save": ["norm"]},
        {"target_modules": ["o_proj", "lm_head"]},
    ],
)
@pytest.mark.parametrize("safe", [True, False])
def test_pefts_options(options, safe, tmp_path):
    base = families.base("qwen2")
    theirs = with_lora("qwen2", copy.deepcopy(base), **options)
    theirs.save_pretrained(tmp_path, safe_serialization=safe)
    assert_same_logits(pk.load(base, tmp_path), theirs, batch())
    assert sum(map(torch.numel, trainable(base).values())) == theirs.get_nb_trainable_parameters()[0]


def test_pefts_biases_beside_a_head(tmp_path):
    base = families.base("bert")
    theirs = with_lora("bert", copy.deepcopy(base), bias="all")
    theirs.save_pretrained(tmp_path)
    assert_same_logits(pk.load(base, tmp_path), theirs, batch("bert"))


@pytest.mark.parametrize("whole", [["lm_head"], ["embed_tokens"], ["lm_head", "embed_tokens"]])
def test_a_tied_weight_that_peft_trained_apart_is_refused(whole, tmp_path):
    base = families.base(tie_word_embeddings=True)
    with_lora(model=copy.deepcopy(base), modules_to_save=whole).save_pretrained(tmp_path)
    with pytest.raises(pk.CheckpointError, match="the two are tied"):
        pk.load(base, tmp_path)


def test_a_tied_weight_that_peft_kept_tied_loads_and_saves_again(tmp_path):
    base, inputs = families.base(tie_word_embeddings=True), batch()
    theirs = with_lora(model=copy.deepcopy(base), modules_to_save=["embed_tokens"], ensure_weight_tying=True)
    theirs.save_pretrained(tmp_path / "theirs")
    pk.save(pk.load(copy.deepcopy(base), tmp_path / "theirs"), tmp_path / "ours")
    assert_same_logits(pk.load(base, tmp_path / "ours"), theirs, inputs)


def test_what_peft_saves_over_our_checkpoint_is_what_loads(tmp_path):
    base = families.base()
    pk.adapt(copy.deepcopy(base), pk.LoRA(2)).save_pretrained(tmp_path)
    theirs = stirred(peft.PeftModel.from_pretrained(copy.deepcopy(base), tmp_path, is_trainable=True))
    theirs.save_pretrained(tmp_path)
    assert_same_logits(pk.load(base, tmp_path), theirs, batch())


def test_a_learned_scale_loads_in_peft_and_still_learns_here(tmp_path):
    base = families.base()
    model = stirred(pk.adapt(copy.deepcopy(base), pk.LoRA(2, "learned")))
    pk.save(model, tmp_path)
    assert_same_logits(peft.PeftModel.from_pretrained(copy.deepcopy(base), tmp_path), model, batch())
    assert list(trainable(pk.load(base, tmp_path))) == list(trainable(model))


def test_a_lora_on_a_changed_base_is_ours_alone(tmp_path):
    model = pk.adapt(families.base(), pk.LoRA(2))
    pk.save(model, tmp_path)
    model.model.norm.requires_grad_(True)
    pk.save(model, tmp_path)
    assert json.loads((tmp_path / "peft_kernels.json").read_text())["files"] == ["model.safetensors"]
    assert not list(tmp_path.glob("adapter_*"))


def assert_refused(model, folder, message):
    before = snapshot(model)
    with pytest.raises(pk.CheckpointError, match=message):
        pk.load(model, folder)
    assert snapshot(model) == before


@pytest.mark.parametrize(
    ("make", "other", "message"),
    [
        (
            lambda: with_lora(alora_invocation_tokens=[3]),
            {},
            "alora_invocation_tokens=.3., which is not read; load it with peft",
        ),
        (lambda: with_lora(lora_bias=True), {}, "lora_bias=True"),
        (lambda: with_lora(init_lora_weights="pissa"), {}, "changes the base model"),
        (lambda: with_lora(target_modules=["embed_tokens"]), {}, "only a LoRA on linear layers"),
        (families.with_prefix, {}, "PREFIX_TUNING, and only its LoRA is read"),
        (with_lora, {"num_hidden_layers": 1}, "wrong base.*layers.1"),
        (lambda: with_lora(target_modules=["q_proj"]), {"num_hidden_layers": 3}, "wrong base.*layers.2.*missing"),
        (with_lora, {"intermediate_size": 40}, "wrong base.*in the file"),
    ],
)
def test_what_we_cannot_take_from_peft_is_named(make, other, message, tmp_path):
    make().save_pretrained(tmp_path)
    assert_refused(families.base(**other), tmp_path, message)


def base_for(name, auto=None):
    generates = name in ("bart-mam", "bart-pfeiffer", "bart-prefix")
    own = "Seq2SeqLM" if generates else "TokenClassification" if "tagger" in name else "SequenceClassification"
    return (auto or getattr(hf, f"AutoModelFor{own}")).from_pretrained(ADAPTERS / name.split("-")[0])


@pytest.mark.parametrize("name", sorted(path.name for path in ADAPTERS.glob("*-*")))
def test_adapters_files_give_that_librarys_logits(name, tmp_path):
    expected = safetensors.torch.load_file(ADAPTERS / "logits.safetensors")
    inputs = {"input_ids": expected["input_ids"], "attention_mask": (expected["input_ids"] != 1).long()}
    model = pk.load(base_for(name), ADAPTERS / name, unpad="tagger" not in name)
    torch.testing.assert_close(model(**inputs).logits, expected[name], rtol=0, atol=1e-5)
    assert not model.get_input_embeddings().weight.requires_grad
    pk.save(model, tmp_path)
    assert_same_logits(pk.load(base_for(name), tmp_path), model, inputs)


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_what_we_cannot_take_from_adapters_is_named(tmp_path):
    assert_refused(base_for("roberta"), ADAPTERS / "bert-mam", "wrong base.*model_type 'bert'")
    tagger = base_for("bert", hf.AutoModelForTokenClassification)
    assert_refused(tagger, ADAPTERS / "bert-mam", "classification head of 2 layers does not fit.*head=False")
    assert pk.explain(pk.load(tagger, ADAPTERS / "bert-mam", head=False)).adapter
    with pytest.warns(UserWarning, match="BertModel has no head"):
        pk.load(base_for("bert", hf.AutoModel), ADAPTERS / "bert-mam")

    folder, model = shutil.copytree(ADAPTERS / "bert-pfeiffer", tmp_path / "copy"), base_for("bert")
    weights, config = folder / "pytorch_adapter.bin", folder / "adapter_config.json"
    torch.save(dict(list(torch.load(weights).items())[1:]), weights)
    assert_refused(model, folder, "adapter_down.0.weight is missing")
    os.truncate(weights, 900)
    assert_refused(model, folder, "truncated or damaged")
    torch.save({"weight": Trap(str(tmp_path / "sprung"))}, weights)
    assert_refused(model, folder, "no code from it is run")
    assert not (tmp_path / "sprung").exists()
    config.write_text(config.read_text().replace('"use_gating": false', '"use_gating": true'))
    assert_refused(model, folder, "use_gating=True, which no method here has")
