"""Who sees whom is what the unfused model would do, however it came to that."""

import sys

import pytest
import torch
import transformers as hf
from harness import families
from harness.pairs import HOWS, assert_same_step, build, pair, step
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

pytestmark = [
    pytest.mark.on("cpu"),
    pytest.mark.oldest,
    pytest.mark.parametrize("how", HOWS),
]
either_attention = pytest.mark.parametrize("attention", ["sdpa", "eager"])
every_padding = pytest.mark.parametrize("padding", ["right", "left", "none", "no mask"])


def batch(family, padding):
    lengths = (9, 4, 6) if padding in ("right", "left") else (9, 9, 9)
    inputs = families.batch(family, lengths=lengths, left=padding == "left")
    if padding == "left" and inputs["labels"].shape == inputs["input_ids"].shape:
        inputs["labels"][inputs["attention_mask"].cumsum(1) == 1] = -100  # a padded position would predict it
    if padding == "no mask":
        del inputs["attention_mask"]
    return inputs


def attentions(model):
    return [module for module in model.modules() if "is_causal" in vars(module)]


def flag_on(holders, value):
    def change(model):
        for holder in holders(model):
            holder.is_causal = value

    return change


HOLDERS = {
    "config": lambda model: [model.config],
    "modules": attentions,
    "last module": lambda model: attentions(model)[-1:],
    "config and modules": lambda model: [model.config, *attentions(model)],
}
PLACES = [("config", "before"), ("modules", "before"), *((where, "after") for where in HOLDERS)]
FLIPS = [("llama", False), ("gpt2", False), ("bert", True), ("bart", False), ("bart", True)]


@pytest.mark.sample(8)
@either_attention
@every_padding
@pytest.mark.parametrize(("where", "when"), PLACES)
@pytest.mark.parametrize(("family", "value"), [("llama", False), ("bert", True), ("bart", True)])
def test_is_causal_as_an_attribute(target, family, value, where, when, padding, attention, how):
    ours, plain = pair(how, family, attn_implementation=attention, **{when: flag_on(HOLDERS[where], value)})
    assert_same_step(ours, plain, batch(family, padding))


@pytest.mark.sample(3)
@either_attention
@every_padding
@pytest.mark.parametrize(("family", "value"), FLIPS)
def test_is_causal_in_one_call(target, family, value, padding, attention, how):
    (ours, plain), inputs = pair(how, family, attn_implementation=attention), batch(family, padding)
    assert_same_step(ours, plain, inputs | {"is_causal": value})
    assert_same_step(ours, plain, inputs)


@pytest.mark.sample(3)
@either_attention
@every_padding
def test_a_call_turns_causality_on_again(target, padding, attention, how):
    ours, plain = pair(how, attn_implementation=attention, before=flag_on(HOLDERS["config and modules"], False))
    assert_same_step(ours, plain, batch("llama", padding) | {"is_causal": True})


@pytest.mark.sample(3)
@either_attention
@every_padding
def test_an_encoder_built_as_a_decoder(target, padding, attention, how):
    assert_same_step(*pair(how, "bert", attn_implementation=attention, is_decoder=True), batch("bert", padding))


@pytest.mark.sample(3)
@every_padding
@pytest.mark.parametrize("classifies", [False, True])
@pytest.mark.parametrize(  # Gemma 2's soft cap rules out SDPA
    ("family", "attention"), [("gemma2", "eager"), ("gemma3_text", "eager"), ("gemma3_text", "sdpa")]
)
def test_bidirectional_gemma(target, family, classifies, padding, attention, how):
    inputs = batch(family, padding) | ({"labels": torch.tensor([0, 1, 1])} if classifies else {})
    make = hf.AutoModelForSequenceClassification.from_config if classifies else None
    ours, plain = pair(how, family, make=make, attn_implementation=attention, use_bidirectional_attention=True)
    assert_same_step(ours, plain, inputs)


@pytest.mark.sample(3)
@either_attention
@every_padding
@pytest.mark.parametrize("window", [2, 8, 9, 10])  # the rows have 9 positions
@pytest.mark.parametrize("family", ["mistral", "gemma3_text"])
def test_a_sliding_window(target, family, window, padding, attention, how):
    ours, plain = pair(how, family, attn_implementation=attention, sliding_window=window)
    assert_same_step(ours, plain, batch(family, padding))


@pytest.mark.sample(1)
@either_attention
def test_a_window_counts_the_holes_in_a_row(target, attention, how):
    inputs = batch("mistral", "right")
    inputs["attention_mask"][0, 2:5], inputs["labels"][0, 2:6] = 0, -100
    assert_same_step(*pair(how, "mistral", attn_implementation=attention, sliding_window=5), inputs)


@pytest.mark.sample(1)
@either_attention
def test_a_window_while_generating(target, attention, how):
    inputs = {name: tensor for name, tensor in batch("mistral", "left").items() if name != "labels"}
    options = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    models = pair(how, "mistral", attn_implementation=attention, sliding_window=3)
    torch.testing.assert_close(*(m.eval().generate(**inputs, **options).logits for m in models), rtol=0, atol=5e-5)


def four_dimensional(kind):
    shape = {"per head": (3, 4, 9, 9), "for all rows": (1, 1, 9, 9)}.get(kind, (3, 1, 9, 9))
    seen = (torch.rand(shape) < 0.5) | torch.eye(9, dtype=torch.bool)
    if kind.startswith("empty row"):
        seen[1, :, 3] = False
    if kind.endswith("bool"):
        return seen
    scores = torch.randn(shape) if kind == "bias" else torch.zeros(shape)
    return scores.masked_fill(~seen, -torch.inf if kind == "infinite" else torch.finfo(torch.float32).min)


@pytest.mark.sample(3)
@either_attention
@pytest.mark.parametrize(
    "kind", ["bool", "infinite", "bias", "per head", "for all rows", "empty row", "empty row bool"]
)
@pytest.mark.parametrize("family", ["llama", "bert", "gpt2"])
def test_a_mask_of_four_dimensions(target, family, kind, attention, how):
    inputs = batch(family, "none") | {"attention_mask": four_dimensional(kind)}
    assert_same_step(*pair(how, family, attn_implementation=attention), inputs)


@pytest.mark.sample(3)
@either_attention
@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("padding", ["right", "left"])
def test_a_hook_edits_the_mask(target, padding, in_place, attention, how):
    def hide_a_key(module, args, kwargs):
        mask = kwargs["attention_mask"] if in_place else kwargs["attention_mask"].clone()
        mask[0, :, 3:, 1] = False if mask.dtype == torch.bool else torch.finfo(mask.dtype).min
        return args, kwargs | {"attention_mask": mask}

    def change(model):
        model.model.layers[0].self_attn.register_forward_pre_hook(hide_a_key, with_kwargs=True)

    assert_same_step(*pair(how, attn_implementation=attention, after=change), batch("llama", padding))


@pytest.mark.sample(3)
@either_attention
@every_padding
def test_a_keyword_that_no_attention_reads(target, padding, attention, how):
    assert_same_step(*pair(how, attn_implementation=attention), batch("llama", padding) | {"request_id": 7})


def replace_attention(monkeypatch, attention, change):
    """`change` is given the model's own function."""
    if attention == "sdpa":
        monkeypatch.setitem(ALL_ATTENTION_FUNCTIONS._global_mapping, "sdpa", change(ALL_ATTENTION_FUNCTIONS["sdpa"]))
    else:
        file = sys.modules[hf.LlamaForCausalLM.__module__]
        monkeypatch.setattr(file, "eager_attention_forward", change(file.eager_attention_forward))


def with_temperature(own):
    return lambda module, q, *args, temperature=1.0, **kwargs: own(module, q / temperature, *args, **kwargs)


@pytest.mark.sample(3)
@either_attention
@every_padding
def test_a_keyword_that_the_attention_reads(target, padding, attention, how, monkeypatch):
    replace_attention(monkeypatch, attention, with_temperature)
    (ours, plain), inputs = pair(how, attn_implementation=attention), batch("llama", padding)
    assert not torch.allclose(step(plain, inputs)["loss"], step(plain, inputs | {"temperature": 3.0})["loss"])
    assert_same_step(ours, plain, inputs | {"temperature": 3.0})


def sharper(own):
    return lambda module, q, *args, **kwargs: own(module, 2 * q, *args, **kwargs)


def with_a_far_key_damped(own):
    """It is ordinary attention on a short row."""

    def attend(module, q, k, v, *args, **kwargs):
        return own(module, q, k, v * (torch.arange(v.shape[2]) != 7)[:, None], *args, **kwargs)

    return attend


@pytest.mark.sample(3)
@either_attention
@pytest.mark.parametrize("padding", ["right", "no mask"])
@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("change", [sharper, with_a_far_key_damped])
def test_a_replaced_attention_function(target, change, when, padding, attention, how, monkeypatch):
    ours = build(how, attn_implementation=attention) if when == "after" else None
    replace_attention(monkeypatch, attention, change)
    ours = ours or build(how, attn_implementation=attention)
    assert_same_step(ours, build("plain", attn_implementation=attention), batch("llama", padding))


@pytest.mark.sample(3)
@pytest.mark.parametrize("padding", ["right", "no mask"])
@pytest.mark.parametrize("when", ["before", "after"])
def test_an_attention_function_under_a_name_of_its_own(target, when, padding, how, monkeypatch):
    monkeypatch.setitem(ALL_ATTENTION_FUNCTIONS._global_mapping, "sharper", sharper(ALL_ATTENTION_FUNCTIONS["sdpa"]))
    monkeypatch.setitem(ALL_MASK_ATTENTION_FUNCTIONS._global_mapping, "sharper", ALL_MASK_ATTENTION_FUNCTIONS["sdpa"])
    ours, plain = pair(how, **{when: lambda model: model.set_attn_implementation("sharper")})
    assert_same_step(ours, plain, batch("llama", padding))
