"""A prefix in an attention that our kernel cannot replace is more keys and values in the model's own softmax."""

import copy

import pytest
import torch
import transformers as hf
from harness.architectures import inputs_for, tiny
from harness.families import assert_alike, results, stirred

import peft_kernels as pk

pytestmark = pytest.mark.oldest
LENGTH = 3


def with_prefix(base):
    model = stirred(pk.adapt(copy.deepcopy(base), pk.Prefix(LENGTH, None)), 1.0).eval()
    [network] = [module for module in model.modules() if isinstance(module, pk.nn.PrefixNetwork)]
    return model, network


@pytest.mark.parametrize("model_type", ["gpt_oss", "granite_swa", "xglm", "gpt_neox_japanese", "phi3"])
def test_a_decoders_prefix_acts_as_its_cache_would(model_type):
    """With sinks; with a query that is scaled first; with `baddbmm`; and on our kernel."""
    base = tiny(model_type).eval()
    (model, network), inputs = with_prefix(base), inputs_for(base)
    found, cache, (rows, length) = results(model, inputs), hf.DynamicCache(), inputs["input_ids"].shape
    for index, pair in enumerate(network()):
        cache.update(*(t.expand(rows, -1, -1, -1) for t in pair), index)
    mask = torch.nn.functional.pad(inputs["attention_mask"], (LENGTH, 0), value=1)
    more = {"attention_mask": mask, "past_key_values": cache, "position_ids": torch.arange(length)[None]}
    loss = base(**inputs | more).loss
    assert_alike(found, dict(zip(found, (loss.detach(), *torch.autograd.grad(loss, network.embedding)), strict=True)))


@pytest.mark.parametrize("model_type", ["deberta-v2", "mpnet", "rembert"])
def test_an_encoders_prefix_takes_its_share_of_the_softmax(model_type):
    """DeBERTa scales its keys, and MPNet adds a bias. Each text key keeps its score, read from the weights."""
    base = tiny(model_type, num_hidden_layers=1, initializer_range=0.2).eval()
    (model, network), inputs, seen = with_prefix(base), inputs_for(base, (9, 9)), {}
    attention = next(module for module in model.modules() if type(module).__name__.endswith("SelfAttention"))
    q, k, v, *rest = (module for module in attention.children() if isinstance(module, torch.nn.Linear))
    for module in (attention, q, k, v, *rest):
        module.register_forward_hook(lambda module, args, output: seen.update({module: (args[0], output)}))
    bias = base.mpnet.encoder.compute_position_bias(torch.zeros(2, 9, 1)) if model_type == "mpnet" else 0
    model(**inputs)
    q, k, v = (seen[module][1].unflatten(-1, (4, 16)).transpose(1, 2) for module in (q, k, v))
    [(keys, values)] = network()
    weights = torch.cat([q @ keys.mT / 4, q @ k.mT / 4 + bias], -1).softmax(-1)
    expected = weights @ torch.cat([values.expand(2, -1, -1, -1), v], 2)
    found = seen[rest[0]][0] if rest else seen[attention][1][0]
    torch.testing.assert_close(found, expected.transpose(1, 2).flatten(2), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("model_type", ["gpt_oss", "bloom", "deepseek_v3", "minimax", "mvp"])
def test_generation_goes_on_from_the_cache(model_type):
    base = tiny(model_type, **{"v_head_dim": 8} if model_type == "deepseek_v3" else {}).eval()
    model = stirred(pk.adapt(base, pk.MAM(LENGTH, 4, prefix_hidden=None)), 0.3).eval()
    ids, options = torch.randint(3, 90, (2, 5)), {"max_new_tokens": 3, "min_new_tokens": 3, "do_sample": False}
    options |= {"output_logits": True, "return_dict_in_generate": True}
    cached, whole = (model.generate(ids, use_cache=flag, **options).logits for flag in (True, False))
    torch.testing.assert_close(cached, whole, atol=1e-4, rtol=1e-4)


@pytest.mark.newest
def test_a_compiled_model_keeps_its_prefix():
    model, _ = with_prefix(tiny("bloom", n_layer=1))
    expected = results(model, inputs := inputs_for(model))
    model.compile(backend="eager")
    assert_alike(results(model, inputs), expected)


def test_the_prefixs_weights_are_dropped_out_too():
    model, network = with_prefix(tiny("mpnet", attention_probs_dropout_prob=1.0))
    results(model.train(), inputs_for(model))
    assert not network.embedding.grad.any()


def test_a_layer_on_its_own_does_not_lose_its_prefix_in_silence():
    model, _ = with_prefix(tiny("mpnet"))
    with pytest.raises(RuntimeError, match="called on its own"):
        model.mpnet.encoder.layer[0](torch.randn(1, 4, 64))
