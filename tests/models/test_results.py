"""An adapted model computes its method, however it is called."""

import pytest
import torch
import transformers
from harness.models import MAM, adapted, batch, gradients, tiny
from harness.state import trainable

import peft_kernels as pk

pytestmark = [
    pytest.mark.on("cpu", "gpu"),
    pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable`"),
    pytest.mark.oldest,
]
CLOSE = {"rtol": 1e-4, "atol": 1e-5}


def test_training_with_dropout_tracks_the_reference(target):
    def train(backend):
        torch.manual_seed(0)
        model = adapted(pk.MAM(3, 4, 2.0, 8, dropout=0.1), dropout=0.1).to(target.device).train()
        optimizer = torch.optim.SGD(trainable(model).values(), lr=0.01)
        with pk.use_backend(backend):
            for _ in range(32):
                gradients(model, batch(device=target.device))
                optimizer.step()
        return trainable(model)

    torch.testing.assert_close(train(target.backend), train("reference"), **CLOSE)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("enabled", ["before", "after"])
def test_checkpointing_two_passes_then_one_backward(target, reentrant, enabled):
    def run(checkpointed):
        torch.manual_seed(0)
        model = tiny(dropout=0.1).to(target.device).train()
        for moment in ("before", "after"):
            if moment == "after":
                pk.adapt(
                    model, pk.Prefix(3, 8), pk.Delta("adapter", "parallel", "ffn", "add", 4, init="bert", dropout=0.1)
                )
            if checkpointed and moment == enabled:
                model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        target.launched.clear()
        return gradients(model, batch((9, 4), target.device), batch((5, 7, 2), target.device))

    plain, replayed = run(False), run(True)
    # Two layers and two passes. The last layer is too small to replay, unless its hooks are checkpointed (5.17).
    assert target.launched.count("attention_forward") in (6, 8)
    torch.testing.assert_close(replayed, plain, rtol=1e-5, atol=1e-6)


@pytest.mark.may_launch_nothing
def test_a_replay_keeps_the_backend_of_its_pass(target):
    model = adapted().to(target.device).train()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    with pk.use_backend("reference"):
        loss = model(**batch(device=target.device)).loss
    loss.backward()
    assert target.launched == []


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("padded", [False, True])
def test_the_prefix_stays_out_of_the_cache(target, cache, padded):
    model = adapted(auto=transformers.AutoModelForCausalLM, is_decoder=True, family="bert").to(target.device).eval()
    ids = torch.randint(3, 50, (2, 7), device=target.device)
    mask = torch.ones_like(ids)
    mask[0, :2] = not padded
    whole = model(ids, attention_mask=mask, use_cache=False).logits
    store = transformers.DynamicCache() if cache == "dynamic" else transformers.StaticCache(model.config, 12)
    with torch.no_grad():
        steps = [
            model(ids[:, start:end], attention_mask=mask[:, :end], past_key_values=store).logits
            for start, end in ((0, 4), (4, 6), (6, 7))
        ]
    assert store.get_seq_length() == 7
    torch.testing.assert_close(torch.cat(steps, 1), whole, **CLOSE)


def test_a_decoder_without_a_prefix_matches_transformers(target):
    model = tiny(auto=transformers.AutoModel, is_decoder=True, add_cross_attention=True).to(target.device)
    memory, other = torch.randn(3, 9, 32, device=target.device), batch((2, 9, 5), target.device)
    inputs = {"encoder_hidden_states": memory, "encoder_attention_mask": other["attention_mask"], "use_cache": False}
    before = model(other["input_ids"], **inputs).last_hidden_state
    after = pk.adapt(model, pk.Houlsby(4))(other["input_ids"], **inputs).last_hidden_state
    torch.testing.assert_close(after, before, **CLOSE)


def test_self_and_cross_attention_each_have_a_prefix(target):
    model = adapted(auto=transformers.AutoModel, is_decoder=True, add_cross_attention=True).to(target.device)
    out = model(
        batch(device=target.device)["input_ids"], encoder_hidden_states=torch.randn(3, 5, 32, device=target.device)
    )
    embeddings = [getattr(model.encoder, f"{kind}_prefix")["default"].embedding for kind in ("self", "cross")]
    assert all(grad.abs().max() > 1e-4 for grad in torch.autograd.grad(out.last_hidden_state[..., 0].sum(), embeddings))


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16])
def test_a_half_precision_base_trains_in_float32(target, half, autocast):
    model = pk.adapt(tiny().to(target.device, half), MAM)
    optimizer, scaler = (
        torch.optim.SGD(trainable(model).values(), lr=0.05),
        torch.amp.GradScaler(target.device.type, 64.0),
    )
    inputs, losses = batch(device=target.device), []
    for _ in range(5):
        optimizer.zero_grad()
        with torch.autocast(target.device.type, half, enabled=autocast):
            losses.append(model(**inputs).loss)
        scaler.scale(losses[-1]).backward()
        scaler.step(optimizer)
        scaler.update()
    assert {(p.requires_grad, p.dtype) for p in model.parameters()} == {(True, torch.float32), (False, half)}
    assert losses[-1] < losses[0] / 2


@pytest.mark.exhaustive
@pytest.mark.newest
@pytest.mark.parametrize("checkpointed", [False, True])
def test_compiles_to_one_graph(target, checkpointed):
    torch.compiler.reset()
    model, inputs = adapted().to(target.device).train(), batch(device=target.device)
    if checkpointed:
        model.gradient_checkpointing_enable({"use_reentrant": False})
        model.disable_input_require_grads()  # transformers' hook for this cannot be traced,
        model.config.use_cache = False  # nor can its warning about this
    eager = gradients(model, inputs)
    target.launched.clear()
    model.compile(fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(gradients(model, inputs), eager, **CLOSE)


def test_reentrant_checkpointing_reaches_adapters_when_no_input_wants_a_gradient(target):
    model = adapted(pk.Houlsby(4)).to(target.device).train()
    labels = batch(device=target.device)["labels"]
    inputs = {"inputs_embeds": torch.randn(3, 5, 32, device=target.device), "labels": labels}
    plain = gradients(model, inputs)
    model.gradient_checkpointing_enable({"use_reentrant": True})
    torch.testing.assert_close(gradients(model, inputs), plain)


@pytest.mark.exhaustive
@pytest.mark.newest
def test_reentrant_checkpointing_of_a_pruned_model_whose_graph_breaks(target):
    torch.compiler.reset()
    model, inputs = adapted(num_hidden_layers=3).to(target.device).train(), batch(device=target.device)
    del model.roberta.encoder.layer[0]
    plain = gradients(model, inputs)
    for layer in model.roberta.encoder.layer:
        layer.intermediate.register_forward_hook(torch.compiler.disable(lambda *args: None))
    model.gradient_checkpointing_enable({"use_reentrant": True})
    model.compile(backend="aot_eager")
    torch.testing.assert_close(gradients(model, inputs), plain, **CLOSE)


def test_the_encoder_of_a_composite_model(target):
    decoder = tiny("bert", transformers.AutoModelForCausalLM, is_decoder=True, add_cross_attention=True)
    pair = transformers.EncoderDecoderModel(encoder=tiny("bert", transformers.AutoModel), decoder=decoder)
    ids = batch(device=target.device)["input_ids"]
    pk.adapt(pair.to(target.device).encoder, MAM)
    pair(input_ids=ids, decoder_input_ids=ids)
    assert target.launched.count("attention_forward") == 2
