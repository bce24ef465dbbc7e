"""peft's `use_dora=True` under `fuse` gives peft's results and gradients."""

import copy
from unittest import mock

import peft
import pytest
import torch
from harness.families import (
    assert_alike,
    assert_same_results,
    base,
    batch,
    lora_config,
    quantised,
    ran,
    real_logits,
    results,
    stirred,
    twins,
    with_lora,
)
from peft.tuners.lora.dora import DoraLinearLayer

import peft_kernels as pk
from peft_kernels.backends import rng
from peft_kernels.bench.timing import saved_for_backward
from peft_kernels.models.layers import dequantise

pytestmark = [pytest.mark.on("cpu", "gpu"), pytest.mark.oldest]
CLOSE = {"rtol": 1e-4, "atol": 1e-4}


def with_dora(family="llama", model=None, **options):
    model = with_lora(family, model, use_dora=True, **options)
    for bias in (p for name, p in model.named_parameters() if name.endswith("base_layer.bias")):
        bias.data.normal_(0, 0.1)
    return model


def layers(model):
    return [module for module in model.modules() if isinstance(module, peft.tuners.lora.LoraLayer)]


def without_pefts_code():
    return mock.patch.object(DoraLinearLayer, "get_weight_norm", side_effect=AssertionError("peft's DoRA ran"))


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {}),
        ("bert", {"bias": "all"}),
        ("qwen2", {"use_rslora": True}),
        ("gpt2", {"bias": "lora_only"}),
        ("t5", {}),
        ("llama", {"rank_pattern": {"q_proj": 70, "up_proj": 1}, "alpha_pattern": {"k_proj": 3}}),
        ("llama", {"target_modules": ["lm_head", "k_proj", "up_proj"]}),
    ],
    ids=str,
)
def test_results_and_gradients(target, family, options):
    plain, fused = twins(with_dora(family, **options), target)
    inputs = batch(family, target.device)
    with without_pefts_code():
        found = results(fused, inputs)
    assert_alike(found, results(plain, inputs))
    assert ran(target, "lora") == 8 if (family, options) == ("llama", {}) else ran(target, "lora")  # q, k and v share
    assert {row.backend for row in pk.explain(fused).layers if "oRA" in row.method} == {target.backend}


def test_small_steps_of_inference_are_fused_too_and_see_a_changed_weight(target):
    plain, fused = twins(with_dora(), target)
    inputs = batch(device=target.device)
    for _ in range(2):
        with torch.no_grad(), pk.use_backend("auto"):
            expected = real_logits(plain, inputs)
            with without_pefts_code():
                torch.testing.assert_close(real_logits(fused, inputs), expected, **CLOSE)
        for layer in layers(plain) + layers(fused):
            layer.base_layer.weight.data.mul_(3)


def same_masks(plain, target, monkeypatch):
    seed = rng.draw_seed(target.device)
    monkeypatch.setattr(rng, "draw_seed", lambda device: seed)

    def dropped(module, args, _):
        return rng.dropped(args[0].flatten(0, -2), seed, module.p).view_as(args[0])

    for dropout in (dropout for layer in layers(plain) for dropout in layer.lora_dropout.values()):
        if isinstance(dropout, torch.nn.Dropout):
            dropout.register_forward_hook(dropped)


@pytest.mark.parametrize("family", ["qwen2", "gpt2"])
def test_dropout_is_pefts_given_the_same_masks(target, monkeypatch, family):
    plain, fused = twins(with_dora(family, lora_dropout=0.3), target)
    inputs = batch(family, target.device)
    torch.testing.assert_close(real_logits(fused, inputs), real_logits(plain, inputs), **CLOSE)
    same_masks(plain, target, monkeypatch)
    assert_same_results(pk.fuse(fused, unpad=False).train(), plain.train(), inputs)


@pytest.mark.parametrize("rate", [None, 0.0, 0.3], ids=["no dropout", "dropout switched off", "dropout"])
def test_several_adapters_with_and_without_dora(target, monkeypatch, rate):
    model, dropout = with_dora("qwen2"), 0.0 if rate is None else 0.3
    model.add_adapter("lora", lora_config(r=9, target_modules=["q_proj", "v_proj"]))
    model.add_adapter("dora", lora_config(r=3, use_dora=True, lora_dropout=dropout))
    model.base_model.set_adapter(["default", "lora", "dora"])
    for layer in layers(stirred(model)):
        layer.lora_dropout["dora"].p = rate
    plain, fused = twins(model, target)
    same_masks(plain, target, monkeypatch)
    for active in (["default", "lora", "dora"], ["lora", "default"], ["lora"]):
        for one in (plain, pk.fuse(fused, unpad=False)):
            one.base_model.set_adapter(active)
        inputs = batch("qwen2", target.device)
        with without_pefts_code():
            found = results(fused, inputs)
        assert_alike(found, results(plain, inputs))


def test_disabled_and_merged(target):
    plain, fused = twins(with_dora("gpt2"), target)
    inputs = batch("gpt2", target.device)
    expected = real_logits(plain, inputs)
    with plain.disable_adapter(), fused.disable_adapter():
        torch.testing.assert_close(real_logits(fused, inputs), real_logits(plain, inputs), **CLOSE)
    for change in (fused.merge_adapter, fused.unmerge_adapter):
        change()
        torch.testing.assert_close(real_logits(fused, inputs), expected, **CLOSE)
    with pytest.raises(ValueError, match="DoRA"):
        fused(**inputs, adapter_names=["default"] * 3)


@pytest.mark.parametrize("way", ["half base", "all half", "autocast"])
def test_half_precision_is_as_close_to_float64_as_pefts(target, way):
    model = with_dora(model=base().to(torch.float32 if way == "autocast" else torch.bfloat16))
    plain, fused = twins(model.bfloat16() if way == "all half" else model, target)
    inputs = batch(device=target.device, lengths=(40, 33, 25))
    with torch.autocast(target.device.type, torch.bfloat16, enabled=way == "autocast"):
        theirs = results(plain, inputs)
        with without_pefts_code():
            ours = results(fused, inputs)
    exact = results(copy.deepcopy(plain).double(), inputs)
    for kind in ("lora_A", "lora_B", "magnitude"):
        errors = [
            sum((some[n] - exact[n]).square().sum() for n in exact if kind in n) ** 0.5 for some in (ours, theirs)
        ]
        assert errors[0] <= 2 * errors[1], kind


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("dropout", [0.0, 0.2])
def test_checkpointing_changes_nothing(target, dropout, reentrant):
    whole, inputs = pk.fuse(with_dora(lora_dropout=dropout).to(target.device)), batch(device=target.device)
    checkpointed, found = copy.deepcopy(whole), []
    checkpointed.gradient_checkpointing_enable({"use_reentrant": reentrant})
    for model in (checkpointed, whole):
        torch.manual_seed(1)
        found.append(results(model, inputs))
    assert_alike(*found)


@pytest.mark.newest
@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("dropout", [0.0, 0.3])
def test_torch_compile_makes_one_graph(target, monkeypatch, dropout, backend):
    torch.compiler.reset()
    plain, fused = twins(with_dora("qwen2", base("qwen2", num_hidden_layers=1), lora_dropout=dropout), target)
    same_masks(plain, target, monkeypatch)
    fused.get_input_embeddings()._forward_hooks.clear()  # the compiler cannot trace transformers' requires_grad hook
    fused.compile(backend=backend, fullgraph=True)
    assert_same_results(fused, plain, batch("qwen2", target.device))
    assert ran(target, "lora")


def test_the_ffns_results_serve_for_the_magnitudes_gradient_unless_a_hook_could_edit_them(target):
    def saved_bytes(model):
        with saved_for_backward() as saved:
            model(**inputs)
        return sum(saved.values())

    inputs, options = batch(device=target.device, lengths=(300, 300)), {"target_modules": ["gate_proj", "up_proj"]}
    plain, fused = twins(with_dora(**options), target)
    one_result = 4 * 600 * plain.config.intermediate_size
    assert saved_bytes(fused) - saved_bytes(pk.fuse(with_lora(**options).to(target.device))) < one_result / 4
    for layer in layers(plain) + layers(fused):
        layer.lora_magnitude_vector.default.weight.data[::2] = 0
    assert_same_results(fused, plain, inputs)
    for layer in layers(plain) + layers(fused):
        layer.register_forward_hook(lambda module, args, y: (y.data.add_(1), None)[1])
    assert_same_results(fused, plain, inputs)


@pytest.mark.parametrize(
    ("path", "part"), [("lora_magnitude_vector.default", "magnitude"), ("base_layer", "base layer")]
)
def test_a_hook_on_a_part_that_is_read_runs_and_is_listed(target, path, part):
    plain, fused = twins(with_dora(), target)
    for model in (plain, fused):
        layers(model)[2].get_submodule(path).register_forward_hook(lambda module, args, out: out.sin())
    assert_same_results(fused, plain, batch(device=target.device))
    [row] = (row for row in pk.explain(fused).layers if row.backend == "peft")
    assert row.reason == f"its {part} has hooks, which have to run"


@pytest.mark.parametrize("dropout", [0.0, 0.3])
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("bits", [4, 8])
def test_a_quantised_weight_is_dequantised_at_most_once_and_not_saved(target, monkeypatch, bits, autocast, dropout):
    def load():
        torch.manual_seed(0)
        model = quantised(base("qwen2", hidden_size=64, intermediate_size=128), torch.float32, target.device, bits=bits)
        return with_dora("qwen2", model, lora_dropout=dropout)

    plain, fused, found = load(), pk.fuse(load()), []
    same_masks(plain, target, monkeypatch)
    x = target.randn(3, 5, 64)
    for model in (fused, plain):  # one layer: a second quantisation would turn a rounding into a step
        layer = layers(model)[0]
        with (
            torch.autocast(target.device.type, torch.bfloat16, enabled=autocast),
            mock.patch.object(dequantise, "dequantised", wraps=dequantise.dequantised) as dequantised,
            saved_for_backward() as saved,
        ):
            out = layer(x)
        if model is fused:
            assert dequantised.call_count == (bits == 8 or target.backend == "triton") and ran(target, "lora") == 1
            assert not {n * layer.in_features * layer.out_features for n in (2, 4)} & set(saved.values())
        found.append((out, *torch.autograd.grad(out.sum(), [x, *(p for p in layer.parameters() if p.requires_grad)])))
    for ours, theirs in zip(*found, strict=True):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=(2e-2 if autocast else 1e-5) * theirs.abs().max().item())
