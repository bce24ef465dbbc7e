"""Losses and gradients that a caller takes from the outputs of a model that ran without its padding."""

import pytest
import transformers as hf
from harness.families import assert_alike, batch
from harness.pairs import HOWS, build, lora_weights, pair, was_packed

pytestmark = [pytest.mark.on("cpu"), pytest.mark.oldest]
both_calls = pytest.mark.parametrize("how", HOWS)


@pytest.mark.sample(3)
@both_calls
@pytest.mark.parametrize("reentrant", [None, False, True], ids=["no checkpointing", "checkpointing", "reentrant"])
@pytest.mark.parametrize("family", ["llama", "bert", "gpt2", "bart", "t5"])
def test_gradients_of_every_hidden_state(target, family, reentrant, how):
    inputs = batch(family)
    real = inputs["attention_mask"].bool()

    def gradients(model):
        model.enable_input_require_grads()
        if reentrant is not None:
            model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        output, states = model(**inputs, output_hidden_states=True, use_cache=False), {}
        for name in (name for name in output if name.endswith("hidden_states")):
            states |= {f"{name} {index}": each for index, each in enumerate(output[name])}
        for each in (each for each in states.values() if each.requires_grad):
            each.retain_grad()
        output.loss.backward()
        found = {name: each.grad for name, each in states.items() if each.grad is not None}
        return {name: grad if name.startswith("decoder") else grad[real] for name, grad in found.items()}

    ours, plain = pair(how, family)
    found, expected = gradients(ours), gradients(plain)
    assert was_packed(ours) and len(expected) >= (1 if reentrant else 3)
    assert set(expected) <= set(found)
    assert_alike({name: found[name] for name in expected}, expected)


READS = {  # each gives [B, S, ...]
    "logits": ("llama", {}, lambda output: output.logits.logsumexp(-1)),
    "logits in a tuple": ("gpt2", {"return_dict": False}, lambda output: output[0].logsumexp(-1)),
    "first hidden state": ("bert", {"output_hidden_states": True}, lambda output: output.hidden_states[0].exp()),
    "middle hidden state": ("llama", {"output_hidden_states": True}, lambda output: output.hidden_states[1].sin()),
    "last hidden state": ("bert", {"output_hidden_states": True}, lambda output: output.hidden_states[-1].sin()),
    "encoder's result": ("t5", {}, lambda output: output.encoder_last_hidden_state.sin()),
}


def callers_step(model, read, inputs, masked):
    family, options, values = READS[read]
    model.enable_input_require_grads()
    found = values(model(**{k: v for k, v in inputs.items() if k != "labels" or family == "t5"}, **options))
    loss = (found[inputs["attention_mask"].bool()] if masked else found).mean()
    loss.backward()
    return {"loss": loss.detach()} | {name: w.grad for name, w in lora_weights(model).items() if w.grad is not None}


@pytest.mark.sample(1)
@both_calls
@pytest.mark.parametrize("read", READS)
def test_a_callers_loss_on_padding_stops_with_the_remedy(target, read, how):
    family = READS[read][0]
    with pytest.raises(RuntimeError, match="unpad=False"):
        callers_step(build(how, family), read, batch(family), masked=False)


@pytest.mark.sample(3)
@both_calls
@pytest.mark.parametrize("masked", [True, False], ids=["masked", "unpad=False"])
@pytest.mark.parametrize("read", [read for read in READS if read != "first hidden state"])  # no LoRA lies before it
def test_a_callers_loss_that_is_masked_or_keeps_the_padding(target, read, masked, how):
    family = READS[read][0]
    (ours, plain), inputs = pair(how, family, options={"unpad": masked}), batch(family)
    assert_alike(*(callers_step(model, read, inputs, masked) for model in (ours, plain)))
    assert was_packed(ours) == masked


@pytest.mark.exhaustive
@both_calls
def test_a_trainers_smoothing_on_labelled_padding_stops_with_the_remedy(target, how, tmp_path):
    inputs = batch()
    inputs["labels"] = inputs["input_ids"]
    rows = [{name: tensor[row] for name, tensor in inputs.items()} for row in range(3)]
    quiet = {"use_cpu": True, "report_to": [], "save_strategy": "no", "disable_tqdm": True}
    arguments = hf.TrainingArguments(tmp_path, max_steps=1, label_smoothing_factor=0.2, **quiet)
    with pytest.raises(RuntimeError, match="unpad=False"):
        hf.Trainer(build(how), arguments, train_dataset=rows).train()
    ours, plain = pair(how, options={"unpad": False})
    losses = [hf.Trainer(model, arguments, train_dataset=rows).train().training_loss for model in (ours, plain)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)
