"""The stock trainers, with no added line."""

import copy
import os
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch
import transformers as hf
from harness import families
from harness.families import batch
from harness.state import trainable

import peft_kernels as pk

pytestmark = pytest.mark.oldest
CASES = {  # with dropout, so that a resumed run needs the random state too
    "roberta": ({"hidden_dropout_prob": 0.1}, [pk.MAM(3, 4, 2.0, 8, dropout=0.1)]),
    "llama": ({"attention_dropout": 0.1}, [pk.LoRA(2, dropout=0.1)]),
    "qwen2": ({}, [pk.LoRA(2, dropout=0.1, dora=True)]),
    "bart": ({"dropout": 0.1}, [pk.Prefix(3, 8), pk.Pfeiffer(4), pk.Prompt(2)]),
    "t5": ({"dropout_rate": 0.1}, [pk.HyperGrid("LG", 4, 6)]),
}


def trainer_for(base, family, folder, seed, **options):
    torch.manual_seed(0)
    inputs = batch(family, lengths=(9, 4, 6, 7, 5, 8))
    rows = [{name: tensor[i] for name, tensor in inputs.items()} for i in range(6)]
    torch.manual_seed(seed)
    model, prefix = pk.adapt(copy.deepcopy(base), *CASES[family][1]), "Seq2Seq" * base.config.is_encoder_decoder
    options = {"per_device_train_batch_size": 2, "max_steps": 4, "save_steps": 2, "learning_rate": 0.01} | options
    arguments = getattr(hf, f"{prefix}TrainingArguments")(folder, use_cpu=True, disable_tqdm=True, **options)
    return getattr(hf, f"{prefix}Trainer")(model, arguments, train_dataset=rows, eval_dataset=rows)


@pytest.mark.sample(1)
@pytest.mark.parametrize("family", CASES)
def test_two_steps_a_resume_and_two_steps_equal_four(family, tmp_path, caplog):
    base = families.base(family, **CASES[family][0])
    unbroken = trainer_for(base, family, tmp_path / "unbroken", seed=1)
    before = unbroken.evaluate()["eval_loss"]
    unbroken.train()
    assert unbroken.evaluate()["eval_loss"] < before
    checkpoint = tmp_path / "unbroken" / "checkpoint-2"
    assert set(safetensors.torch.load_file(checkpoint / "model.safetensors")) == set(trainable(unbroken.model))

    resumed = trainer_for(base, family, tmp_path / "resumed", seed=2)
    resumed.train(resume_from_checkpoint=str(checkpoint))
    torch.testing.assert_close(resumed.model.state_dict(), unbroken.model.state_dict(), rtol=0, atol=0)
    assert "missing keys" not in caplog.text
    loaded = pk.load(base, tmp_path / "resumed" / "checkpoint-4")
    torch.testing.assert_close(loaded.state_dict(), unbroken.model.state_dict(), rtol=0, atol=0)


def test_the_best_adapter_is_restored_at_the_end(tmp_path):
    """The loss falls, so by "greater is better" the first checkpoint is the best."""
    base = families.base("roberta")
    options = {"eval_strategy": "steps", "eval_steps": 2, "metric_for_best_model": "loss", "greater_is_better": True}
    trainer = trainer_for(base, "roberta", tmp_path, 1, load_best_model_at_end=True, **options)
    trainer.train()
    first, last = (pk.load(copy.deepcopy(base), tmp_path / f"checkpoint-{step}").state_dict() for step in (2, 4))
    torch.testing.assert_close(trainer.model.state_dict(), first, rtol=0, atol=0)
    assert not all(torch.equal(first[key], last[key]) for key in first)


@pytest.mark.exhaustive
@pytest.mark.newest
@pytest.mark.skipif("PEFT_KERNELS_DATA" not in os.environ, reason="PEFT_KERNELS_DATA is not set")
def test_the_example_runs(tmp_path):
    families.base("t5", vocab_size=32128, num_layers=1, pad_token_id=0).save_pretrained(tmp_path)
    hf.AutoTokenizer.from_pretrained("google-t5/t5-small").save_pretrained(tmp_path)
    script = Path(__file__).parents[2] / "examples" / "e2e.py"
    options = ["--model", tmp_path, "--adapter", tmp_path / "adapter", "--steps", "1", "--scored", "2"]
    output = subprocess.run([sys.executable, script, *options], check=True, capture_output=True, text=True).stdout
    assert "2 texts\nBLEU = " in output
