"""A discovered model loses its padding only as far as its results stay what they were."""

import pytest
import torch
import transformers as hf
from harness import families
from harness.architectures import inputs_for, small_settings, tiny, under_peft
from harness.families import assert_alike, assert_same_results, results, stirred, twins
from torch import nn

import peft_kernels as pk

pytestmark = [pytest.mark.oldest, pytest.mark.on("cpu")]


def report(model):
    return " ".join(pk.explain(model).last_call)


def saved_bytes(model, inputs):
    weights, saved = {p.untyped_storage().data_ptr() for p in model.parameters()}, {}

    def count(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
        loss = model(**inputs).loss
    assert loss.requires_grad
    return sum(size for address, size in saved.items() if address not in weights)


@pytest.mark.parametrize("model_type", ["phi3", "modernbert", "mpnet", "deberta-v2", "deepseek_v3", "gpt_oss", "mt5"])
def test_backward_keeps_little_of_the_padding(target, model_type):
    model = pk.fuse(under_peft(tiny(model_type))).eval()
    padded, full = (saved_bytes(model, inputs_for(model, lengths)) for lengths in ((48, 4, 9, 6), (48,) * 4))
    assert padded < 0.65 * full


@pytest.mark.parametrize("model_type", ["convbert", "nystromformer", "yoso"])
def test_a_model_that_mixes_padding_into_tokens_keeps_it(target, model_type):
    plain, fused = twins(under_peft(tiny(model_type)), target)
    assert_same_results(fused.eval(), plain.eval(), inputs_for(plain))
    assert "padded positions changed its results" in report(fused)


def test_arithmetic_that_changes_far_out_in_a_row(target):
    """Llama 4 scales its queries by their place among all that it is given."""
    base = tiny("llama4_text", floor_scale=16, no_rope_layers=[0, 0, 0], attn_scale=9.0)
    plain, fused = twins(families.with_lora(model=base, target_modules=["q_proj", "v_proj"]), target)
    assert_same_results(fused, plain, inputs_for(plain), share=1e-3)
    assert "module by module" in report(fused)


@pytest.mark.parametrize("fused_loss", [False, True])
@pytest.mark.parametrize("model_type", ["mixtral", "qwen3_moe"])
def test_the_routers_loss_stays(target, model_type, fused_loss):
    plain, fused = twins(under_peft(tiny(model_type, output_router_logits=True, router_aux_loss_coef=0.5)), target)
    assert_same_results(pk.fuse(fused, fused_loss=fused_loss), plain, inputs := inputs_for(plain), share=1e-3)
    assert "ran packed" in report(fused) and ("without logits" in report(fused)) == fused_loss
    torch.testing.assert_close(fused(**inputs).aux_loss, plain(**inputs).aux_loss)


@pytest.mark.parametrize("model_type", ["phi3", "bloom", "minimax"])
def test_hidden_states_come_back_with_their_shape(target, model_type):
    plain, fused = twins(under_peft(tiny(model_type)), target)
    inputs = inputs_for(plain) | {"output_hidden_states": True}
    real = inputs["attention_mask"].bool()
    for ours, theirs in zip(fused(**inputs).hidden_states, plain(**inputs).hidden_states, strict=True):
        torch.testing.assert_close(ours[real], theirs[real], atol=1e-4, rtol=1e-4)
        assert not ours[~real].any()


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("model_type", ["deberta-v2", "bloom", "deepseek_v3"])
def test_modules_are_packed_again_in_a_replay(target, model_type, reentrant):
    model = stirred(pk.adapt(tiny(model_type), pk.MAM(2, 4, prefix_hidden=None), pk.LoRA(site="all")))
    expected = results(pk.fuse(model, unpad=False), inputs := inputs_for(model))
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_alike(results(pk.fuse(model, unpad=True), inputs), expected, share=1e-3)
    assert "module by module" in report(model)


@pytest.mark.parametrize("model_type", ["mpnet", "phi3"])
def test_under_autocast(target, model_type):
    plain, fused = twins(under_peft(tiny(model_type)), target)
    inputs = inputs_for(plain)
    exact = results(plain, inputs)
    with torch.autocast("cpu", torch.bfloat16):
        ours, theirs = results(fused, inputs), results(plain, inputs)
    errors = [torch.cat([(own[name] - exact[name]).flatten() for name in exact]).norm() for own in (ours, theirs)]
    assert errors[0] <= 3 * errors[1]


def test_an_argument_that_no_probe_tried_keeps_the_padding(target):
    plain, fused = twins(under_peft(tiny("layoutlm")), target)
    assert_same_results(
        fused, plain, (inputs := inputs_for(plain)) | {"bbox": torch.ones(*inputs["input_ids"].shape, 4).long()}
    )
    assert "the call brings bbox" in report(fused)


def llava():
    vision = hf.CLIPVisionConfig(**small_settings("clip_vision_model") | {"patch_size": 16})
    text = hf.AutoConfig.for_model("granite", **small_settings("granite"))
    config = hf.LlavaConfig(vision_config=vision, text_config=text, image_token_index=1, image_seq_length=4)
    model = hf.LlavaForConditionalGeneration(config)
    inputs = inputs_for(model, (12, 6))
    with_images = inputs | {"pixel_values": torch.randn(2, 3, 32, 32), "input_ids": inputs["input_ids"].clone()}
    with_images["input_ids"][:, :4] = 1
    return model, inputs, with_images


def test_the_language_model_inside_a_multimodal_one(target, tmp_path):
    base, text, with_images = llava()
    model = stirred(pk.adapt(base, pk.MAM(2, 4, prefix_hidden=None), pk.LoRA(site="all")))
    assert all(name.startswith("model.language_model.") for name in results(model, text) if name != "loss")
    assert "ran packed" in report(model) and "module by module" not in report(model)
    found = results(model, with_images)
    assert "module by module" in report(model)
    pk.save(model, tmp_path)
    assert_alike(found, results(pk.load(pk.remove_adapter(model, "default"), tmp_path, unpad=False), with_images))


def test_a_vision_tower_is_replayed_as_it_ran(target):
    base, _, with_images = llava()
    plain, fused = twins(under_peft(base), target)
    fused.gradient_checkpointing_enable()
    assert_same_results(fused, plain, with_images, share=1e-3)


class OwnConfig(hf.PreTrainedConfig):
    model_type = "an_architecture_of_the_users"
    vocab_size, hidden_size, pad_token_id = 90, 24, 0


class DropRows(nn.Module):
    def forward(self, x):
        return x * (torch.rand(len(x), 1, 1) < 0.5) if self.training else x


class OwnLayer(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.drop = nn.LayerNorm(24), nn.LayerNorm(24), DropRows()
        self.mixer, self.wide, self.narrow = OwnAttention(), nn.Linear(24, 40), nn.Linear(40, 24)

    def forward(self, x, hidden):
        x = x + self.drop(self.mixer(self.first(x), hidden))
        return x + self.narrow(self.wide(self.second(x)).tanh())


class OwnAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.into, self.out = nn.Linear(24, 72), nn.Linear(24, 24)

    def forward(self, x, hidden):
        q, k, v = self.into(x).unflatten(-1, (3, 3, 8)).permute(2, 0, 3, 1, 4)
        weights = (q @ k.mT / 8**0.5).masked_fill(hidden, -1e9).softmax(-1)
        return self.out((weights @ v).transpose(1, 2).flatten(2))


class OwnModel(hf.PreTrainedModel):
    config_class = OwnConfig

    def __init__(self, config):
        super().__init__(config)
        self.embed_tokens, self.blocks = nn.Embedding(90, 24), nn.ModuleList(OwnLayer() for _ in range(3))

    def forward(self, input_ids, attention_mask):
        x = self.embed_tokens(input_ids)
        for block in self.blocks:
            x = block(x, attention_mask[:, None, None] == 0)
        return hf.modeling_outputs.BaseModelOutput(x)


class OwnClassifier(hf.PreTrainedModel):
    config_class, base_model_prefix = OwnConfig, "body"

    def __init__(self, config):
        super().__init__(config)
        self.body, self.score = OwnModel(config), nn.Linear(24, 2)

    def forward(self, input_ids, attention_mask, labels=None, return_dict=True):
        logits = self.score(self.body(input_ids, attention_mask)[0][:, 0])
        loss = None if labels is None else nn.functional.cross_entropy(logits, labels)
        return hf.modeling_outputs.SequenceClassifierOutput(loss, logits)


def test_a_class_defined_outside_transformers(target):
    plain, fused = twins(under_peft(OwnClassifier(OwnConfig())), target)
    inputs, found = inputs_for(plain), []
    for model in (fused, plain):
        torch.manual_seed(1)  # its rows are dropped one by one, as before
        found.append(results(model, inputs))
    assert_alike(*found)
    assert "ran packed" in report(fused)
    model = stirred(pk.adapt(OwnClassifier(OwnConfig()), pk.MAM(2, 4, prefix_hidden=None), pk.LoRA(site="all"))).eval()
    found = results(model, inputs)
    assert sum(".lora." in name for name in found) == 2 * 4 * 3 and all(grad.any() for grad in found.values())
    assert_alike(found, results(pk.fuse(model, unpad=False), inputs))


def test_the_users_module_in_a_discovered_model_sees_the_padding(target):
    plain, fused = twins(under_peft(tiny("phi3")), target)
    for model in (plain, fused):
        model.get_base_model().model.layers[1].resid_mlp_dropout = DropRows()
    assert_same_results(fused.eval(), plain.eval(), inputs_for(plain))
    assert "has a forward of its own" in report(fused)


class Pooled(nn.Module):
    """A head of the user's own, which may forget the mask."""

    def __init__(self, encoder, masks=True):
        super().__init__()
        self.encoder, self.masks = encoder, masks

    def forward(self, input_ids, attention_mask, labels):
        states = self.encoder(input_ids=input_ids, attention_mask=attention_mask)[0]
        pooled = (states * attention_mask[..., None] if self.masks else states).mean(1)
        return hf.modeling_outputs.SequenceClassifierOutput(nn.functional.cross_entropy(pooled, labels), pooled)


class PooledBert(hf.BertPreTrainedModel):
    def __init__(self, config):
        super().__init__(config)
        self.bert = hf.BertModel(config, add_pooling_layer=False)

    def forward(self, words, real, labels):
        return Pooled(self.bert)(words, real, labels)


@pytest.mark.parametrize("model_type", ["bert", "mpnet", "modernbert", "qwen3"])
def test_always_unpads_a_bare_encoder(target, model_type):
    base = tiny(model_type)
    plain, fused = twins(Pooled(under_peft(base.base_model)), target)
    inputs = inputs_for(base) | {"labels": torch.arange(4)}
    fused(**inputs)
    assert "no head that we know" in report(fused)
    assert_same_results(pk.fuse(fused, unpad="always"), plain, inputs, share=1e-3)
    assert "ran packed" in report(fused) and pk.explain(fused).summary[-1] == "padding: removed"
    fused.masks = False
    with pytest.raises(RuntimeError, match="unpad=False"):
        results(fused, inputs)


@pytest.mark.parametrize("method", [pk.LoRA(), pk.MAM(2, 4), pk.Prompt(3)], ids=["LoRA", "MAM", "Prompt"])
def test_always_unpads_under_a_subclass_with_its_own_arguments(target, method):
    model, batch = stirred(pk.adapt(PooledBert(families.config("bert")), method)), families.batch("bert")
    inputs = {"words": batch["input_ids"], "real": batch["attention_mask"], "labels": batch["labels"]}
    expected = results(model, inputs)
    assert_alike(results(pk.fuse(model, unpad="always"), inputs), expected)
    assert "ran packed" in report(model) and pk.explain(model).summary[-1] == "padding: removed"


def test_always_changes_nothing_for_a_head_that_we_know(target):
    plain, fused = twins(families.with_lora("bert"), target)
    assert_same_results(pk.fuse(fused, unpad="always"), plain, families.batch("bert"))
    assert pk.explain(fused).last_call[-1] == "the last layer ran on each row's first token"
    with pytest.raises(TypeError, match="or 'always', not 'yes'"):
        pk.fuse(fused, unpad="yes")
