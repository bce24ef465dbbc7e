"""What peft users do with a model goes on working once it is fused."""

import copy
from importlib.util import find_spec

import numpy as np
import peft
import pytest
import torch
import transformers
from harness.families import (
    assert_same_results,
    base,
    batch,
    lora_config,
    ran,
    real_logits,
    stirred,
    twins,
    with_lora,
    with_prefix,
)

import peft_kernels as pk
from peft_kernels.backends import rng
from peft_kernels.bench.timing import saved_for_backward

pytestmark = [pytest.mark.on("cpu", "gpu"), pytest.mark.oldest]
CLOSE = {"rtol": 1e-4, "atol": 1e-4}


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("bert", {"bias": "all"}),
        ("qwen2", {"bias": "lora_only"}),
        ("qwen2", {"lora_bias": True}),
        ("llama", {"use_rslora": True}),
        ("llama", {"lora_alpha": np.float32(3)}),
        ("llama", {"rank_pattern": {"q_proj": 70, "up_proj": 1}, "alpha_pattern": {"k_proj": 3}}),
        ("llama", {"target_modules": ["q_proj", "v_proj"], "layers_to_transform": [1]}),
        ("llama", {"modules_to_save": ["lm_head", "input_layernorm"]}),
        ("llama", {"target_modules": ["embed_tokens", "lm_head", "k_proj"]}),
        ("llama", {"init_lora_weights": "pissa"}),
        ("gpt2", {"target_modules": ["c_attn"], "bias": "all"}),
    ],
    ids=str,
)
def test_lora_options(target, family, options):
    plain, fused = twins(with_lora(family, **options), target)
    assert_same_results(fused, plain, batch(family, target.device))
    assert ran(target, "lora")


class SameMask(torch.nn.Module):
    """Dropout for plain peft, by the mask that the fused layer will draw."""

    def __init__(self, stream, seed):
        super().__init__()
        self.stream, self.seed = stream, seed

    def forward(self, x):
        row, col = (torch.arange(n, device=x.device) for n in x.flatten(0, -2).shape)
        return x * rng.keep_mask(self.seed, 0.3, self.stream, row[:, None], col).view_as(x) / 0.7


def test_dropout_is_pefts_given_the_same_masks(target, monkeypatch):
    seed = rng.draw_seed(target.device)
    monkeypatch.setattr(rng, "draw_seed", lambda device: seed)
    plain, fused = twins(with_lora(lora_dropout=0.3), target)
    inputs = batch(device=target.device)
    torch.testing.assert_close(real_logits(fused, inputs), real_logits(plain, inputs), **CLOSE)
    for path, layer in plain.named_modules():
        if isinstance(layer, peft.tuners.lora.Linear):
            stream = {"k_proj": 1, "v_proj": 2, "up_proj": 1}.get(path.split(".")[-1], 0)
            layer.lora_dropout["default"] = SameMask(stream, seed)
    assert_same_results(pk.fuse(fused, unpad=False).train(), plain.train(), inputs)


def test_less_is_saved_for_backward(target):
    sizes = []
    for model in twins(with_lora("gpt2", base("gpt2", attn_pdrop=0.1), lora_dropout=0.1), target):
        with saved_for_backward() as saved:
            model(**batch("gpt2", target.device, lengths=(99, 80)))
        sizes.append(sum(saved.values()))
    assert sizes[1] < 0.6 * sizes[0]


def test_several_adapters_switched_joined_disabled_and_mixed(target):
    model = with_lora()
    model.add_adapter("other", lora_config(r=9, target_modules=["q_proj", "v_proj"], init_lora_weights=False))
    models = plain, fused = twins(model, target)
    inputs = batch(device=target.device)
    for active in (["other"], ["default", "other"], ["default"]):
        for one in models:
            one.base_model.set_adapter(active)
        before = ran(target, "lora")
        assert_same_results(fused, plain, inputs)
        assert ran(target, "lora") > before
    with plain.disable_adapter(), fused.disable_adapter():
        torch.testing.assert_close(real_logits(fused, inputs), real_logits(plain, inputs), **CLOSE)
        assert "peft: the adapters are disabled" in str(pk.explain(fused))
    mixed = inputs | {"adapter_names": ["other", "__base__", "default"]}
    torch.testing.assert_close(fused.eval()(**mixed).logits, plain.eval()(**mixed).logits, **CLOSE)


def test_an_adapter_added_later_is_reported_until_fusing_again(target):
    plain, fused = twins(with_lora(target_modules=["q_proj"]), target)
    for model in (plain, fused):
        torch.manual_seed(1)
        model.add_adapter("later", lora_config(init_lora_weights=False))
        model.set_adapter("later")
    assert "peft: not fused; call pk.fuse(model)" in str(pk.explain(fused))
    assert_same_results(fused, plain, batch(device=target.device))
    assert {layer.backend for layer in pk.explain(pk.fuse(fused)).layers} == {target.backend}
    assert_same_results(fused, plain, batch(device=target.device))


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_merging(target, family):
    plain, fused = twins(with_lora(family), target)
    inputs = batch(family, target.device)
    expected = real_logits(plain, inputs)
    for change in (fused.merge_adapter, fused.unmerge_adapter):
        change()
        torch.testing.assert_close(real_logits(fused, inputs), expected, **CLOSE)
    merged = fused.merge_and_unload()
    assert list(merged.state_dict()) == list(base(family).state_dict())
    torch.testing.assert_close(real_logits(merged, inputs), expected, **CLOSE)
    torch.testing.assert_close(real_logits(pk.unfuse(merged), inputs), expected, **CLOSE)


@pytest.mark.parametrize("method", [with_lora, with_prefix])
def test_saved_files_are_the_same(target, tmp_path, method):
    def files(model, folder):
        model(**batch("roberta", target.device))
        model.save_pretrained(folder / "adapter")
        model.get_base_model().save_pretrained(folder / "base")
        return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*.*")}

    model = method("roberta").to(target.device)
    before = files(model, tmp_path / "plain")
    assert len(before) >= 4
    assert files(pk.fuse(model), tmp_path / "fused") == before


def test_a_disabled_prefix(target):
    plain, fused = twins(with_prefix(), target)
    inputs = batch(device=target.device)
    with plain.disable_adapter(), fused.disable_adapter():
        torch.testing.assert_close(fused(**inputs).logits, plain(**inputs).logits, **CLOSE)


def test_an_adapter_that_transformers_added(target):
    model = base()
    model.add_adapter(lora_config())
    plain, fused = twins(stirred(model), target)
    assert_same_results(fused, plain, batch(device=target.device))
    assert ran(target, "lora") == 8


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        (lora_config(alora_invocation_tokens=[3]), "there is no fused kernel for ALora"),
        (lora_config(lora_dropout=1.0), "its dropout is Dropout(p=1.0"),
        (peft.IA3Config(task_type="CAUSAL_LM"), "there is no fused kernel for ia3.Linear"),
        (peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3), "no fused kernel for prompt tuning"),
    ],
    ids=["aLoRA", "all dropped", "IA3", "prompt"],
)
def test_what_cannot_be_fused_runs_as_before_and_is_listed(target, config, reason):
    plain, fused = twins(stirred(peft.get_peft_model(base(), config)), target)
    assert_same_results(fused, plain, batch(device=target.device))
    assert ran(target, "lora") == 0
    assert any(layer.backend == "peft" and reason in layer.reason for layer in pk.explain(fused).layers)


@pytest.mark.parametrize("path", ["", "base_layer", "lora_A.default", "lora_B.default"])
@pytest.mark.parametrize("kind", ["before", "after"])
def test_users_hooks_still_run(target, path, kind):
    plain, fused = twins(with_lora(), target)
    for model in (plain, fused):
        module = model.get_base_model().model.layers[0].self_attn.v_proj.get_submodule(path)
        if kind == "before":
            module.register_forward_pre_hook(lambda module, args: (args[0].sin(),))
        else:
            module.register_forward_hook(lambda module, args, out: out.sin())
    assert_same_results(fused, plain, batch(device=target.device))


@pytest.mark.skipif(not find_spec("bitsandbytes"), reason="needs bitsandbytes")
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("bits", [4, 8])
def test_a_quantised_base_stays_and_the_update_is_fused(target, tmp_path, bits, autocast):
    base(hidden_size=64, intermediate_size=64).save_pretrained(tmp_path)
    config = transformers.BitsAndBytesConfig(**{f"load_in_{bits}bit": True})

    def load():
        torch.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_pretrained(
            tmp_path, quantization_config=config, device_map={"": target.device}
        )
        return with_lora(model=model)

    plain, fused = load(), pk.fuse(load())
    x = torch.randn(3, 5, 64, device=target.device, requires_grad=True)
    found = []
    for model in (fused, plain):  # one layer: a second quantisation would turn a rounding into a step
        layer = model.get_base_model().model.layers[0].mlp.up_proj
        with torch.autocast(target.device.type, torch.bfloat16, enabled=autocast):
            out = layer(x)
        found.append(
            (out, *torch.autograd.grad(out.sum(), [x, layer.lora_A.default.weight, layer.lora_B.default.weight]))
        )
    for ours, theirs in zip(*found, strict=True):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=(2e-2 if autocast else 1e-5) * theirs.abs().max().item())
    if not autocast:
        assert_same_results(fused, plain, batch(device=target.device), share=5e-5 if bits == 4 else 0.05)
        assert ran(target, "lora") == 1 + 8
    assert f"the update is fused, and the base layer, a Linear{bits}bit" in str(pk.explain(fused))
    assert isinstance(copy.deepcopy(layer), peft.tuners.lora.LoraLayer)
