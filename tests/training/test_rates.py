"""Each tensor's learning rate, and stopping a run that has diverged."""

import json
from pathlib import Path

import pytest
import torch
import transformers as hf
from harness import families
from harness.runs import break_after, record, weights

import peft_kernels as pk
from peft_kernels.training import divergence, parameter_groups, rates, running


def by_name(model, groups, field="lr"):
    found = {parameter: group[field] for group in groups for parameter in group["params"]}
    assert len(found) == sum(len(group["params"]) for group in groups)
    return {key: found[parameter] for key, parameter in model.named_parameters() if parameter.requires_grad}


@pytest.mark.parametrize(
    ("method", "expected"),
    [
        (pk.MAM(16, 32, 2.0, None), {"down": 2e-3, "up": 3.3e-4, "up_bias": 3.3e-4, "embedding": 2e-2}),
        (pk.MAM(), {"down_bias": 2e-3, "up": 1e-5, "mlp.2.weight": 6.4e-4}),
        (pk.LoRA(4), {"down": 2e-3, "up": 2e-3}),
        (pk.LoRA(512, 4.0, site="all"), {"down": 1.7e-4, "up": 1e-5}),
        (pk.MultiHeadAdapter(512), {"down": 2.4e-2, "up": 4.2e-5}),
        (pk.ParallelAdapter(64, "learned"), {"up": 3.3e-4, "scale": 2e-3}),
        (pk.BitFit(), {"bias": 2e-3}),
    ],
    ids=str,
)
def test_the_rates_on_roberta_base(method, expected):
    with torch.device("meta"):
        model = pk.adapt(hf.RobertaModel(hf.RobertaConfig()), method)
    found = by_name(model, parameter_groups(model, {}))
    for end, rate in expected.items():
        assert {own for key, own in found.items() if key.endswith(f".default.{end}")} == {rate}


@pytest.mark.parametrize("size", [1, 10])
def test_a_step_moves_a_heads_outputs_as_far_whatever_the_size_of_its_inputs(size):
    model, inputs = hf.AutoModelForTokenClassification.from_config(families.config("bert")), families.batch("bert")
    del inputs["labels"]
    torch.nn.init.constant_(model.bert.encoder.layer[-1].output.LayerNorm.weight, size)
    before = families.real_logits(pk.adapt(model, pk.LoRA(2)), inputs)
    states = model.bert(**inputs).last_hidden_state[inputs["attention_mask"].bool()]
    rate = by_name(model, parameter_groups(model, inputs))["classifier.weight"]
    assert rate * (states.abs().sum(1).mean().item() + 1) == pytest.approx(0.6, rel=0.05)
    assert families.real_logits(model, inputs).equal(before)


def test_every_matrix_decays_as_fast_and_a_backbone_has_its_own_rate():
    model = families.base("roberta")
    groups = parameter_groups(model, families.batch("roberta"), 0.2)
    found, decays = by_name(model, groups), by_name(model, groups, "weight_decay")
    assert {rate for key, rate in found.items() if key.startswith("roberta")} == {1e-4} and len(set(found.values())) > 1
    for key, parameter in model.named_parameters():
        assert found[key] * decays[key] == pytest.approx(2e-5 * (parameter.dim() > 1))
    with pytest.raises(ValueError, match="peft's layers"):
        parameter_groups(families.with_lora(), families.batch())


def test_train_steps_each_tensor_at_its_rate_or_all_at_the_one_given(model_of, colours, command):
    """Adam's first step is the rate itself, and these tensors start at zero."""
    line = f"train --model {model_of('bert')} --method parallel:rank=512,scale=4 --train train.csv --max-steps 1 --out"
    assert "at rates from 0.00013 to" in command(f"{line} default")
    assert "at 0.01" in command(f"{line} given --learning-rate 0.01")
    head = record("default")["learning_rates"]["classifier.bias"]
    for run, expected in ("default", (1.3e-4, head)), ("given", (0.01, 0.01)):
        found = [
            max(t.abs().max() for key, t in weights(run).items() if key.endswith(end)) for end in (".up", "r.bias")
        ]
        assert found == pytest.approx(expected, rel=0.01) and head > 0.02


def test_a_run_resumes_at_its_own_rates_after_the_rule_has_changed(model_of, colours, command, monkeypatch):
    line = f"train --model {model_of('bert')} --train train.csv --max-steps 4 --save-steps 2 --out"
    command(f"{line} unbroken")
    with monkeypatch.context() as patch:
        break_after(patch, 3)
        command(f"{line} broken", 130)
    monkeypatch.setattr(rates, "_HIGHEST", 0.1)
    command("train --resume --out broken")
    torch.testing.assert_close(weights("broken"), weights("unbroken"), rtol=0, atol=0)


@pytest.fixture
def _soon(monkeypatch):
    monkeypatch.setattr(divergence, "INTERVAL", 10)


@pytest.mark.usefixtures("_soon")
@pytest.mark.parametrize(
    ("family", "options", "sign"),
    [
        ("roberta", "--method sequential:rank=256 --learning-rate 0.1", "nearly the same hidden state"),
        ("gpt2", "--method full --task causal --learning-rate 20", "the loss has risen from"),
    ],
)
def test_a_run_that_diverges_stops_early_with_advice(family, options, sign, model_of, colours, command, monkeypatch):
    line = f"train --model {model_of(family)} --train train.csv --max-steps 25 --out run {options}"
    printed = command(line, 2)
    assert "diverged by step 20" in printed and sign in printed and "as by --learning-rate" in printed
    assert not list(Path().glob("run/*"))
    with monkeypatch.context() as patch:
        break_after(patch, 15)
        command(f"{line} --save-steps 12", 130)
    assert "diverged by step 20" in command("train --resume --out run", 2)
    command("train --resume --out run --ignore-divergence")
    assert len(record()["losses"]) == 25


@pytest.mark.usefixtures("_soon")
@pytest.mark.parametrize("steps", [10, 19])
def test_a_run_that_ends_before_its_second_check_is_saved_with_a_warning(steps, model_of, colours, command):
    line = f"train --model {model_of('roberta')} --train train.csv --max-steps {steps} --method sequential:rank=256"
    printed = command(f"{line} --learning-rate 0.1 --out run")
    assert "seems to have diverged by its last step: the model gives every token" in printed
    assert "as by --learning-rate" in printed and len(record()["losses"]) == steps
    assert "diverged" not in command(f"{line} --learning-rate 0.1 --out unwatched --ignore-divergence")
    assert "diverged" not in command(f"{line} --out healthy")


@pytest.mark.usefixtures("_soon")
def test_a_run_that_is_only_slow_goes_on_and_watching_changes_no_weight(model_of, colours, command):
    model = model_of("roberta", hidden_dropout_prob=0.1)
    line = f"train --model {model} --train train.csv --max-steps 22 --learning-rate 1e-6 --out"
    command(f"{line} watched")
    command(f"{line} unwatched --ignore-divergence")
    torch.testing.assert_close(weights("watched"), weights("unwatched"), rtol=0, atol=0)


@pytest.mark.usefixtures("_soon")
def test_the_best_step_from_before_is_kept(model_of, colours, command, monkeypatch):
    def wreck(loop, stream, after_step, run=running.Loop.run):
        def step(log):
            if len(loop.losses) == 21:
                for key in (key for key in loop.trained if key.endswith("up_bias")):
                    loop.trained[key].data.normal_(std=1e4)
            return after_step(log)

        run(loop, stream, step)

    monkeypatch.setattr(running.Loop, "run", wreck)
    line = f"train --model {model_of('bert')} --method sequential --train train.csv --eval-split 0.2 --eval-steps 10"
    printed = command(f"{line} --max-steps 60 --learning-rate 0.01 --out run")
    assert "warning: the run diverged by step 40" in printed and "kept the best, step 20" in printed
    assert (
        json.loads(Path("run/run.json").read_text())["diverged"] == 40 and record()["metrics"]["eval"]["accuracy"] > 0.9
    )
