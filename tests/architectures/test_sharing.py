"""Shared prompts in every architecture that generates text. `make test` takes a sample of them."""

import copy

import pytest
import torch
import transformers as hf
from harness import architectures, prompts
from harness.architectures import WORDS, inputs_for, small_settings, tiny, under_peft
from harness.families import assert_alike, results, stirred
from harness.tiers import quick
from hypothesis import given, settings
from hypothesis import strategies as st

import peft_kernels as pk
from peft_kernels.backends import choice

TABLE = architectures.table()
DECODERS, PAIRS = (
    [name for name, row in TABLE.items() if row[1] == kind] for kind in ("text generation", "text to text")
)
NOT_SHARING = {"bert-generation", "inkling2_loop_text", "inkling2_text", "nllb-moe"}  # though their padding is removed
pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(autouse=True)
def _as_large(monkeypatch):
    monkeypatch.setattr(choice, "SMALL_INPUT", 0)


def shares(model_type):
    return TABLE[model_type][2] != "kept" and model_type not in NOT_SHARING


def twins(base):
    plain = under_peft(base).eval()
    return pk.fuse(copy.deepcopy(plain)), plain


@pytest.mark.parametrize("model_type", quick(["bloom", "gpt_oss", "minimax", "phi3"], DECODERS))
def test_random_trees_of_prompts(model_type):
    fused, plain = twins(tiny(model_type, "text generation"))
    assert bool(prompts.assert_same(fused, plain, prompts.padded(prompts.groups(), 0), 1e-3)) == shares(model_type)

    @settings(max_examples=3)
    @given(st.integers(1, 999), st.permutations(["left", "both", "right"]))
    def check(seed, sides):
        for side, labelled_from in zip(sides[:2], (seed % 2, 3), strict=True):
            inputs = prompts.padded(prompts.tree(seed, WORDS, 6), 0, side, labelled_from=labelled_from)
            prompts.assert_same(fused, plain, inputs, 1e-3)

    if shares(model_type):
        check()


@pytest.mark.parametrize("model_type", quick(["pegasus"], PAIRS))
def test_equal_sources(model_type):
    fused, plain = twins(tiny(model_type, "text to text"))
    inputs = inputs_for(plain)
    inputs |= {name: inputs[name][[2, 0, 2, 2]] for name in ("input_ids", "attention_mask")}
    assert_alike(results(fused, inputs), results(plain, inputs), 1e-3)
    assert prompts.saved(fused) == 2 * shares(model_type)


@pytest.mark.parametrize("fused_loss", [False, True])
@pytest.mark.parametrize("model_type", ["mixtral", "qwen3_moe"])
def test_a_routers_loss_counts_a_shared_token_for_each_row(model_type, fused_loss):
    fused, plain = twins(tiny(model_type, output_router_logits=True, router_aux_loss_coef=0.5))
    inputs = prompts.padded(prompts.groups(), 0)
    assert_alike(results(pk.fuse(fused, fused_loss=fused_loss).train(), inputs), results(plain.train(), inputs), 1e-3)
    torch.testing.assert_close(fused(**inputs).aux_loss, plain(**inputs).aux_loss)
    assert prompts.saved(fused) == 36


@pytest.mark.parametrize("model_type", ["bloom", "gpt_oss", "opt"])
def test_methods_in_a_discovered_model(model_type):
    grid = [pk.HyperGrid("LG", 2, 2, tasks=2, train_backbone=False)] * (TABLE[model_type][6] == "yes")
    model = stirred(pk.adapt(tiny(model_type), pk.MAM(2, 4, prefix_hidden=None), *grid))
    plain, inputs = pk.fuse(copy.deepcopy(model), unpad=False), prompts.padded(prompts.groups(), 0)
    inputs |= {"task_ids": torch.tensor([0, 1, 1, 1, 0, 1])} if grid else {}
    model.gradient_checkpointing_enable()
    assert prompts.assert_same(model, plain, inputs, 1e-3) == (27 if grid else 36)


def with_images(kind):
    """Each row begins with two words and an image of four tokens."""
    vision = "clip_vision_model" if kind == "llava" else "siglip_vision_model"
    text = {"llava": "granite", "gemma3": "gemma3_text", "paligemma": "gemma"}[kind]
    own = {"llava": {"image_seq_length": 4}, "gemma3": {"mm_tokens_per_image": 4}, "paligemma": {"projection_dim": 64}}
    config = hf.AutoConfig.for_model(
        kind, image_token_index=1, **own[kind], text_config=hf.AutoConfig.for_model(text, **small_settings(text)),
        vision_config=hf.AutoConfig.for_model(vision, **small_settings(vision) | {"patch_size": 16}),
    )  # fmt: skip
    model, inputs = (
        hf.AutoModelForImageTextToText.from_config(config),
        prompts.padded(prompts.groups(), 0, labelled_from=10),
    )
    inputs["input_ids"][:, 2:6] = 1
    inputs["pixel_values"] = torch.randn(3, 3, 32, 32)[[0, 1, 2, 1, 0, 1]]
    if kind == "gemma3":
        torch.nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight, std=0.1)
    types = {"gemma3": inputs["input_ids"] == 1, "paligemma": inputs["labels"] != -100}
    return model, inputs | ({"token_type_ids": types[kind].long()} if kind in types else {})


@pytest.mark.parametrize(("kind", "expected"), [("llava", 27), ("gemma3", 27), ("paligemma", 0)])
def test_rows_share_an_image_that_is_equal(kind, expected):
    """PaliGemma's prompt sees its own end, where these rows differ."""
    model, inputs = with_images(kind)
    assert prompts.assert_same(*twins(model), inputs, 1e-3) == expected


def test_images_that_are_not_spread_evenly_are_not_told_to_rows():
    model, inputs = with_images("llava")
    inputs["input_ids"][0, 2:6], inputs["input_ids"][1, 6:10] = 7, 1
    fused, plain = twins(model)
    assert prompts.assert_same(fused, plain, inputs, 1e-3) == 0 and "different numbers" in prompts.report(fused)
