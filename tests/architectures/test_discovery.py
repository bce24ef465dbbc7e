"""Discovery finds what the table of families says, leaves no trace, and refuses with a reason."""

import copy
import gc
import json
import weakref

import peft
import pytest
import torch
import transformers as hf
from harness import families
from harness.architectures import inputs_for, tiny, under_peft
from harness.families import assert_alike, assert_same_results, quantised, ran, results, stirred, twins
from harness.state import pickled, snapshot, trainable
from harness.tiers import quick

import peft_kernels as pk
from peft_kernels.models.adapt import Plan
from peft_kernels.models.patch.state import Options
from peft_kernels.models.spec.discovery.family import discover
from peft_kernels.models.spec.families import FAMILIES
from peft_kernels.models.spec.model_spec import ModelSpec

pytestmark = pytest.mark.oldest
ONCE = pytest.mark.on("cpu")


def described(spec):
    def of(place):
        own, heads = place.sublayer, place.sublayer.kind != "ffn" and spec.kv_shape(place)
        return place.position, own.kind, place.inputs, own.output, own.norm, own.pre_norm, heads

    return [(spec.paths[stack.module], stack.is_causal) for stack in spec.stacks], list(map(of, spec.places))


@pytest.mark.parametrize("family", families.FAMILIES)
def test_it_finds_what_the_table_says(family):
    model = families.base(family)
    known, found = ModelSpec(model), ModelSpec(model, discover(model))
    assert described(found) == described(known)
    assert found.task_head == known.task_head


@pytest.mark.parametrize("model_type", ["phimoe", "deberta-v2", "big_bird"])  # they draw, or build modules as they run
def test_it_leaves_no_trace(model_type):
    model, calls = tiny(model_type).train(), []
    for module in model.modules():
        module.register_forward_hook(lambda *_: calls.append(1))
    before, state, random = snapshot(model), copy.deepcopy(model.state_dict()), torch.get_rng_state()
    assert ModelSpec(model).stacks
    assert torch.equal(torch.get_rng_state(), random) and not calls and snapshot(model) == before
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)


@pytest.mark.parametrize("model_type", ["phi3", "mpnet", "mixtral"])
def test_a_model_is_restored_copied_and_freed(model_type):
    model, inputs = tiny(model_type).eval(), None
    before, inputs = snapshot(model), inputs_for(model)
    classes = [type(module) for module in model.modules()]
    expected = results(stirred(pk.adapt(model, pk.MAM(2, 4, prefix_hidden=None))).eval(), inputs)
    for other in (copy.deepcopy(model), pickled(model)):
        assert_alike(results(other, inputs), expected)
    pk.remove_adapter(model, "default")
    assert snapshot(model) == before and [type(module) for module in model.modules()] == classes
    gc.disable()
    try:
        weight = weakref.ref(next(pk.adapt(tiny(model_type), pk.LoRA()).base_model.parameters()))
        assert weight() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("model_type", quick(["phi3", "bloom"], ["phi3", "bloom", "mixtral", "gemma4_text"]))
def test_a_large_model_on_the_meta_device(model_type):
    with torch.device("meta"):
        model = hf.AutoModelForCausalLM.from_config(hf.AutoConfig.for_model(model_type))
    assert pk.explain(pk.adapt(model, pk.MAM())).summary[-1] == "padding: removed"


@ONCE
def test_a_quantised_model(target):
    plain, fused = twins(under_peft(quantised(tiny("phi3"), torch.float32)), target)
    assert_same_results(fused, plain, inputs_for(plain))
    assert "ran packed" in pk.explain(fused).last_call[0]


@ONCE
@pytest.mark.parametrize("model_type", ["electra", "smollm3", "gemma"])
def test_a_layer_like_berts_or_llamas_is_fused_whole(target, model_type):
    plain, fused = twins(under_peft(tiny(model_type)), target)
    assert_same_results(fused, plain, inputs_for(plain) | {"output_hidden_states": True})
    assert "whole layers: 3 of 3 fused in the last call" in pk.explain(fused).summary
    assert ran(target, "attention") == 3


def test_layers_of_several_kinds_get_their_own_description():
    kinds = ["conv", "conv", "full_attention", "conv", "full_attention", "conv"]
    model = pk.adapt(tiny("lfm2", num_hidden_layers=6, layer_types=kinds), pk.LoRA(site="all"), pk.Prefix(2, None))
    linears = [module for module in model.model.layers.modules() if isinstance(module, torch.nn.Linear)]
    assert all(hasattr(module, "lora") for module in linears)
    assert [row.path.split(".")[2] for row in pk.explain(model).layers if row.method == "prefix l=2"] == ["2", "4"]
    assert all(grad.any() for grad in results(stirred(model), inputs_for(model)).values())


def test_no_lora_goes_on_a_weight_that_a_kernel_would_read():
    assert {name.split(".")[4] for name in trainable(pk.adapt(tiny("mamba"), pk.LoRA(site="all")))} == {"in_proj"}


@pytest.mark.parametrize("auto", [hf.AutoModelForSequenceClassification, hf.AutoModelForQuestionAnswering])
@pytest.mark.parametrize("model_type", ["mt5", "mvp"])
def test_cross_attention_is_found_under_any_head(model_type, auto):
    spec = ModelSpec(auto.from_config(tiny(model_type).config))
    assert [place.sublayer.kind for place in spec.stacks[1].places[:3]] == ["self", "cross", "ffn"]
    assert spec.task_head


@pytest.mark.parametrize("model_type", ["opt", "wav2vec2"])
def test_layerdrop_would_lose_a_prompt(model_type):
    with pytest.raises(ValueError, match="layerdrop"):
        pk.adapt(tiny(model_type, layerdrop=0.1), pk.Prompt(2))


def test_a_prompt_on_sound_takes_no_mask():
    model, mask = pk.adapt(tiny("wav2vec2"), pk.Prompt(2)), torch.arange(2000) < torch.tensor([[2000], [900]])
    with pytest.raises(ValueError, match="attention_mask is given"):
        model(torch.randn(2, 2000), attention_mask=mask.long())


@ONCE
def test_a_norm_with_a_weight_that_it_does_not_use(target):
    plain, fused = twins(families.with_lora(model=tiny("falcon_mamba"), target_modules=["in_proj"]), target)
    assert_same_results(fused, plain, inputs_for(plain), share=1e-3)


def test_a_saved_lora_keeps_its_matrices_when_discovery_finds_others(tmp_path):
    model = stirred(pk.adapt(tiny("phi3"), pk.LoRA(targets="o_proj")))
    pk.save(model, tmp_path)
    saved = json.loads((path := tmp_path / "peft_kernels.json").read_text())
    path.write_text(json.dumps(saved | {"methods": [saved["methods"][0] | {"targets": None}]}))
    assert_same_results(pk.load(tiny("phi3"), tmp_path), model, inputs_for(model))


def test_an_mlp_with_a_limit_is_not_taken_for_a_plain_one(monkeypatch):
    kind = hf.models.granite.modeling_granite.GraniteMLP

    def forward(self, x):
        return self.down_proj(self.act_fn(self.gate_proj(x).clamp(max=7.0)) * self.up_proj(x))

    monkeypatch.setattr(kind, "forward", type(forward)(forward.__code__, vars(hf.models.granite.modeling_granite)))
    assert type(pk.fuse(tiny("granite")).model.layers[0].mlp) is kind


@pytest.mark.parametrize(
    ("model_type", "method", "message"),
    [
        ("mixtral", pk.HyperGrid(tasks=2), "is a mixture of experts"),
        ("mixtral", pk.LoRA(targets="up_proj"), "'up_proj' matches no linear layer"),
        ("mixtral", pk.LoRA(site="ffn"), "found no linear layer at the site 'ffn'"),
        ("mixtral", peft.LoraConfig(target_modules="all-linear"), "experts"),
        ("gpt_oss", pk.MultiHeadAdapter(), "no plain softmax, as with sinks"),
        ("gpt_oss", pk.Prefix(gated=False), "no plain softmax, as with sinks"),
        ("fnet", pk.MAM(), "needs an attention, and none was found"),
        ("longformer", pk.Prefix(), "other than one softmax"),
        ("mpt", pk.Prefix(), "change with the amount of padding"),
        ("mamba", pk.LoRA(targets=["in_proj", "dt_proj"]), "reads without calling it"),
        ("olmo2", pk.Pfeiffer(), "needs the sub-layer's norm"),
        ("xlm", pk.ParallelAdapter(), "one list of layers in a stack"),
        ("minimax", pk.Prompt(), "by more than plain attention"),
        ("squeezebert", pk.LoRA(), "no list of layers with linear layers"),
    ],
)
def test_a_refusal_names_its_reason_and_changes_nothing(model_type, method, message):
    before = snapshot(model := tiny(model_type))
    with pytest.raises(ValueError, match=message):
        pk.adapt(model, method)
    assert snapshot(model) == before


@pytest.mark.parametrize("site", ["attention", "all"])
def test_a_registered_family_that_lacks_the_matrices_skips_none(monkeypatch, site):
    monkeypatch.setitem(FAMILIES, "phi3", FAMILIES["llama"])
    assert "model.layers.2.self_attn.qkv_proj.lora.default.up" in trainable(pk.adapt(tiny("phi3"), pk.LoRA(site=site)))


def test_an_adapter_that_was_saved_without_those_matrices_still_opens(monkeypatch, tmp_path):
    monkeypatch.setitem(FAMILIES, "phi3", FAMILIES["llama"])
    model = tiny("phi3")
    Plan(model, [pk.LoRA(site="all")], "default", spec=ModelSpec(model, FAMILIES["llama"])).carry_out(Options())
    pk.save(stirred(model), tmp_path)
    assert {name.split(".")[4] for name in trainable(model)} == {"o_proj", "down_proj"}
    assert_same_results(pk.load(tiny("phi3"), tmp_path), model, inputs_for(model))


@pytest.mark.parametrize("model_type", ["deberta-v2", "mixtral", "gpt_oss", "trocr"])
def test_each_row_gets_its_own_adapter(model_type):
    model = tiny(model_type).eval()
    for name, length in (("a", 2), ("b", 3)):
        stirred(pk.adapt(model, pk.MAM(length, 4, prefix_hidden=None), pk.LoRA(), name=name)).eval()
    inputs = {name: t for name, t in inputs_for(model, (6, 6)).items() if name != "labels"}
    mixed = model(**inputs, adapter_names=["a", "b"]).logits
    for row, name in enumerate("ab"):
        torch.testing.assert_close(mixed[row], pk.set_adapter(model, name)(**inputs).logits[row], atol=1e-4, rtol=1e-4)


def test_a_lora_whose_matrix_sees_no_rows_cannot_be_mixed():
    model = pk.adapt(tiny("xlnet"), pk.LoRA(site="all"))  # its tokens come first, and then its rows
    with pytest.raises(ValueError, match="cannot be mixed"):
        model(torch.ones(2, 2, dtype=torch.long), adapter_names=["default", "__base__"])


@pytest.mark.exhaustive
@pytest.mark.newest
@pytest.mark.parametrize("name", ["sentence-transformers/all-mpnet-base-v2", "facebook/dinov2-small"])
def test_real_weights(name):
    """LoRA against peft's, and MAM against itself in plain PyTorch."""
    images = "dinov2" in name
    auto = hf.AutoModelForImageClassification if images else hf.AutoModelForSequenceClassification
    base, labels = auto.from_pretrained(name).eval(), {"labels": torch.tensor([0, 1])}
    texts = ["Where is my card?", "I was charged twice for one payment, and would like the money back."]
    inputs = {"pixel_values": torch.randn(2, 3, 112, 112)} if images else {}
    inputs = (inputs or dict(hf.AutoTokenizer.from_pretrained(name)(texts, padding=True, return_tensors="pt"))) | labels
    plain = stirred(peft.get_peft_model(copy.deepcopy(base), peft.LoraConfig(target_modules="all-linear")), 0.01).eval()
    assert_same_results(fused := pk.fuse(copy.deepcopy(plain)), plain, inputs, share=1e-3)
    assert images or "ran packed" in pk.explain(fused).last_call[0]
    model = stirred(pk.adapt(base, pk.MAM(4, 8), pk.LoRA(site="all")), 0.003).eval()
    found = results(model, inputs)
    with pk.use_backend("reference"):
        assert_alike(found, results(pk.fuse(model, unpad=False), inputs), share=1e-3)
