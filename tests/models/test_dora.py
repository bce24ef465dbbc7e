"""`pk.LoRA(dora=True)`: against peft's DoRA, and through saving, loading and merging."""

import copy
import json

import peft
import pytest
import torch
from harness.families import assert_alike, base, batch, quantised, ran, real_logits, results, stirred, with_lora

import peft_kernels as pk
from peft_kernels.training.recipes import recipe_of

pytestmark = pytest.mark.oldest
CLOSE = {"rtol": 1e-4, "atol": 1e-4}
DORA = pk.LoRA(4, site="all", dora=True)


def biased(family, **options):
    model = base(family, **options)
    for bias in (p for name, p in model.named_parameters() if name.endswith(".bias")):
        bias.data.normal_(0, 0.1)
    return model


def assert_same_logits(ours, other, family="llama", device="cpu"):
    inputs = batch(family, device)
    torch.testing.assert_close(real_logits(ours, inputs), real_logits(other, inputs), **CLOSE)


@pytest.mark.on("cpu", "gpu")
@pytest.mark.parametrize("family", ["llama", "gpt2", "roberta", "t5"])
def test_it_starts_as_the_base_and_peft_loads_it_with_the_same_gradients(target, family, tmp_path):
    plain = biased(family).to(target.device)
    model = pk.adapt(copy.deepcopy(plain), DORA)
    assert_same_logits(model, plain, family, target.device)
    pk.save(stirred(model), tmp_path)
    assert not (tmp_path / "model.safetensors").exists()
    loaded = pk.load(copy.deepcopy(plain), tmp_path)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
    theirs = peft.PeftModel.from_pretrained(plain, tmp_path, is_trainable=True)
    assert_same_logits(model, theirs, family, target.device)
    inputs, names = (
        batch(family, target.device),
        {"down": "lora_A", "up": "lora_B", "magnitude": "lora_magnitude_vector"},
    )
    ours = {name: grad for name, grad in results(model, inputs).items() if ".lora." in name}
    expected = results(theirs, inputs)
    paths = {name: name.split(".lora.default.") for name in ours}
    assert_alike(
        ours, {n: expected[f"base_model.model.{p}.{names[own]}.default.weight"] for n, (p, own) in paths.items()}
    )
    assert ran(target, "lora") and f"DoRA: fused in {len(ours) // 3} of" in str(pk.explain(model))


@pytest.mark.parametrize(
    ("family", "options"), [("gpt2", {}), ("qwen2", {"use_rslora": True, "rank_pattern": {"q_proj": 2}})]
)
def test_pefts_checkpoint_loads(family, options, tmp_path):
    plain = biased(family)
    (theirs := with_lora(family, copy.deepcopy(plain), use_dora=True, **options)).save_pretrained(tmp_path)
    assert_same_logits(pk.load(plain, tmp_path), theirs, family)


def test_a_checkpoint_whose_magnitudes_and_configuration_disagree_is_refused(tmp_path):
    for dora in (False, True):
        with_lora(use_dora=dora).save_pretrained(tmp_path)
        path = tmp_path / "adapter_config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | {"use_dora": not dora}))
        with pytest.raises(pk.CheckpointError, match="magnitude"):
            pk.load(base(), tmp_path)


@pytest.mark.parametrize(
    "methods",
    [
        [DORA],
        [pk.LoRA(2, "learned", site="all", dora=True, init="bert")],
        [pk.LoRA(2, targets="q_proj"), pk.LoRA(2, targets="v_proj", dora=True)],
        [DORA, pk.BitFit()],
    ],
    ids=["alone", "learned scale", "beside LoRA", "beside BitFit"],
)
def test_saving_and_merging(methods, tmp_path):
    plain = biased("qwen2")
    model = stirred(pk.adapt(copy.deepcopy(plain), *methods))
    pk.save(model, tmp_path)
    assert (tmp_path / "adapter_config.json").exists() == (len(methods) == 1)
    if len(methods) == 1:
        assert_same_logits(peft.PeftModel.from_pretrained(copy.deepcopy(plain), tmp_path), model, "qwen2")
    merged = pk.merge(pk.load(copy.deepcopy(plain), tmp_path))
    assert list(merged.state_dict()) == list(plain.state_dict())
    assert_same_logits(merged, model, "qwen2")


def test_merging_folds_a_conv1d_and_leaves_a_tied_weight():
    model = stirred(pk.adapt(biased("gpt2"), pk.LoRA(2, targets=["c_attn", "lm_head"], dora=True)))
    with pytest.warns(UserWarning, match="DoRA r=2 .*tied"):
        merged = pk.merge(copy.deepcopy(model))
    assert_same_logits(merged, model, "gpt2")


@pytest.mark.parametrize("bits", [4, 8])
def test_a_quantised_base(bits, tmp_path):
    def load():
        torch.manual_seed(0)
        return quantised(biased("qwen2", hidden_size=64, intermediate_size=64), torch.float32, bits=bits)

    model, x = pk.adapt(load(), DORA), torch.randn(3, 5, 64, requires_grad=True)
    layer = model.model.layers[0].self_attn.q_proj
    torch.testing.assert_close(layer(x), load().model.layers[0].self_attn.q_proj(x), rtol=1e-5, atol=1e-5)
    pk.save(stirred(model), tmp_path)
    for training in (True, False):  # peft's 8-bit DoRA runs only once on a CPU
        theirs = peft.PeftModel.from_pretrained(load(), tmp_path).get_base_model().model.layers[0].self_attn.q_proj
        expected = theirs.train(training)(x)
        with torch.set_grad_enabled(training):  # in inference, bitsandbytes would repack its weight on some CPUs
            torch.testing.assert_close(layer.train(training)(x.clone()), expected, **CLOSE)


@pytest.mark.on("cpu", "gpu")
@pytest.mark.newest
def test_torch_compile_makes_one_graph(target):
    torch.compiler.reset()
    model = stirred(pk.adapt(biased("qwen2", num_hidden_layers=1).to(target.device), DORA))
    (compiled := copy.deepcopy(model)).compile(backend="aot_eager", fullgraph=True)
    inputs = batch("qwen2", target.device)
    assert_alike(results(compiled, inputs), results(model, inputs))


@pytest.mark.newest
def test_an_exported_layer_is_plain_pytorch():
    layer = stirred(pk.adapt(biased("qwen2"), DORA, pk.BitFit())).model.layers[0].self_attn.q_proj.eval()
    exported = torch.export.export(layer, (x := torch.randn(2, 3, layer.in_features),))
    assert "peft_kernels" not in str(exported.graph)
    torch.testing.assert_close(exported.module()(x), layer(x))


def test_without_dora_methods_and_files_do_not_mention_it(tmp_path):
    pk.save(pk.adapt(base(), pk.LoRA()), tmp_path / "lora")
    pk.save(pk.adapt(base(), pk.MAM(3, 4, 2.0, 8)), tmp_path / "mam")
    texts = [path.read_text() for path in tmp_path.glob("*/*.json")]
    assert len(texts) == 3
    assert not any(
        "dora" in text for text in (*texts, repr(pk.LoRA()), repr(pk.LoRA().deltas), repr(pk.nn.LoRAUpdate(2, 2, 1)))
    )
    assert eval(repr(DORA), vars(pk)) == DORA != pk.LoRA(4, site="all")
    assert str(DORA.deltas[0]) == "DoRA r=4 s=2.0"


def test_the_command_lines_names():
    assert recipe_of("dora", 1) == recipe_of("lora:dora=true", 1) == ([pk.LoRA(16, dora=True)],)


def test_it_can_be_switched_to_but_not_mixed():
    plain = base()
    model = stirred(pk.adapt(copy.deepcopy(plain), DORA, name="dora"))
    alone = copy.deepcopy(model)
    pk.adapt(model, pk.LoRA(), name="lora")
    assert_same_logits(model, plain)
    with pytest.raises(ValueError, match=r"'dora' has DoRA r=4 s=2\.0, which cannot be mixed"):
        model(**batch(), adapter_names=["lora", "dora", "__base__"])
    assert_same_logits(pk.set_adapter(model, "dora"), alone)


def test_what_cannot_be_right_is_refused():
    with pytest.raises(ValueError, match=r"norm of the weight of .*output\.dense, which HyperGrid gates"):
        pk.adapt(base("bert"), pk.HyperGrid("LG", 4, 6), DORA)
    with pytest.raises(ValueError, match="which is on the meta device or offloaded"):
        pk.adapt(base().to("meta"), DORA)
    with pytest.raises(ValueError, match="dora is True, but the adapter form has no such option"):
        pk.Delta("adapter", "parallel", "ffn", "add", 4, dora=True)
    with pytest.raises(TypeError, match="dora must be True or False"):
        pk.LoRA(dora="yes")
    assert "DoRA" in str(pk.explain(pk.adapt(base("bert"), pk.HyperGrid("LG", 4, 6), pk.LoRA(dora=True))))
