"""The parity probe keeps out what differs and leaves no trace, and `explain` opens with what was fused."""

import pytest
import torch
import transformers as hf
from harness.families import assert_same_results, base, batch, config, twins, with_lora
from harness.state import snapshot

import peft_kernels as pk
from peft_kernels.models.spec.families import FAMILIES

pytestmark = pytest.mark.oldest
ONCE = pytest.mark.on("cpu")


def fused_classes(model):
    return {type(module).__name__ for module in model.modules() if type(module).__name__.startswith("Fused")}


def test_a_probe_draws_no_random_number_and_calls_no_hook():
    model, calls = pk.fuse(with_lora("bart")), []
    for module in (model.get_base_model(), model.get_input_embeddings()):
        module.register_forward_hook(lambda *_: calls.append(1))
    before, random = snapshot(model), torch.get_rng_state()
    assert pk.explain(pk.fuse(model, fused_loss=True)).summary[-1] == "padding: removed"
    assert torch.equal(torch.get_rng_state(), random) and not calls and snapshot(model) == before


def test_a_large_model_on_the_meta_device_is_probed():
    with torch.device("meta"):
        model = hf.LlamaForCausalLM(hf.LlamaConfig())
    assert pk.explain(pk.fuse(model)).summary[-1] == "padding: removed"
    assert {"FusedLlamaRMSNorm", "FusedLlamaMLP"} <= fused_classes(model)


@ONCE
@pytest.mark.parametrize("activation", ["gelu_10", "quick_gelu", "relu2"])
def test_an_activation_that_is_none_of_ours_runs_as_before(target, activation):
    plain, fused = twins(with_lora(model=base(hidden_act=activation)), target)
    assert not type(fused.get_base_model().model.layers[0].mlp.act_fn).__name__.startswith("Fused")
    assert_same_results(fused, plain, batch())


@ONCE
@pytest.mark.parametrize(
    ("family", "expected"), [("granite", {"FusedGraniteRMSNorm", "FusedGraniteMLP"}), ("olmo", {"FusedOlmoMLP"})]
)
def test_blocks_are_found_by_what_they_compute(target, monkeypatch, family, expected):
    monkeypatch.setitem(FAMILIES, family, FAMILIES["llama"])
    plain, fused = twins(with_lora(model=base(family, like="llama")), target)
    assert {name for name in fused_classes(fused) if family in name.lower()} == expected
    assert_same_results(fused, plain, batch())


@ONCE
def test_a_stock_module_that_mixes_tokens_keeps_the_padding(target):
    plain, fused = twins(with_lora(), target)
    fused(**(inputs := batch()))
    for model in (plain, fused):
        model.get_base_model().model.layers[1].mlp.act_fn = torch.nn.Softmax(dim=1)
    assert_same_results(fused, plain, inputs)
    assert pk.explain(fused).summary[-1] == "padding: kept, since a probe without its padding gave other logits"


def test_the_padding_guard_does_not_wait_for_a_gpu(monkeypatch):
    monkeypatch.setattr("peft_kernels.models.batch.packing.CHECKED_AT_ONCE", ())
    model, inputs = pk.fuse(with_lora()), batch()
    model(**inputs).loss.backward()
    model(**inputs).logits.sum().backward()
    with pytest.raises(RuntimeError, match=r"in the last backward pass.*unpad=False"):
        model(**inputs)
    assert model(**inputs).loss.isfinite()


@ONCE
@pytest.mark.may_launch_nothing
def test_explain_opens_with_what_was_fused(target):
    model = with_lora("bert", base("convbert", like="bert", embedding_size=32), target_modules=["query"])
    assert str(pk.explain(pk.fuse(model))).splitlines()[1:4] == [
        "LoRA: fused in 2 of 2 layers, on cpu",
        "attention: not fused: its code does not leave the attention to transformers' AttentionInterface",
        "padding: kept, since in a probe, padded positions changed its results at real ones",
    ]
    model = pk.fuse(with_lora(alora_invocation_tokens=[3]), unpad=False)
    assert pk.explain(model).summary == (
        "LoRA: not fused: there is no fused kernel for ALora",
        "attention: fused in 2 of 2 layers, on cpu",
        "padding: kept, since unpad=False",
    )


def test_identical_layers_share_a_line():
    model = pk.adapt(base(num_hidden_layers=6), pk.LoRA(layers=[0, 1, 2, 4]))
    paths = [line.split()[0] for line in str(pk.explain(model)).splitlines() if line.startswith("  model.")]
    assert paths == ["model.layers.0-5.self_attn", *(f"model.layers.0-2,4.self_attn.{name}_proj" for name in "qv")]


def test_switching_adapters_probes_nothing_again(monkeypatch):
    model, inputs = pk.adapt(pk.adapt(base("bert"), pk.MAM(2, 4), name="a"), pk.LoRA(), name="b"), batch("bert")
    pk.explain(model)
    monkeypatch.setattr("peft_kernels.models.forward.probe_head", None)
    for name in "aba":
        assert pk.set_adapter(model, name)(**inputs) and "ran packed" in model.last_call[0]


def test_a_second_head_keeps_the_loss_unfused():
    model, ids = hf.GPT2DoubleHeadsModel(config("gpt2")).train(), torch.randint(3, 50, (2, 2, 5))
    model.multiple_choice_head.eval()
    expected = model(ids, labels=ids).loss
    with pytest.warns(pk.FallbackWarning, match="fused_loss does nothing"):
        torch.testing.assert_close(pk.fuse(model, fused_loss=True)(ids, labels=ids).loss, expected)
