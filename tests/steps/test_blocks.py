"""Norms, activations and dropouts on fused ops, what they save, and half-precision weights on a CPU."""

import copy

import pytest
import torch
from harness.families import FAMILIES, assert_alike, base, batch, results, stirred, twins, with_lora

import peft_kernels as pk
from peft_kernels.backends import processor
from peft_kernels.bench.timing import saved_for_backward

pytestmark = pytest.mark.oldest
ONCE = pytest.mark.on("cpu", "gpu")


def saved_values_a_token(model, family, target):
    """The growth from one batch to a larger one leaves the weights out."""
    sizes = []
    for rows in (2, 4):
        with saved_for_backward() as saved:
            model(**batch(family, target.device, lengths=(9,) * rows), use_cache=False)
        sizes.append(sum(saved.values()))
    return (sizes[1] - sizes[0]) / (4 * 18)


@ONCE
@pytest.mark.parametrize(
    ("family", "values"),
    [("llama", 2 * 32 + 2 * 64 + 2 * 32 + 2 * 48), ("gpt2", 6 * 32 + 48), ("bert", 6 * 32 + 48)],
)
def test_a_layer_saves_two_sums_its_attentions_tensors_and_the_ffns_first_products(target, family, values):
    """Besides, each of up to seven LoRAs keeps 8 values, and each head one."""
    rates = {name: 0.1 for name in FAMILIES[family][2] if "drop" in name}
    layers = "n_layer" if family == "gpt2" else "num_hidden_layers"
    models = [pk.adapt(base(family, **rates, **{layers: n}), pk.LoRA(2, dropout=0.1, site="all")) for n in (2, 3)]
    two, three = (saved_values_a_token(model.to(target.device).train(), family, target) for model in models)
    assert values < three - two <= values + 7 * 8 + 4


@ONCE
@pytest.mark.parametrize("family", ["bert", "t5 gated", "gpt2", "gemma2", "vit"])
def test_with_dropout_the_kernels_agree_with_the_reference(target, family):
    rates = {name: 0.2 for name in FAMILIES[family][2] if "drop" in name}
    model = stirred(pk.adapt(base(family, **rates), pk.LoRA(2, dropout=0.1, site="all"), pk.ParallelAdapter(4)))
    inputs, found = batch(family, target.device), []
    for backend in (target.backend, "reference"):
        with pk.use_backend(backend):
            torch.manual_seed(1)
            found.append(results(model.to(target.device), inputs))
    assert_alike(*found)
    assert {"activate_backward", "add_norm_backward"} <= set(target.launched)


@ONCE
def test_a_result_that_was_changed_in_place_is_saved_and_not_made_again(target):
    x, up, down, weight = target.randn(5, 8), target.randn(8, 4), target.randn(4, 8), target.randn(8, 8)

    def gradient(backend):
        with pk.use_backend(backend):
            h = pk.ops.activate(x, "gelu").mul_(2)
            return torch.autograd.grad(pk.ops.lora_linear(h, weight, None, down, up).sum(), [x, down, weight])

    torch.testing.assert_close(gradient(target.backend), gradient("reference"))


@ONCE
def test_hooks_on_a_blocks_parts_still_run(target):
    _, fused = twins(with_lora("bert"), target)
    layer, calls = fused.get_base_model().bert.encoder.layer[0], []
    for module in (layer.output.dropout, layer.attention.output.LayerNorm):
        module.register_forward_hook(lambda *args: calls.append(1))
    fused(**batch("bert", target.device))
    assert len(calls) == 2


@pytest.mark.on("cpu")
@pytest.mark.usefixtures("our_products")
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_bfloat16_model_keeps_its_weights_and_makes_no_product_in_bfloat16(target, family):
    plain = with_lora(family, base(family).bfloat16(), target_modules=["q_proj", "c_attn"])
    exact, inputs = copy.deepcopy(plain).double(), batch(family)
    fused = pk.fuse(copy.deepcopy(plain), fused_loss=True)
    with torch.profiler.profile(record_shapes=True) as profile:
        ours = results(fused, inputs)
    vendors = [event for event in profile.events() if event.name in ("aten::mm", "aten::addmm", "aten::addmm_")]
    assert all(0 in event.input_shapes[0] for event in vendors) and "product" in target.launched
    assert [p.dtype for p in fused.parameters()] == [p.dtype for p in plain.parameters()]
    truth, theirs = results(exact, inputs), results(plain, inputs)
    assert ours["loss"].item() == pytest.approx(truth.pop("loss").item(), rel=2**-8)
    errors = [max((found[name] - truth[name]).abs().max() for name in truth) for found in (ours, theirs)]
    assert errors[0] <= 2 * errors[1]


@pytest.mark.on("cpu")
def test_a_cpu_with_the_instructions_is_left_to_the_vendor(target, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": True})
    monkeypatch.setattr(processor, "_described", processor._described.__wrapped__)
    results(pk.fuse(with_lora(model=base().bfloat16()), fused_loss=True), batch())
    assert "product" not in target.launched


@ONCE
def test_a_checkpointed_layer_saves_the_same_from_a_copy_of_its_input(target):
    plain, fused = twins(with_lora("bert", base("bert", num_hidden_layers=3)), target)
    fused.gradient_checkpointing_enable({"use_reentrant": False})
    inputs = batch("bert", target.device)
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor.detach().clone(), lambda tensor: tensor):
        assert_alike(results(fused, inputs), results(plain, inputs))
