"""`LoraConfig` in `adapt`, `to_peft`, and peft's words in `LoRA`."""

import copy
from unittest import mock

import peft
import pytest
import torch
from harness import families
from harness.families import batch, lora_config, real_logits, stirred
from harness.state import snapshot, trainable

import peft_kernels as pk

pytestmark = pytest.mark.oldest


def assert_logits(model, inputs, expected):
    torch.testing.assert_close(real_logits(model, inputs), expected, rtol=0, atol=2e-5)


def count(model):
    return sum(map(torch.numel, trainable(model).values()))


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"target_modules": None}),
        ("llama", {"use_rslora": True, "rank_pattern": {"q_proj": 3}, "alpha_pattern": {r"layers\.1\..*": 5}}),
        ("llama", {"target_modules": ["up_proj", "v_proj"], "layers_to_transform": 1, "modules_to_save": ["norm"]}),
        ("llama", {"exclude_modules": ["o_proj"], "use_dora": True, "init_lora_weights": False}),
        ("llama", {"target_modules": ["o_proj", "lm_head"], "modules_to_save": ["embed_tokens"]}),
        ("qwen2", {"target_modules": r".*\.[qo]_proj", "bias": "lora_only"}),
        ("qwen2", {"bias": "all"}),
        ("gpt2", {}),
        ("t5", {"target_modules": None}),
        ("bert", {}),
        ("bert", {"target_modules": ["dense"], "modules_to_save": ["pooler"]}),
        ("distilbert", {}),
        ("vit", {"modules_to_save": ["classifier"]}),
    ],
)
def test_a_lora_config_gives_pefts_model(family, options, tmp_path):
    base, inputs, config = families.base(family), batch(family), lora_config(family, **options)
    ours = pk.adapt(copy.deepcopy(base), config)
    assert config == lora_config(family, **options)
    theirs = stirred(peft.get_peft_model(copy.deepcopy(base), config))
    assert count(ours) == count(theirs)
    values = {}
    for key, value in trainable(theirs).items():
        key = key.removeprefix("base_model.model.").replace(".base_layer", "").replace(".modules_to_save.default", "")
        for their, our in {"A": "down", "B": "up", "magnitude_vector": "magnitude"}.items():
            key = key.replace(f"lora_{their}.default.weight", f"lora.default.{our}")
        values[key] = value
    assert set(values) == set(trainable(ours))
    ours.load_state_dict(values, strict=False)
    assert_logits(ours, inputs, expected := real_logits(theirs, inputs))
    pk.save(ours, tmp_path)
    assert_logits(pk.load(copy.deepcopy(base), tmp_path), inputs, expected)
    if "bias" not in options:
        assert_logits(peft.PeftModel.from_pretrained(base, tmp_path), inputs, expected)


def test_a_lora_configs_first_values():
    def first(init):
        config = lora_config(r=32, init_lora_weights=init, lora_dropout=0.25)
        return pk.adapt(families.base(), config, pk.Prefix(2, None)).model.layers[0].mlp.up_proj.lora.default

    assert first("gaussian").down.std().item() == pytest.approx(1 / 32, rel=0.1)
    assert first(False).up.abs().max().item() == pytest.approx(32**-0.5, rel=0.1)
    assert not first(True).up.any() and first(True).dropout == 0.25


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"lora_bias": True}, "lora_bias=True, which adapt cannot honour"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights='pissa'"),
        ({"trainable_token_indices": [3]}, "trainable_token_indices"),
        ({"layer_replication": [(0, 2)]}, "layer_replication"),
        ({"inference_mode": True}, "inference_mode=True"),
        ({"target_modules": ["embed_tokens"]}, "embed_tokens, a Embedding"),
        ({"target_modules": ["q_proj", "query"]}, "'query', which matches no module"),
        ({"target_modules": "q_proj"}, "selects no module"),
        ({"modules_to_save": ["pooler"]}, "'pooler', which matches no module"),
        ({"modules_to_save": ["lm_head"]}, "the two are tied; set ensure_weight_tying=True"),
        ({"target_modules": ["lm_head"], "ensure_weight_tying": True}, "would tie the LoRA"),
        ({"r": 0}, "r is 0"),
        (peft.IA3Config(), "takes LoraConfig, not IA3Config"),
    ],
)
def test_what_a_config_asks_in_vain_is_named(config, message):
    model = families.base(tie_word_embeddings=True)
    before = snapshot(model)
    with pytest.raises((ValueError, TypeError), match=message):
        pk.adapt(model, lora_config(**config) if isinstance(config, dict) else config)
    assert snapshot(model) == before


def test_all_linear_and_rslora():
    assert pk.LoRA(targets="all-linear").deltas == pk.LoRA(site="all").deltas
    theirs = families.with_lora(r=16, lora_alpha=32, use_rslora=True).model.model.layers[0].mlp.up_proj
    assert pk.LoRA(16, 2.0, rslora=True).deltas[0].scale == theirs.scaling["default"] == 8
    with pytest.raises(ValueError, match="rslora fixes it"):
        pk.LoRA(scale="learned", rslora=True)
    with pytest.raises(ValueError, match="site is 'ffn'"):
        pk.LoRA(site="ffn", targets="all-linear")


@pytest.mark.parametrize("family", ["llama", "gpt2", "bert", "t5", "vit"])
@pytest.mark.parametrize("dora", [False, True])
def test_to_peft_keeps_the_results_and_the_bases_weights(family, dora, tmp_path):
    base, inputs = families.base(family), batch(family)
    loras = pk.LoRA(4, dropout=0.1, dora=dora), pk.LoRA(2, 0.75, site="ffn", layers=0, dora=dora)
    model = stirred(pk.adapt(copy.deepcopy(base), *loras, name="mine"))
    expected, table = real_logits(model, inputs), next(model.parameters())
    tuned = pk.to_peft(model)
    assert isinstance(tuned, peft.PeftModel) and list(tuned.peft_config) == ["default"] and pk.to_peft(tuned) is tuned
    assert next(tuned.parameters()) is table and not pk.list_adapters(tuned) and not tuned.training
    layers = [module for module in tuned.modules() if hasattr(module, "lora_A")]
    assert {(layer.r["default"], layer.lora_dropout.default.p) for layer in layers} == {(4, 0.1), (2, 0.0)}
    assert all(
        type(layer).__name__.startswith("Fused") and layer.lora_B.default.weight.requires_grad for layer in layers
    )
    assert_logits(tuned, inputs, expected)
    with pk.disable_adapter(tuned):
        assert_logits(tuned, inputs, real_logits(base, inputs))
    tuned.save_pretrained(tmp_path)
    assert_logits(pk.load(base, tmp_path), inputs, expected)


def test_to_peft_takes_several_adapters_and_a_failure_keeps_them():
    model, inputs, expected = families.base("bert"), batch("bert"), {}
    for name in ("a", "b", "c"):
        stirred(pk.adapt(model, pk.LoRA(2), name=name, unpad=False))
    for name in ("a", "c", "b"):
        expected[name] = real_logits(pk.set_adapter(model, name), inputs)
    with mock.patch("peft.set_peft_model_state_dict", side_effect=MemoryError), pytest.raises(MemoryError):
        pk.to_peft(model)
    assert pk.list_adapters(model) == ["a", "b", "c"] and not hasattr(model, "peft_config")
    assert_logits(model, inputs, expected["b"])
    assert_logits(tuned := pk.to_peft(model), inputs, expected["b"])
    assert model.last_call == ("nothing was packed, since unpad=False",)
    tuned.set_adapter("a")
    assert_logits(tuned, inputs, expected["a"])


def test_to_peft_says_what_peft_will_not_know_of_the_base():
    model, inputs = pk.merge(stirred(pk.adapt(families.base(), pk.LoRA(2)))), batch()
    expected = real_logits(stirred(pk.adapt(model, lora_config(modules_to_save=["norm"]))), inputs)
    with pytest.warns(UserWarning, match="was merged"), pytest.warns(UserWarning, match="changed model.norm.weight"):
        assert_logits(pk.to_peft(model), inputs, expected)


@pytest.mark.parametrize(
    ("methods", "message"),
    [
        ([pk.LoRA(2), pk.Prefix(2, None)], "it has prefix l=2, which is no LoRA"),
        ([pk.LoRA(2), pk.LoRA(2, site="ffn", dora=True)], "DoRA on all matrices or on none"),
        ([pk.LoRA(2, "learned")], "its scale is learned"),
        ([lora_config(bias="all")], "a part of that of"),
    ],
)
def test_what_peft_cannot_hold_is_named(methods, message):
    model = pk.adapt(families.base("qwen2"), *methods)
    before = snapshot(model)
    with pytest.raises(ValueError, match=f"peft cannot hold the adapter 'default': .*{message}"):
        pk.to_peft(model)
    assert snapshot(model) == before


@pytest.mark.parametrize("kind", ["half", pytest.param("quantised", marks=pytest.mark.newest)])
def test_a_half_or_quantised_base_goes_from_a_config_to_peft(kind):
    base = families.base("bert", hidden_size=64, intermediate_size=64)
    base = base.bfloat16() if kind == "half" else families.quantised(base, torch.bfloat16)
    inputs, close = batch("bert"), {"rtol": 0, "atol": 0.1, "check_dtype": False}  # a few of bfloat16's steps
    plain = real_logits(base, inputs)
    assert torch.equal(real_logits(pk.remove_adapter(pk.adapt(base, pk.LoRA(2)), "default"), inputs), plain)
    expected = real_logits(model := stirred(pk.adapt(base, lora_config("bert")), 0.2), inputs)
    assert (expected - plain).abs().max() > 0.5
    with pk.disable_adapter(model):
        torch.testing.assert_close(real_logits(model, inputs), plain, **close)
    torch.testing.assert_close(real_logits(pk.to_peft(model), inputs), expected, **close)
