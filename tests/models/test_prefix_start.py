"""A new prefix leaves the model as it was, and still gets a gradient."""

import copy

import pytest
import torch
import transformers as hf
from harness import families
from harness.architectures import inputs_for, tiny
from harness.state import snapshot

import peft_kernels as pk
from peft_kernels.models.tuners import prefix_start
from peft_kernels.ops import products

TEXTS = [
    "I am still waiting for the card that I ordered last week.",
    "Why was I charged a fee for taking out cash?",
    "Please tell me how to close my account.",
    "The exchange rate on my payment looks wrong to me.",
]


def with_leaning_queries(model):
    """As a trained model's do: every hidden state shares a part, and q and k are large enough to matter."""
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if parameter.dim() > 1:
                parameter.normal_(std=parameter.shape[-1] ** -0.5).mul_(0.1 if "out" in name or "o_proj" in name else 1)
        for module in model.modules():
            if isinstance(module, torch.nn.Embedding):
                module.weight.add_(torch.randn(module.weight.shape[1]))
    return model.eval()


def distance(model, base, inputs):
    ours, theirs = (families.real_logits(own, inputs) for own in (model, base))
    return float((ours - theirs).norm().detach() / theirs.norm().detach())


@pytest.mark.sample(1)
@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct", "google-t5/t5-small"])
def test_a_fresh_mam_keeps_a_pretrained_models_loss(name):
    tokenizer = hf.AutoTokenizer.from_pretrained(name, padding_side="right")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    inputs = dict(tokenizer(TEXTS, padding=True, return_tensors="pt"))
    inputs["labels"] = inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)
    auto = hf.AutoModelForSeq2SeqLM if "t5" in name else hf.AutoModelForCausalLM
    model = auto.from_pretrained(name, dtype=torch.float32)
    before = model(**inputs).loss.item()
    loss = pk.adapt(model, pk.MAM(rank=8)).eval()(**inputs).loss
    assert all(1e-3 < gates.mean() < 0.06 for gates in pk.prefix_gates(model, **inputs).values())
    loss.backward()
    assert all(p.grad.abs().max() > 1e-7 for key, p in model.named_parameters() if "prefix" in key)
    random = pk.adapt(model, pk.Prefix(init="bert"), name="random").eval()(**inputs).loss
    assert loss - before < (random - before) / 5 and loss < 1.03 * before


@pytest.mark.sample(1)
@pytest.mark.parametrize("name", ["google-t5/t5-small", "google/flan-t5-small", "openai/whisper-tiny"])
def test_a_fresh_prefix_keeps_an_encoder_decoders_predictions(name):
    ids = hf.AutoTokenizer.from_pretrained(name)(TEXTS[:1], return_tensors="pt").input_ids
    if "whisper" in name:
        model, seconds = hf.AutoModelForSpeechSeq2Seq.from_pretrained(name), torch.arange(48_000) / 16_000
        sound = (900 * seconds + 30 * (9 * seconds).sin()).sin() * (5 * seconds).sin() / 5
        heard = hf.AutoFeatureExtractor.from_pretrained(name)(sound.numpy(), sampling_rate=16_000, return_tensors="pt")
        inputs = {"input_features": heard.input_features, "decoder_input_ids": ids}
    else:
        model, inputs = hf.AutoModelForSeq2SeqLM.from_pretrained(name), {"input_ids": ids, "labels": ids}
    with torch.no_grad():
        before = model(**inputs).logits[0].log_softmax(1)
        after = pk.adapt(model, pk.Prefix(hidden=None)).eval()(**inputs).logits[0].log_softmax(1)
    assert torch.nn.functional.kl_div(after, before, reduction="batchmean", log_target=True) < 0.01


@pytest.mark.oldest
@pytest.mark.parametrize("hidden", [None, 8])
@pytest.mark.parametrize("family", ["bert", "llama", "gemma3_text", "bart"])
def test_the_gate_starts_near_zero(family, hidden):
    base, inputs = with_leaning_queries(families.base(family)), families.batch(family)
    ours, random = (pk.adapt(copy.deepcopy(base), pk.Prefix(8, hidden, init=init)) for init in ("lora", "bert"))
    gates = [torch.stack(list(pk.prefix_gates(model, **inputs).values())).mean() for model in (ours, random)]
    assert gates[0] < 0.1 < 0.3 < gates[1]
    assert distance(ours, base, inputs) < distance(random, base, inputs) / 5


@pytest.mark.oldest
@pytest.mark.parametrize("model_type", ["deberta-v2", "mpnet", "bloom", "xglm", "gpt_oss", "deepseek_v3"])
def test_so_it_does_where_our_kernel_cannot_run(model_type):
    base = with_leaning_queries(tiny(model_type))
    ours, random = (pk.adapt(copy.deepcopy(base), pk.Prefix(8, None, init=init)) for init in ("lora", "bert"))
    inputs = inputs_for(base)
    assert distance(ours, base, inputs) < distance(random, base, inputs) / 5


def test_the_key_is_the_shortest_that_closes_the_gate_and_none_where_queries_point_every_way():
    queries = torch.randn(2, 400, 8) * 0.2
    queries[0] += 1
    queries[1, 200:] = -queries[1, :200]
    sample = prefix_start.Sample(queries, torch.ones(2, 400), torch.zeros(2, 8), torch.full((2,), 3.0))
    keys = prefix_start.closing_key(sample, 30)
    gate = (queries[0] @ keys[0] + torch.tensor(30.0).log() - 1).sigmoid().mean()
    assert 0.7 * prefix_start.GATE < gate <= prefix_start.GATE and not keys[1].any()


@pytest.mark.parametrize("family", ["llama", "t5", "vit", "whisper"])
def test_the_start_leaves_no_trace_and_draws_no_random_number(family):
    base, found = families.base(family).train(), []
    for init in "lora", "bert":
        torch.manual_seed(0)
        model = pk.adapt(copy.deepcopy(base), pk.MAM(3, 4, init=init).deltas[0])
        assert all(module.training for module in model.modules())
        found.append((torch.rand(1), model.state_dict()))
        assert snapshot(pk.unfuse(pk.remove_adapter(copy.deepcopy(model), "default"))) == snapshot(base)
    (ours, state), (theirs, random) = found
    assert ours == theirs and state.keys() == random.keys()
    assert {key.split(".default.")[-1] for key in state if not state[key].equal(random[key])} == {"mlp.2.bias"}


def test_a_second_adapter_starts_from_the_base_and_not_from_the_first():
    base = with_leaning_queries(families.base("llama"))
    models = copy.deepcopy(base), families.stirred(pk.adapt(copy.deepcopy(base), pk.MAM(3, 4), name="first"), 1.0)
    for model in models:
        torch.manual_seed(0)
        pk.adapt(model, pk.Prefix(3, None))
    torch.testing.assert_close(*(model.model.self_prefix["default"].vectors() for model in models))


def test_the_default_device_and_dtype_change_nothing():
    base = with_leaning_queries(families.base("llama", vocab_size=32000))
    expected, ours = pk.adapt(copy.deepcopy(base), pk.Prefix(3, 8)), copy.deepcopy(base)
    torch.set_default_dtype(torch.bfloat16)
    try:
        with torch.device("meta"):
            pk.adapt(ours, pk.Prefix(3, 8))
    finally:
        torch.set_default_dtype(torch.float32)
    torch.testing.assert_close(*(model.model.self_prefix["default"].mlp[2].bias for model in (ours, expected)))


def test_a_four_bit_base_can_still_train_afterwards():
    model = families.quantised(families.base("llama", hidden_size=64, intermediate_size=64), torch.bfloat16)
    found = families.results(pk.adapt(model, pk.Prefix(3, None)).train(), families.batch())
    assert all(tensor.any() for tensor in found.values())


def test_a_random_start_that_was_not_asked_for_is_named():
    model = families.base("llama")
    model.model.norm.register_forward_hook(lambda *_: 1 / 0)
    with pytest.warns(UserWarning, match="layers.0.self_attn starts at random.*ZeroDivisionError"):
        pk.adapt(model, pk.Prefix(3, None))
    assert model.model.self_prefix["default"].vectors().abs().max() < 0.15
    with pytest.raises(ValueError, match="tokens give it its start"):
        pk.Delta("prefix", "parallel", "head", "gated", 3, tokens=[4], init="bert")


@pytest.mark.on("cpu")
@pytest.mark.may_launch_nothing
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_the_start_takes_our_matmul_in_half_precision_unless_plain_pytorch_is_asked_for(target, dtype, backend):
    with pk.use_backend(backend):
        pk.adapt(families.base("bert").to(dtype), pk.Prefix(4))
    ours = backend == "cpu" and dtype == torch.bfloat16 and products.may_take(dtype)
    assert set(target.launched) == ({"product"} if ours else set())
