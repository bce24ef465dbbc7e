"""Under TRL's trainers: the reference model, and what a step of SFT costs."""

import copy
import math

import pytest
import torch
import transformers as hf
from harness import families, prompts
from harness.families import batch, real_logits, stirred
from torch.utils._python_dispatch import TorchDispatchMode

import peft_kernels as pk

trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
PROMPTS = {"prompt": ["5 6 7", "8 9"]}
ROWS = {
    "DPO": PROMPTS | {"chosen": [" 10 11", " 12"], "rejected": [" 13", " 14 15 16"]},
    "KTO": PROMPTS | {"completion": [" 10 11", " 12"], "label": [True, False]},
    "GRPO": PROMPTS,
    "RLOO": PROMPTS,
}


def trainer_of(kind, model, folder, rows=None, settings=(), **options):
    own = {"use_cpu": True, "bf16": False, "max_steps": 1, "save_strategy": "no", "per_device_train_batch_size": 2}
    if kind in ("GRPO", "RLOO"):
        own |= {"beta": 0.1, "num_generations": 2, "max_completion_length": 3}
        options["reward_funcs"] = lambda completions, **_: [float(len(text)) for text in completions]
    arguments = getattr(trl, f"{kind}Config")(str(folder), **own | dict(settings))
    options |= {
        "train_dataset": datasets.Dataset.from_dict(rows or ROWS[kind]),
        "processing_class": families.tokenizer(),
    }
    return getattr(trl, f"{kind}Trainer")(model, args=arguments, **options)


def tuned(folder, *methods):
    families.base().save_pretrained(folder)
    return stirred(pk.adapt(hf.AutoModelForCausalLM.from_pretrained(folder), *methods))


@pytest.mark.parametrize("kind", ROWS)
@pytest.mark.parametrize("method", [pk.LoRA(2, dropout=0.5), pk.MAM(3, 4, 2.0, 8)], ids=["lora", "mam"])
def test_the_reference_is_the_model_as_the_trainer_got_it(kind, method, tmp_path):
    model, inputs = tuned(tmp_path, method), batch()
    expected, trainer = real_logits(model, inputs), trainer_of(kind, model, tmp_path, settings={"learning_rate": 0.1})
    assert trainer.ref_model.lm_head.weight.data_ptr() == model.lm_head.weight.data_ptr()
    loss = trainer.train().training_loss
    if kind == "DPO":
        assert loss == pytest.approx(math.log(2), abs=1e-5)
        assert not torch.allclose(real_logits(model, inputs), expected, atol=1e-3)
    torch.testing.assert_close(real_logits(trainer.ref_model, inputs), expected, rtol=0, atol=2e-5)


@pytest.mark.parametrize("kind", ROWS)
def test_after_to_peft_no_second_model_is_loaded(kind, tmp_path):
    model, inputs = tuned(tmp_path, pk.LoRA(2)), batch()
    expected, trainer = real_logits(model, inputs), trainer_of(kind, pk.to_peft(model), tmp_path)
    assert trainer.ref_model is None
    loss = trainer.train().training_loss
    assert kind != "DPO" or loss == pytest.approx(math.log(2), abs=1e-5)
    trainer.model.set_adapter("ref")
    torch.testing.assert_close(real_logits(trainer.model, inputs), expected, rtol=0, atol=2e-5)


def test_a_given_reference_stays_and_a_wrong_one_stops_the_trainer(tmp_path):
    model = tuned(tmp_path, pk.LoRA(2))
    given = hf.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert trainer_of("DPO", copy.deepcopy(model), tmp_path, ref_model=given).ref_model is given
    assert not pk.list_adapters(given)
    model.model.layers[0].self_attn.q_proj.weight.mul_(2)
    with pytest.raises(ValueError, match=r"cannot be made to equal the model.*q_proj.*pk.to_peft"):
        trainer_of("DPO", model, tmp_path)


def test_noise_and_a_merged_adapter_reach_the_reference(tmp_path):
    model, inputs = pk.merge(tuned(tmp_path, pk.LoRA(2))), batch()
    families.base().save_pretrained(tmp_path / "other")
    noisy = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "other")
    pk.noisytune(noisy, 0.2)
    for own in (model, noisy):
        reference = trainer_of("DPO", pk.adapt(own, pk.LoRA(2)), tmp_path).ref_model
        torch.testing.assert_close(real_logits(reference, inputs), real_logits(own, inputs), rtol=0, atol=2e-5)


class Logits(TorchDispatchMode):
    """Counts the logits that matmuls make."""

    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if "mm" in function.__name__ and result.shape[-1] == 3001:
            self.count += result.numel()
        return result


def step_of_sft(model, folder, checkpointing):
    rows, saved = {"input_ids": [list(range(3, 48)), [5, 6, 7]]}, {}
    trainer = trainer_of("SFT", model, folder, rows, {"gradient_checkpointing": checkpointing})

    def pack(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor  # held, so that no address comes twice
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        loss = trainer.train().training_loss
    report = getattr(model, "last_call", ())
    with Logits() as logits:
        trainer.train()
    return loss, sum(tensor.untyped_storage().nbytes() for tensor in saved.values()), logits.count, report


@pytest.mark.parametrize("checkpointing", [True, False])
@pytest.mark.parametrize("fused_loss", [False, True])
def test_a_step_of_sft_costs_no_more_than_trls_own(fused_loss, checkpointing, tmp_path):
    base = families.base(vocab_size=3001)
    plain = families.peft.get_peft_model(copy.deepcopy(base), families.lora_config())
    fused = pk.fuse(copy.deepcopy(plain), fused_loss=fused_loss)
    loss, saved, logits, _ = step_of_sft(plain, tmp_path, checkpointing)
    for model in (fused, pk.adapt(base, pk.LoRA(4, targets="all-linear"), fused_loss=fused_loss)):
        own = step_of_sft(model, tmp_path, checkpointing)
        assert own[0] == pytest.approx(loss, abs=1e-5) and own[1] <= saved and 0 < own[2] <= logits
        assert own[3] == ("model: 48 of 90 positions ran packed", "TRL's head ran on the 46 labelled positions")


@pytest.mark.parametrize("kind", ["DPO", "GRPO"])
def test_shared_prompts_give_pefts_losses_for_twenty_steps(kind, tmp_path):
    """GRPO pads its prompts on the left, and samples what follows them."""
    words = [[str(word) for word in row] for row in torch.randint(3, 50, (3 * 8, 14)).tolist()]
    texts = {"prompt": [" ".join(row[index:]) for index, row in enumerate(words[:8])]}
    for side, rows in (("chosen", words[8:16]), ("rejected", words[16:])) if kind == "DPO" else ():
        texts[side] = [" " + " ".join(row[: 2 + index % 3]) for index, row in enumerate(rows)]
    plain, found = families.with_lora(), []
    fused = pk.fuse(copy.deepcopy(plain))
    settings = {"max_steps": 20, "logging_steps": 1, "per_device_train_batch_size": 4, "optim": "sgd"}
    for model in (fused, plain):
        (trainer := trainer_of(kind, model, tmp_path, texts, settings | {"learning_rate": 0.05})).train()
        found.append(torch.tensor([[log["loss"], log["grad_norm"]] for log in trainer.state.log_history[:20]]))
    torch.testing.assert_close(*found, rtol=1e-3, atol=1e-5)
    assert found[0][:, 0].std() > 1e-4 and prompts.saved(fused) >= 14


def test_what_trls_loss_would_pass_over_is_refused(tmp_path):
    for method, options, message in (
        (pk.LoRA(2, targets=["q_proj", "lm_head"]), {}, "reads the LM head's weight alone"),
        (pk.LoRA(2), {"fused_loss": True, "label_smoothing": 0.1}, "without label_smoothing"),
    ):
        with pytest.raises(ValueError, match=message):
            trainer_of("SFT", pk.adapt(families.base(), method, **options), tmp_path, {"text": ["5 6", "7"]}).train()
