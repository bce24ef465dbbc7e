"""A language model's loss without its logits."""

import copy

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from harness import families
from harness.families import FAMILIES, assert_alike, assert_same_results, base, batch, results, stirred, with_lora
from harness.state import trainable

import peft_kernels as pk
from peft_kernels.bench.timing import peak_bytes
from peft_kernels.models.spec.families import FAMILIES as KNOWN

pytestmark = [pytest.mark.on("cpu", "gpu"), pytest.mark.oldest]
HEADS = [(family, auto) for family, (auto, task, _) in FAMILIES.items() if task != "SEQ_CLS" and family != "vit"]
HEADS += [(family, hf.AutoModelForMaskedLM) for family in ("bert", "roberta", "distilbert")]
HEADS += [(family, hf.AutoModelForCausalLM) for family in ("bert", "roberta", "bart", "mbart", "whisper")]


def fused_twins(model, target, **options):
    return model.to(target.device).train(), pk.fuse(copy.deepcopy(model), fused_loss=True, **options)


@pytest.mark.parametrize(("family", "auto"), HEADS, ids=lambda value: getattr(value, "__name__", value))
def test_every_head_has_its_own_loss_and_gradients_and_no_logits(target, family, auto):
    decodes = {"is_decoder": True} if auto is hf.AutoModelForCausalLM and "bert" in family else {}
    model = auto.from_config(families.config(family, **decodes))
    for name, tensor in model.state_dict().items():
        tensor += 0.3 * torch.randn_like(tensor) if name.endswith("bias") else 0
    if family == "gemma2":
        model.config.final_logit_softcapping = 2.0
    plain, fused = fused_twins(model, target)
    inputs = batch(family if auto is FAMILIES[family][0] else "llama", target.device)
    inputs["labels"][:, 1] = -100 if family != "mbart" else 5
    assert_same_results(fused, plain, inputs)
    assert fused(**inputs).logits is None and "was made without logits" in pk.explain(fused).last_call[-1]
    assert fused(**inputs, return_dict=False)[0].shape == ()
    assert fused.eval()(**inputs).logits.shape[-1] == 50


@pytest.mark.parametrize("unpad", [True, False])
def test_smoothing_and_the_normaliser_of_gradient_accumulation(target, unpad):
    plain, fused = fused_twins(with_lora(), target, label_smoothing=0.1, unpad=unpad)
    inputs, count = batch(device=target.device), torch.tensor(50)
    logits = plain(**inputs).logits[:, :-1].flatten(0, 1)
    loss = F.cross_entropy(logits, inputs["labels"][:, 1:].flatten(), label_smoothing=0.1, reduction="sum") / 50
    loss.backward()
    expected = {"loss": loss.detach()} | {name: parameter.grad for name, parameter in trainable(plain).items()}
    assert_alike(results(fused, inputs | {"num_items_in_batch": count}), expected)


def test_shifted_labels_and_a_batch_with_none(target):
    plain, fused = fused_twins(with_lora(), target)
    inputs = batch(device=target.device)
    assert_same_results(fused, plain, inputs | {"shift_labels": inputs["labels"]})
    empty = results(fused, inputs | {"labels": torch.full_like(inputs["labels"], -100), "num_items_in_batch": 7})
    assert not any(tensor.any() for tensor in empty.values())


@pytest.mark.parametrize("options", [{"target_modules": ["q_proj", "lm_head"]}, {"modules_to_save": ["lm_head"]}])
def test_a_head_that_is_more_than_a_weight_is_called_on_labelled_rows(target, options):
    plain, fused = fused_twins(with_lora(**options), target)
    assert_same_results(fused, plain, batch(device=target.device))
    assert "16 labelled positions was made from their logits" in pk.explain(fused).last_call[-1]


def test_adapt_and_load_take_the_option_and_the_logits_never_exist(target, tmp_path):
    clean, inputs = base(vocab_size=100_000), batch(device=target.device, lengths=(99, 99))
    plain = stirred(pk.adapt(copy.deepcopy(clean), pk.LoRA(2), pk.Prompt(2))).to(target.device)
    pk.save(plain, tmp_path)
    fused = pk.load(clean, tmp_path, fused_loss=True).to(target.device).train()
    assert_same_results(fused, plain, inputs)
    if target.device.type == "cpu":  # a GPU's chunks are larger than this vocabulary
        assert peak_bytes(lambda: results(fused, inputs), target.device) < 4 * 198 * 100_000 / 4


@pytest.mark.on("cpu")
def test_the_trainer_accumulates_and_evaluates_as_before(target, tmp_path):
    inputs = batch(lengths=(9, 4, 6, 3))
    rows, found = [{name: tensor[i] for name, tensor in inputs.items()} for i in range(4)], []
    for model in fused_twins(with_lora(), target):
        options = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "max_steps": 2, "optim": "sgd"}
        arguments = hf.TrainingArguments(tmp_path, use_cpu=True, learning_rate=0.1, save_strategy="no", **options)
        trainer = hf.Trainer(model, arguments, train_dataset=rows, eval_dataset=rows)
        found.append([trainer.train().training_loss, trainer.evaluate()["eval_loss"]])
    assert found[1] == pytest.approx(found[0], rel=1e-5)


@pytest.mark.exhaustive
@pytest.mark.newest
def test_under_torch_compile(target):
    torch.compiler.reset()
    plain, fused = fused_twins(with_lora(), target)
    inputs = batch(device=target.device)
    output = torch.compile(fused, backend="aot_eager")(**inputs)
    assert output.logits is None and "the model is compiled" in pk.explain(fused).last_call[0]
    torch.testing.assert_close(output.loss, plain(**inputs).loss)


def test_what_cannot_be_fused_is_said(target, monkeypatch):
    with pytest.warns(pk.FallbackWarning, match="fused_loss does nothing"):
        pk.fuse(base("bert"), fused_loss=True)
    monkeypatch.setitem(KNOWN, "granite", KNOWN["llama"])  # it scales its logits
    with pytest.warns(pk.FallbackWarning, match="no LM head whose own loss"):
        pk.fuse(base("granite", like="llama", logits_scaling=2.0), fused_loss=True)
    model, inputs = pk.fuse(base(), fused_loss=True).to(target.device).train(), batch(device=target.device)
    if target.device.type == "cpu":
        with pytest.raises(ValueError, match="labels holds 50, and there are 50 classes"):
            model(**inputs | {"labels": torch.full_like(inputs["labels"], 50)})
    assert model.lm_head(torch.ones(2, 5, 32, device=target.device)).shape == (2, 5, 50)
    with model.lm_head.register_forward_hook(lambda *args: None), pytest.raises(ValueError, match="has a hook"):
        model(**inputs)
    model.loss_function = lambda **arguments: None
    with pytest.raises(ValueError, match="a loss_function of its own"):
        model(**inputs)
    with pytest.raises(RuntimeError, match="the LM head was replaced"):
        with_lora(model=model, target_modules=["lm_head"])(**inputs)
