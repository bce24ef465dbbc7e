"""What `adapt` changes, what it leaves alone, and what `explain` says of it."""

import copy
import inspect
import runpy
from pathlib import Path

import pytest
import torch
import transformers
from harness.models import FAMILIES, MAM, adapted, batch, gradients, tiny
from harness.state import pickled, snapshot, trainable

import peft_kernels as pk

pytestmark = pytest.mark.oldest


@pytest.mark.parametrize("family", FAMILIES)
def test_two_steps_change_the_method_and_the_head_and_nothing_else(family):
    model = tiny(family)
    signature, kind = inspect.signature(model.forward), type(model)
    frozen = {name for name, _ in model.named_parameters() if not name.startswith("classifier")}
    assert pk.adapt(model, pk.MAM(3, 16, 2.0, 8)) is model  # of a few ReLUs, all may be shut at the first token
    assert (type(model), inspect.signature(model.forward)) == (kind, signature)
    before = copy.deepcopy(dict(model.named_parameters()))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, weight_decay=0)
    for _ in range(2):
        gradients(model, batch())
        optimizer.step()
    assert {name for name, p in model.named_parameters() if torch.equal(p, before[name])} == frozen


@pytest.mark.parametrize(
    ("family", "auto", "head"),
    [
        ("roberta", transformers.AutoModel, set()),
        ("roberta", transformers.AutoModelForMaskedLM, set()),
        ("bert", transformers.AutoModelForMaskedLM, set()),
        ("bert", transformers.AutoModelForPreTraining, {"cls.seq_relationship"}),
        ("bert", transformers.AutoModelForQuestionAnswering, {"qa_outputs"}),
        ("roberta", transformers.AutoModelForTokenClassification, {"classifier"}),
    ],
)
def test_a_task_head_trains_and_an_lm_head_does_not(family, auto, head):
    names = trainable(pk.adapt(tiny(family, auto), MAM, name="mine"))
    assert {name.rpartition(".")[0] for name in names if ".mine." not in name} == head


def test_a_model_that_shares_the_configuration_is_untouched():
    first = tiny()
    second, inputs = type(first)(first.config), batch()
    before = second(**inputs).logits, snapshot(second)
    pk.adapt(first, MAM)(**inputs)
    assert snapshot(second) == before[1]
    assert torch.equal(second(**inputs).logits, before[0])


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled])
def test_a_copy_runs_on_its_own_parameters(duplicate):
    model, inputs = adapted(MAM, pk.Houlsby(4)), batch()
    expected, twin = model(**inputs).logits, duplicate(model)
    for parameter in model.parameters():
        parameter.detach().zero_()
    assert torch.equal(twin(**inputs).logits, expected)


def test_the_state_dict_restores_a_fresh_model():
    model, fresh, inputs = adapted(), adapted(), batch()
    fresh.load_state_dict(model.state_dict())
    assert torch.equal(fresh(**inputs).logits, model(**inputs).logits)


@pytest.mark.parametrize("training", [False, True])
def test_new_modules_take_the_models_mode(training):
    assert {module.training for module in pk.adapt(tiny().train(training), MAM).modules()} == {training}


def test_parameter_count_of_roberta_base_on_the_meta_device():
    with torch.device("meta"):
        model = transformers.RobertaModel(transformers.RobertaConfig(vocab_size=50265, max_position_embeddings=514))
    report = pk.explain(pk.adapt(model, pk.MAM(prefix_length=16, rank=16, scale=2.0)))
    assert all(parameter.is_meta for parameter in model.parameters())
    assert report.adapter == 599_232
    assert "599,232 (0.48% of the base)" in str(report)


@pytest.mark.parametrize(
    ("methods", "name", "error", "message"),
    [
        ([], "default", ValueError, "at least one method"),
        ([pk.MAM], "default", TypeError, r"as in MAM\(\)"),
        (["mam"], "default", TypeError, "not 'mam'"),
        ([MAM, pk.Prefix(7)], "default", ValueError, "prefix l=3 and prefix l=7 both want"),
        ([MAM], "a.b", ValueError, "name is 'a.b'"),
        ([MAM], "", ValueError, "name is ''"),
        ([MAM], 3, TypeError, "name must be a string"),
        ([pk.Prefix(3), pk.ParallelAdapter(2**50)], "default", RuntimeError, "allocate"),
    ],
)
def test_a_call_that_fails_changes_nothing(methods, name, error, message):
    model = tiny().bfloat16()
    before = snapshot(model)
    with pytest.raises(error, match=message):
        pk.adapt(model, *methods, name=name)
    assert snapshot(model) == before


def test_models_that_cannot_be_adapted_are_named():
    with pytest.raises(TypeError, match="not Linear"):
        pk.adapt(torch.nn.Linear(2, 2), MAM)
    with pytest.raises(ValueError, match="the layers of ResNetModel were not found"), torch.device("meta"):
        pk.adapt(transformers.ResNetModel(transformers.ResNetConfig(depths=[1] * 4)), MAM)
    with pytest.raises(ValueError, match="already has the adapter 'default'"):
        pk.adapt(adapted(), pk.Houlsby(4))


def test_nothing_drops_the_prefix_silently():
    model = adapted()
    with pytest.raises(RuntimeError, match="called on its own"):
        model.roberta.encoder.layer[0](torch.randn(1, 3, 32))
    with pytest.raises(ValueError, match="output_attentions"):
        model(**batch(), output_attentions=True)
    model.config._attn_implementation = "flex_attention"
    with pytest.raises(RuntimeError, match="changed to 'flex_attention'"):
        model(batch()["input_ids"])
    assert "the attention implementation is 'flex_attention'" in str(pk.explain(model))


def test_explain_lists_each_layer_with_its_backend():
    assert "is not adapted" in str(pk.explain(tiny()))
    model = adapted()
    report = pk.explain(model)
    assert [(layer.path, layer.method, layer.backend) for layer in report.layers[2:]] == [
        ("roberta.encoder.layer.1.attention.self", "prefix l=3", "cpu"),
        ("roberta.encoder.layer.1.output", "parallel adapter r=4 s=2.0", "cpu"),
    ]
    assert report.trainable == sum(p.numel() for p in trainable(model).values())
    assert report.head == sum(p.numel() for p in model.classifier.parameters())


def test_explain_gives_each_fallbacks_reason():
    assert "reference: the kernels take ranks up to 1024" in str(pk.explain(adapted(pk.ParallelAdapter(1025))))
    assert "not torch.float64" in str(pk.explain(adapted().double()))
    with pk.use_backend("cuda"):
        assert "none: backend 'cuda' cannot run" in str(pk.explain(adapted()))


@pytest.mark.on("cpu")
def test_the_demo_sets_the_fused_step_beside_one_without_a_kernel(target):
    demo = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "demo.py"))
    demo["compare"].__globals__["DEVICE"] = target.device
    *_, logits, grads = demo["compare"](adapted(), batch())
    assert 0 < max(float(logits), float(grads)) < 1e-4
    assert target.launched.count("attention_forward") == 2 * 7  # two layers, in the fused model's steps alone
