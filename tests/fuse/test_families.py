"""A fused model of every family gives plain peft's numbers."""

import peft
import pytest
import torch
import transformers
from harness.families import (
    FAMILIES,
    GENERATORS,
    PREFIXED,
    assert_alike,
    assert_same_results,
    base,
    batch,
    ran,
    results,
    stirred,
    trainable,
    twins,
    with_lora,
    with_prefix,
)

import peft_kernels as pk
from peft_kernels.models.spec import families

pytestmark = [pytest.mark.on("cpu", "gpu"), pytest.mark.oldest]
METHODS = [(with_lora, family) for family in FAMILIES] + [(with_prefix, family) for family in PREFIXED]


def attentions(family):
    return 6 if family.split()[0] in ("bart", "mbart", "t5", "whisper") else 2


@pytest.mark.parametrize("implementation", [None, "eager"])
@pytest.mark.parametrize(("method", "family"), METHODS)
def test_loss_and_gradients(target, method, family, implementation):
    options = {"attn_implementation": implementation} if implementation else {}
    plain, fused = twins(method(family, base(family, **options)), target)
    assert_same_results(fused, plain, batch(family, target.device))
    assert ran(target, "attention") == attentions(family)
    assert bool(ran(target, "lora")) == (method is with_lora)
    assert {layer.backend for layer in pk.explain(fused).layers} == {target.backend}


@pytest.mark.sample(2)
@pytest.mark.newest
@pytest.mark.parametrize(("method", "family"), METHODS)
def test_32_steps_track_peft(target, method, family):
    batches = [batch(family, target.device) for _ in range(2)]

    def run(model):
        optimizer, losses = torch.optim.SGD(trainable(model).values(), lr=0.01, momentum=0.5), []
        for step in range(32):
            losses.append(results(model, batches[step % 2])["loss"])
            optimizer.step()
        return {"loss": torch.stack(losses)} | trainable(model)

    plain, fused = map(run, twins(method(family), target))
    assert plain["loss"][-2:].sum() < plain["loss"][:2].sum()
    assert_alike(fused, plain, 1e-3)


@pytest.mark.parametrize(
    ("family", "launches"),
    [("llama", 4), ("bert", 4), ("distilbert", 4), ("vit", 4), ("gpt2", 4), ("bart", 11), ("t5 gated", 11)],
)
def test_projections_of_one_input_are_one_launch(target, family, launches):
    model = pk.fuse(
        with_lora(family, exclude_modules={"bert": ["dense"], "vit": ["classifier"]}.get(family)), unpad=False
    )
    model.to(target.device)(**batch(family, target.device))
    assert ran(target, "lora") == 2 * (1 if family == "bert" else launches)


@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
@pytest.mark.parametrize("family", ["gpt2", "llama", "mistral"])
def test_left_padding_whose_last_pad_the_loss_reads(target, family, implementation):
    plain, fused = twins(with_lora(family, base(family, attn_implementation=implementation)), target)
    assert_same_results(fused, plain, batch(family, target.device, left=True))


def test_packed_rows_and_a_4d_mask(target):
    plain, fused = twins(with_lora(), target)
    inputs = batch(device=target.device, lengths=(9,))
    del inputs["attention_mask"]
    positions = torch.tensor([[0, 1, 2, 3, 0, 1, 2, 0, 1]], device=target.device)
    assert_same_results(fused, plain, inputs | {"position_ids": positions, "use_cache": False})
    mask = torch.randn(1, 1, 9, 9, device=target.device).masked_fill(
        torch.ones(9, 9, device=target.device).triu(1) > 0, -1e9
    )
    assert_same_results(fused, plain, inputs | {"attention_mask": mask})
    assert ran(target, "attention") == 4


@pytest.mark.sample(10)
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize(("method", "family"), METHODS)
def test_checkpointing_two_passes_then_one_backward(target, method, family, reentrant):
    plain, fused = twins(method(family), target)
    fused.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_same_results(fused, plain, batch(family, target.device), batch(family, target.device, lengths=(5, 5)))
    assert ran(target, "attention") > 2 * attentions(family)  # layers were replayed


@pytest.mark.sample(6)
@pytest.mark.parametrize(("method", "family"), [(m, f) for m, f in METHODS if f in GENERATORS])
def test_generation(target, method, family):
    plain, fused = twins(method(family).eval(), target)
    inputs = batch(family, target.device, left=FAMILIES[family][1] == "CAUSAL_LM")
    del inputs["labels"]
    static = [{"cache_implementation": "static", "disable_compile": True}] if method is with_lora else []
    for options in ({}, {"num_beams": 2}, *static):
        options |= {"max_new_tokens": 4, "return_dict_in_generate": True, "output_logits": True, "do_sample": False}
        ours, theirs = (model.generate(**inputs, **options) for model in (fused, plain))
        assert torch.equal(ours.sequences, theirs.sequences)
        torch.testing.assert_close(ours.logits, theirs.logits, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("family", "length", "apart"),
    [
        ("roberta", 4, 2),
        ("llama", 4, 2),
        ("gpt2", 4, 2),
        ("bart", 4, 2),
        ("gemma2", 4, 1),
        ("gemma3_text", 9, 1),
        ("mistral", 4, 0),
        ("t5", 4, 0),
    ],
)
def test_a_prefix_is_concatenated_only_where_a_window_or_a_bias_needs_it(target, monkeypatch, family, length, apart):
    shapes = []

    def attention(*args, original=pk.ops.prefix_attention, **options):
        shapes.append(None if args[3] is None else tuple(args[3].shape[::2]))
        return original(*args, **options)

    monkeypatch.setattr(pk.ops, "prefix_attention", attention)
    plain, fused = twins(with_prefix(family, length=length, prefix_projection=True, encoder_hidden_size=8), target)
    assert_same_results(fused, plain, batch(family, target.device) | {"use_cache": False})
    assert [shape for shape in shapes if shape] == [(1, length)] * apart


def test_a_cache_that_is_asked_for_holds_the_prefix_and_the_input(target):
    inputs = batch(device=target.device)
    plain, fused = (model(**inputs, use_cache=True)[2].layers[1].keys for model in twins(with_prefix(), target))
    assert plain.shape[2] == 4 + 9
    seen = torch.nn.functional.pad(inputs["attention_mask"], (4, 0), value=1)
    torch.testing.assert_close(fused, plain * seen[:, None, :, None])


@pytest.mark.may_launch_nothing
def test_a_prefix_survives_checkpointing_on_an_attention_that_is_not_ours(target):
    plain, fused = twins(
        with_prefix("gpt2", base("gpt2", attn_implementation="eager", reorder_and_upcast_attn=True)), target
    )
    fused.gradient_checkpointing_enable()
    assert_same_results(fused, plain, batch("gpt2", target.device))
    assert "eager: reorder_and_upcast_attn is set" in str(pk.explain(fused))


@pytest.mark.parametrize("family", ["gpt2", "t5", "gemma2"])
def test_attention_weights_are_still_returned(target, family):
    plain, fused = twins(with_lora(family, base(family, attn_implementation="eager")), target)
    inputs, key = batch(family, target.device), "cross_attentions" if family == "t5" else "attentions"
    expected = plain(**inputs, output_attentions=True)[key]
    assert len(expected) == 2
    torch.testing.assert_close(fused(**inputs, output_attentions=True)[key], expected, rtol=1e-4, atol=1e-5)


@pytest.mark.may_launch_nothing
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_replay_drops_the_same_weights_as_a_pass_that_returned_them(target, reentrant):
    found = []
    models = twins(with_lora("gpt2", base("gpt2", attn_implementation="eager", attn_pdrop=0.3)), target)
    for model in models:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        torch.manual_seed(0)
        found.append(results(model, batch("gpt2", target.device) | {"output_attentions": True}))
    assert_alike(*found)


def test_a_model_without_peft_gets_fused_attention(target):
    plain, fused = twins(base("t5").train(), target)
    assert_same_results(fused, plain, batch("t5", target.device))
    assert ran(target, "attention") == 6


def test_gemma3_with_a_vision_tower(target):
    vision = {
        "hidden_size": 16,
        "num_attention_heads": 2,
        "intermediate_size": 16,
        "num_hidden_layers": 1,
        "image_size": 8,
        "patch_size": 4,
    }
    config = transformers.Gemma3Config(
        text_config=FAMILIES["gemma3_text"][2], vision_config=vision, mm_tokens_per_image=4, image_token_index=49
    )
    plain, fused = twins(with_lora(model=transformers.Gemma3ForConditionalGeneration(config)), target)
    inputs = batch(device=target.device, lengths=(9,))
    inputs["input_ids"].clamp_(max=48)[0, 1:5] = 49
    image = {
        "pixel_values": torch.randn(1, 3, 8, 8, device=target.device),
        "token_type_ids": (inputs["input_ids"] == 49).long(),
    }
    assert_same_results(fused, plain, inputs | image)
    assert ran(target, "attention") == 2
    assert "a pass of text does not run it" in str(pk.explain(fused))


def test_a_registered_family_overrides_discovery(target, monkeypatch):
    plain, fused = twins(with_lora(model=base("granite", like="llama")), target)
    inputs = batch(device=target.device)
    assert_same_results(fused, plain, inputs)
    assert (ran(target, "lora"), ran(target, "attention")) == (8, 2)

    monkeypatch.setitem(families.FAMILIES, "granite", None)  # so that it is forgotten afterwards
    pk.register_family("granite", pk.Family((pk.Stack("", "layers", (pk.SubLayer("self", "attention"),)),)))
    with pytest.warns(pk.FallbackWarning, match=r"has no layers\.\*\.attention"):
        assert "which the family 'granite' names" in str(pk.explain(pk.fuse(fused)))
    pk.register_family("granite", "llama")
    assert_same_results(pk.fuse(fused), plain, inputs)
    assert (ran(target, "lora"), ran(target, "attention")) == (8 + 8, 2 + 2)


class Retriever(transformers.BertPreTrainedModel):
    def __init__(self, config):
        super().__init__(config)
        self.encoder = transformers.BertModel(config)

    def forward(self, labels, **inputs):
        return transformers.utils.ModelOutput(loss=self.encoder(**inputs).pooler_output.square().mean())


def test_a_users_own_model_around_a_known_one(target):
    plain, fused = twins(with_lora(model=Retriever(base("bert").config), task_type=None), target)
    assert_same_results(fused, plain, batch("bert", target.device))
    assert {layer.backend for layer in pk.explain(fused).layers} == {target.backend}


def test_a_hook_on_an_eager_attention_gets_its_weights(target):
    seen = []
    for model in twins(with_lora(model=base(attn_implementation="eager")), target):
        model.get_base_model().model.layers[0].self_attn.register_forward_hook(lambda _, args, out: seen.append(out[1]))
        torch.manual_seed(0)
        model(**batch(device=target.device))
    torch.testing.assert_close(*seen)
    assert ran(target, "attention") == 1


@pytest.mark.parametrize("family", ["gpt2", "llama", "t5", "bart"])
def test_sampling_from_a_prefixed_model_in_the_middle_of_checkpointed_training(target, family):
    plain, fused = twins(with_prefix(family), target)
    fused.gradient_checkpointing_enable()
    inputs = batch(family, target.device, lengths=(5, 5))
    with torch.no_grad():
        torch.testing.assert_close(fused(**inputs).loss, plain(**inputs).loss)
    options = {
        "input_ids": inputs["input_ids"],
        "max_new_tokens": 3,
        "return_dict_in_generate": True,
        "output_logits": True,
    }
    torch.testing.assert_close(fused.generate(**options).logits, plain.generate(**options).logits, rtol=1e-4, atol=1e-4)
    assert all(
        module.gradient_checkpointing
        for module in fused.modules()
        if hasattr(module, "gradient_checkpointing") and "_gradient_checkpointing_func" in vars(module)
    )


def test_a_cache_that_a_pass_left_unfilled_is_refused(target):
    model = pk.fuse(with_prefix(model=base(use_cache=False))).to(target.device)
    ids, cache = batch(device=target.device)["input_ids"], model.get_prompt(3)
    model.get_base_model()(ids, past_key_values=cache)
    with pytest.raises(RuntimeError, match="did not fill it"):
        model.get_base_model()(ids, past_key_values=cache)


def test_a_model_that_is_not_from_transformers(target):
    network = torch.nn.Sequential(torch.nn.Linear(5, 7), torch.nn.ReLU(inplace=True), torch.nn.Linear(7, 2))
    plain, fused = twins(stirred(peft.get_peft_model(network, peft.LoraConfig(target_modules=["0", "2"]))), target)
    x = torch.randn(5, device=target.device)
    ours, theirs = (torch.autograd.grad(model(x).sum(), list(trainable(model).values())) for model in (fused, plain))
    torch.testing.assert_close(ours, theirs)
    assert ran(target, "lora") == 2
