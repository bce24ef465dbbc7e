"""A layer follows the plans of an earlier one like it, which a model with one layer of each kind never shows."""

import pytest
import torch
from harness.families import FAMILIES, GENERATORS, assert_alike, base, batch, results, twins, with_lora

import peft_kernels as pk

pytestmark = [pytest.mark.on("cpu", "gpu"), pytest.mark.oldest, pytest.mark.may_launch_nothing]
DEPTHS = "num_hidden_layers", "n_layers", "n_layer", "num_layers", "encoder_layers", "decoder_layers"


def deep(family, target, attention):
    own = FAMILIES[family][2]
    options = {name: 2 * own[name] for name in (*DEPTHS, "layer_types") if name in own}
    return twins(with_lora(family, base(family, **options | attention)), target)


@pytest.mark.sample(12)
@pytest.mark.parametrize("attention", [{}, {"attn_implementation": "eager"}], ids=["default", "eager"])
@pytest.mark.parametrize(("lengths", "left"), [((7, 7), False), ((9, 4, 6), False), ((9, 4, 6), True)])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_step_gives_pefts_gradients(target, family, lengths, left, attention):
    (plain, fused), inputs = deep(family, target, attention), batch(family, target.device, lengths, left=left)
    inputs |= {"use_cache": False} if family in GENERATORS else {}
    assert_alike(results(fused, inputs), results(plain, inputs), 2e-4)
    assert target.launched


@pytest.mark.parametrize("attention", [{}, {"attn_implementation": "eager"}], ids=["default", "eager"])
@pytest.mark.sample(8)
@pytest.mark.parametrize("family", GENERATORS)
def test_generation_gives_pefts_logits(target, family, attention):
    (plain, fused), inputs = deep(family, target, attention), batch(family, target.device, left=True)
    inputs = {name: inputs[name] for name in ("input_ids", "attention_mask")}
    options = {"max_new_tokens": 3, "min_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    with pk.use_backend("auto"):
        ours, theirs = (model.eval().generate(**inputs, **options).logits for model in (fused, plain))
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-3)
